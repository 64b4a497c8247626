"""What the Auto3DSeg door relies on in MONAI, MLflow and torch, and the faults that it works around."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import yaml
from mlflow.tracking import fluent
from monai.apps.auto3dseg import AutoRunner, BundleAlgo, EnsembleRunner
from monai.data import MetaTensor
from monai.transforms import Invertd, NormalizeIntensityd

from tests.auto3dseg.stock_templates import checkout


def test_training_goes_through_create_cmd_and_run_cmd():
    class Seams(BundleAlgo):
        def _create_cmd(self, train_params=None):
            return f"made of {train_params}", ""

        def _run_cmd(self, cmd, devices_info=""):
            return cmd

    assert Seams(".").train({"a": 1}) == "made of {'a': 1}"


def test_autorunner_hands_one_device_setting_to_training_and_ensembling():
    assert "algo.train(self.train_params, self.device_setting)" in inspect.getsource(AutoRunner)
    assert "ensemble_runner.run(self.device_setting)" in inspect.getsource(AutoRunner.run)
    assert re.search(r'if self\.mgpu:.*backend="nccl"', inspect.getsource(EnsembleRunner.ensemble), re.S)


def test_monai_cannot_load_an_algo_that_trained_without_gpus():
    algo = BundleAlgo(".")
    algo._run_cmd = lambda cmd: None
    algo.train({}, {"CUDA_VISIBLE_DEVICES": "", "n_devices": 0})
    with pytest.raises(ValueError, match="asks for 1 devices"):
        BundleAlgo(".").load_state_dict(algo.state_dict())


def test_monai_inverts_the_images_normalisation_on_predictions():
    normalize = NormalizeIntensityd("image", channel_wise=True)
    case = normalize({"image": MetaTensor(torch.tensor([[100.0, 300.0]]))})
    invert = Invertd("pred", normalize, orig_keys="image")
    assert invert({**case, "pred": MetaTensor(torch.tensor([[0.0, 1.0]]))})["pred"].tolist() == [[200, 300]]


def test_mlflow_ends_runs_through_its_modules_end_run(monkeypatch):
    """At exit with the default status, FINISHED, whatever ended the process."""
    ends = []
    monkeypatch.setattr(fluent, "end_run", lambda *status: ends.append(status))
    fluent._safe_end_run()
    assert ends == [()] and "atexit.register(_safe_end_run)" in inspect.getsource(fluent)
    assert "end_run(" in inspect.getsource(fluent.ActiveRun.__exit__)


@pytest.mark.extended
def test_the_stock_templates_have_the_settings_of_a_warm_restart():
    def finetune(name):
        return yaml.safe_load(Path(checkout(), name, "configs", "hyper_parameters.yaml").read_text())["finetune"]

    assert {"activate_finetune", "pretrained_ckpt_name", "overwrite"} == set(finetune("dints"))
    assert {"activate", "pretrained_ckpt_name"} == set(finetune("swinunetr"))
    for name in ("segresnet", "segresnet2d"):
        code = Path(checkout(), name, "scripts", "segmenter.py").read_text()
        assert "enabled" in finetune(name)
        assert ('int(self.config["start_epoch"]) + 1' in code) == (name == "segresnet")
        assert 'best_metric = float(config["best_metric"])' in code
