import json

import pytest

from tests.bundle.tissue import copy_bundle
from tests.launch.conftest import write_script


@pytest.mark.extended
def test_a_label_training_is_repaired_explained_and_resumed(windows, tmp_path):
    code, output = windows.run("-m", "tests.label.without_supervision", tmp_path, folder=tmp_path)
    assert code == 0, output


def test_a_bundle_trains_and_is_tracked(windows, tmp_path):
    bundle = copy_bundle(tmp_path / "my bundle")
    arguments = ["--workers", "2", "--config_file", "configs/train.json", "--epochs", "1", "--tracking", "mlflow"]
    code, output = windows.run("-m", "monai_ddp_ext", "bundle", "run", *arguments, folder=bundle)
    assert code == 0 and "because this is Windows" in output, output
    assert (bundle / "models" / "model.pt").exists()
    (scores,) = bundle.glob("eval/mlruns/*/*/metrics/val_mean_dice")
    assert len(scores.read_text().splitlines()) == 1


def test_a_crash_in_compiled_code_is_named(windows, tmp_path):
    script = write_script(tmp_path, "import faulthandler; faulthandler._read_null()")
    code, output = windows.run("-m", "monai_ddp_ext", "run", "--state-dir=.", script, folder=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (code, report["summary"]) == (1, "crashed with Windows exception 0xC0000005"), output


def test_doctor_says_what_is_missing(windows, tmp_path):
    code, output = windows.run("-m", "monai_ddp_ext", "doctor", folder=tmp_path)
    assert code == 0 and "because this is Windows" in output, output
