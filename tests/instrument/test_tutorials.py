"""The distributed scripts of Project-MONAI/tutorials, on two CPU workers.

They hard-code CUDA and NCCL, so a copy gets the CPU, gloo and smaller patches. Nothing else in it is changed.
"""

import json
import os
import re
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.data import create_test_image_3d

from tests.launch.commands import running
from tests.waiting import wait_until

pytestmark = pytest.mark.extended

FLAGS = ["--nproc-per-node=2", "--mode=auto", "--resume=auto"]
FOR_THE_CPU = {
    r'backend="nccl"': 'backend="gloo"',
    r'torch\.device\(f"cuda:.*"\)': 'torch.device("cpu")',
    r"torch\.cuda\.set_device\(device\)": "pass",
    r"96, 96, 96|224, 224, 144|240, 240, 160": "32, 32, 32",
}


@pytest.fixture
def script(tmp_path):
    if "MONAI_TUTORIALS" not in os.environ:
        pytest.skip("set MONAI_TUTORIALS to a checkout of Project-MONAI/tutorials")

    def copy(name):
        text = Path(os.environ["MONAI_TUTORIALS"], "acceleration", "distributed_training", name).read_text()
        for pattern, replacement in FOR_THE_CPU.items():
            text = re.sub(pattern, replacement, text)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return copy


def save(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


@pytest.fixture
def data(tmp_path):
    for number in range(8):
        image, label = create_test_image_3d(40, 40, 40, rad_max=10, num_seg_classes=1, channel_dim=-1)
        save(image, tmp_path / "data" / f"img{number}.nii.gz")
        save(label, tmp_path / "data" / f"seg{number}.nii.gz")
    return f"--dir={tmp_path / 'data'}"


def finished(folder, *arguments):
    with running(folder, *FLAGS, *arguments) as run:
        code, report, output = run.ended()
    assert code == 0 and "--mode changed nothing" not in output, output
    return report, output


def test_the_workflow_is_stopped_and_ends_as_one_left_alone(script, data, tmp_path):
    training, stopped, alone = script("unet_training_workflows.py"), tmp_path / "stopped", tmp_path / "alone"
    with running(stopped, *FLAGS, training, data) as run:
        wait_until(lambda: "Epoch: 2/5" in (stopped / "output").read_text() or run.poll() is not None)
        run.terminate()
        assert "It is saved after" in run.ended()[2]
    alone.mkdir()
    (alone / "script.json").write_bytes((stopped / "script.json").read_bytes())  # for the same seed
    assert "Resuming after" in finished(stopped, training, data)[1]
    finished(alone, training, data)
    ours, theirs = (torch.load(folder / "runs" / "checkpoint_epoch=4.pt")["net"] for folder in (stopped, alone))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    finished(stopped, script("unet_evaluation_workflows.py"), data)


@pytest.mark.parametrize("name", ["unet_training_ddp.py", "unet_training_smartcache.py"])
def test_a_hand_written_loop_trains_and_is_told_of_resumable(script, data, tmp_path, name):
    report, _ = finished(tmp_path, script(name), data)
    assert "Resumable" in report["warnings"][0]
    if name == "unet_training_ddp.py":
        finished(tmp_path, script("unet_evaluation_ddp.py"), data)


def test_brats(script, tmp_path):
    task = tmp_path / "Task01_BrainTumour"
    cases = [{"image": f"imagesTr/{n}.nii.gz", "label": f"labelsTr/{n}.nii.gz"} for n in range(10)]
    for case in cases:
        image, label = create_test_image_3d(32, 32, 32, rad_max=10, num_seg_classes=3)
        save(np.stack([image] * 4, axis=-1), task / case["image"])
        save(label, task / case["label"])
    (task / "dataset.json").write_text(json.dumps({"training": cases}))
    arguments = [f"--dir={tmp_path}", "--epochs=1", "--val_interval=1"]
    report, output = finished(tmp_path, script("brats_training_ddp.py"), *arguments)
    assert "train completed" in output and "Resumable" in report["warnings"][0]
