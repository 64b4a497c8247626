"""Every `BasicTrainTask` of MONAI Label's sample apps, driven by its own client. Only input sizes are shrunk."""

import os
import re
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from monailabel.client import MONAILabelClient

from monai_ddp_ext.demo.cases import cut_cases, read
from monai_ddp_ext.demo.server import Server
from monai_ddp_ext.label.apps import find_app
from monai_ddp_ext.label.scaffold import write_wrapper
from tests.label.hosting import write_frames
from tests.waiting import wait_until

pytestmark = pytest.mark.extended

RADIOLOGY = (
    "segmentation",
    "localization_spine",
    "localization_vertebra",
    "segmentation_vertebra",
    "deepgrow_2d",
    "deepgrow_3d",
)


def serve(folder, name, models, **conf):
    app = shutil.copytree(find_app(name), folder / name, ignore=shutil.ignore_patterns("model"))
    for source in (*app.glob("lib/configs/*.py"), *app.glob("lib/trainers/*.py")):
        text = re.sub(r"(_size ?= ?)\(\d+, \d+, \d+\)", r"\1(32, 32, 32)", source.read_text())
        source.write_text(re.sub(r"(_size ?= ?)\(\d+, \d+\)", r"\1(64, 64)", text))
    write_wrapper(folder / "wrapper")
    conf |= {"ddp_ext.app": str(app), "ddp_ext.workers": "2", "models": ",".join(models)}
    conf |= {"use_pretrained_model": "false", "sam2": "false", "scribbles": "false"}
    env = {**os.environ, "HOME": str(folder), "MONAI_LABEL_DATASTORE_AUTO_RELOAD": "false"}
    return Server(folder / "wrapper", folder / "studies", conf, folder / "server.log", env)


def submit(server, labels):
    client = MONAILabelClient(server.url)
    for label in sorted(labels.iterdir()):
        client.save_label(label.name.partition(".")[0], str(label))


def train(server, model, **request):
    client, started = MONAILabelClient(server.url), server.output().count("Training on 2 worker(s)")
    client.train_start(model, {"max_epochs": 1, "val_split": 0.3, "train_batch_size": 2, **request})
    wait_until(lambda: client.train_status()["status"] in ("DONE", "ERROR"), seconds=850)
    status = client.train_status()
    assert status["status"] == "DONE", "\n".join(status["details"])
    assert server.output().count("Training on 2 worker(s)") == started + 1
    assert client.info()["train_stats"][model]["eval"]["metrics"]


@pytest.fixture(scope="module")
def radiology(tmp_path_factory):
    folder = tmp_path_factory.mktemp("radiology")
    cut_cases(folder / "studies", count=3, block=(48, 48, 48))
    labels = (folder / "studies" / "labels" / "final").rename(folder / "labels")
    for path in labels.iterdir():  # One small organ, so that Deepgrow cuts few slices.
        organ = np.zeros_like(read(path))
        organ[22:25, 10:38, 10:38] = 1
        sitk.WriteImage(sitk.GetImageFromArray(organ), str(path))
    with serve(folder, "radiology", RADIOLOGY) as server:
        submit(server, labels)
        yield server


def test_the_vertebra_trainer_names_its_own_faulty_line_and_trains_without_it(radiology):
    status = radiology.train("segmentation_vertebra", {"max_epochs": 1})
    last_lines = "\n".join(status["details"][-6:])
    assert status["status"] == "ERROR" and "KeyError: 'label_meta_dict'" in last_lines
    source = radiology.log.parent / "radiology" / "lib" / "transforms" / "transforms.py"
    assert str(source) in last_lines
    source.write_text(re.sub(r".*Processing label: .*", "", source.read_text()))
    train(radiology, "segmentation_vertebra", train_batch_size=1)


@pytest.mark.parametrize("model", [name for name in RADIOLOGY if name != "segmentation_vertebra"])
def test_radiology(radiology, model):
    train(radiology, model, train_batch_size=1, max_epochs=5 if "deepgrow" in model else 1)  # Its first validation.


@pytest.mark.parametrize(("app", "model"), [("endoscopy", "deepedit"), ("pathology", "segmentation_nuclei")])
def test_two_dimensional_apps(tmp_path, app, model):
    if app == "pathology":
        pytest.importorskip("openslide")
    write_frames(tmp_path, 64, (15, 45))
    with serve(tmp_path, app, [model]) as server:
        submit(server, tmp_path / "labels")
        train(server, model, dataset_source="none")
