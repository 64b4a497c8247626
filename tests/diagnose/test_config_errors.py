"""A mistake in a bundle's config is traced to its file and key."""

import json
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from monai.bundle import ConfigParser

from monai_ddp_ext.bundle.arguments import Arguments
from monai_ddp_ext.bundle.config_errors import naming_keys
from monai_ddp_ext.diagnose.job.records import Raised, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import from_error
from monai_ddp_ext.launch.worker.stack_reporter import describe
from tests.diagnose.test_explain import explained

CONFIG = {
    "imports": ["$import glob"],
    "dataset_dir": "spleen",
    "cases": "$[{'image': torch.ones(2), 'label': torch.ones(2)} for _ in glob.glob(@dataset_dir + '/*')]",
    "network": {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 2},
    "loss": {"_target_": "torch.nn.MSELoss"},
    "loader": {"_target_": "DataLoader", "dataset": "@cases", "shuffle": True},
    "trainer": {
        "_target_": "SupervisedTrainer",
        "device": "cpu",
        "max_epochs": 1,
        "network": "@network",
        "loss_function": "@loss",
        "optimizer": "$torch.optim.SGD(@network.parameters(), 0.1)",
        "train_data_loader": "@loader",
    },
    "run": ["$@trainer.run()"],
}


@pytest.fixture(autouse=True)
def bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spleen").mkdir()
    for name in "ab":
        Path("spleen", name).touch()
    Path("train.json").write_text(json.dumps(CONFIG))


def failure(changes, overrides=None):
    Path("mine.json").write_text(json.dumps(changes))
    arguments, parser = Arguments(["train.json", "mine.json"], overrides=overrides or {}), ConfigParser()
    parser.read_config(arguments.files)
    parser.update(arguments.overrides)
    with pytest.raises(Exception) as raised, naming_keys(arguments):
        parser.get_parsed_content("run")
    return raised.value


@pytest.mark.parametrize(
    ("changes", "cause", "key", "words"),
    [
        ({"loss#_target_": "DiceCELos"}, "config_error", "loss#_target_", "Did you mean 'DiceCELoss'?"),
        ({"loss#_target_": "torch.nn.MSELos"}, "config_error", "loss#_target_", "Did you mean 'torch.nn.MSELoss'?"),
        ({"loss#_target_": "AddChanneld"}, "version_mismatch", "loss#_target_", "EnsureChannelFirstd"),
        ({"network#bais": False}, "config_error", "network#bais", "Did you mean 'bias'?"),
        ({"loader#num_worker": 0}, "config_error", "loader#num_worker", "Did you mean 'num_workers'?"),
        ({"loss": {"_target_": "DiceLoss", "sigmoid": True, "softmax": True}}, "config_error", "loss", "Incompatible"),
        ({"cases": "$sortd([])"}, "config_error", "cases", "'sortd' is not defined"),
        ({"dataset_dir": "splen"}, "config_error", "dataset_dir", "spleen'?"),
    ],
)
def test_the_file_the_key_and_the_nearest_spelling(changes, cause, key, words):
    error = failure(changes)
    verdict = from_error(Raised.from_dict(describe(error)), WorkerRecord(0))
    assert verdict.cause == cause
    assert f"At the key '{key}' of mine.json" in verdict.evidence
    assert words in verdict.evidence + verdict.remedy
    found = explained("".join(traceback.format_exception(error)))
    assert (found.cause, found.evidence, found.remedy) == (verdict.cause, verdict.evidence, verdict.remedy)


def test_an_override_is_not_blamed_on_a_file():
    assert "'dataset_dir' of the overrides" in str(failure({}, {"dataset_dir": "liver"}))


def test_an_error_of_the_training_passes_through():
    error = failure({"network#in_features": 3})
    assert "mat1 and mat2" in str(error.__cause__)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("override", "words"),
    [
        (["--trainer#max_epoch", "2"], "'trainer#max_epoch' of the overrides"),
        (["--loader#_target_", "DataLoder"], "Did you mean 'DataLoader'?"),
        (["--dataset_dir", "splen", "--loader#shuffle", "False"], "spleen'?"),
    ],
)
def test_the_closing_lines(override, words):
    command = [sys.executable, "-m", "monai_ddp_ext", "bundle", "run", "--config_file", "train.json", *override]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert words in "".join(log.splitlines()[-4:])
    assert explained(log).cause == "config_error"
