import subprocess

import numpy as np
import pytest
import SimpleITK as sitk

from monai_ddp_ext.compat.mlflow import refuses_file_stores
from monai_ddp_ext.demo.cases import check_cases, cut_cases
from monai_ddp_ext.demo.history import OLD_RUN, read_runs, store_uri
from monai_ddp_ext.errors import UsageError
from tests.conftest import older_is_extended


@pytest.mark.end_to_end
@pytest.mark.slow
@older_is_extended
def test_the_demo_learns_past_a_damaged_store_and_a_killed_worker(tmp_path, stack_env):
    arguments = []
    if "older" in stack_env.get("PYTHONPATH", ""):
        cut_cases(tmp_path / "my cases")
        arguments = ["--studies", "my cases"]
    demo = subprocess.run(
        ["monai-ddp", "demo", *arguments], cwd=tmp_path, env=stack_env, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "Resuming after" in demo.stdout
    assert ("left out: icbm_00_copy.nii.gz, since LoadImaged cannot read" in demo.stdout) is not bool(arguments)
    assert (tmp_path / "demo" / "demo.png").read_bytes().startswith(b"\x89PNG")

    (folder,) = tmp_path.glob("demo/run_*/brain_tissue/model/brain_tissue/train_01")
    assert (folder / "mlflow.db").exists() is (refuses_file_stores() and not arguments)
    assert (folder / "mlruns.quarantine").is_dir()
    assert demo.stdout.rstrip().endswith((folder / "progress.html").as_uri()) and "Advice" not in demo.stdout
    old, new = read_runs(store_uri(folder))
    assert (old.name, len(old.curves["train_mean_dice"])) == (OLD_RUN, 5)
    assert new.status == "FINISHED"
    assert [step for step, _ in new.curves["val_mean_dice"]] == list(range(1, 16))
    assert max(dice for _, dice in new.curves["val_mean_dice"]) > 0.8


def test_cases_that_the_demo_cannot_use_are_refused(tmp_path):
    with pytest.raises(UsageError, match="has 0 labelled"):
        check_cases(tmp_path)
    cut_cases(tmp_path, count=3)
    label = tmp_path / "labels" / "final" / "icbm_01.nii.gz"
    sitk.WriteImage(sitk.GetImageFromArray(np.full((2, 2, 2), 7, np.uint8)), str(label))
    with pytest.raises(UsageError, match=r"icbm_01\.nii\.gz holds the label 7"):
        check_cases(tmp_path)
    label.write_text("not an image")
    with pytest.raises(UsageError, match="cannot be read"):
        check_cases(tmp_path)
