"""What the Auto3DSeg integration relies on in MONAI, MLflow and torch, and the faults that it works around."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from monai.apps.auto3dseg import AutoRunner, BundleAlgo, EnsembleRunner
from monai.data import MetaTensor
from monai.transforms import Invertd, NormalizeIntensity, NormalizeIntensityd

from monai_ddp_ext.auto3dseg.restart import repeats_saved_epoch
from monai_ddp_ext.compat.installed import version
from tests.auto3dseg.stock_templates import checkout


def test_training_goes_through_create_cmd_and_run_cmd():
    class Seams(BundleAlgo):
        def _create_cmd(self, train_params=None):
            return f"made of {train_params}", ""

        def _run_cmd(self, cmd, devices_info=""):
            return cmd

    assert Seams(".").train({"a": 1}) == "made of {'a': 1}"


def test_autorunner_hands_one_device_setting_to_training_and_ensembling(tmp_path, monkeypatch):
    class Algo:
        def train(self, params, device_setting):
            given.append(dict(device_setting))
            raise LookupError

    def ensemble(self, device_setting):
        given.append(dict(device_setting))

    given, cases = [], tmp_path / "cases.json"
    cases.write_text(json.dumps({"training": [{"image": "a", "label": "b", "fold": 0}]}))
    source = {"datalist": str(cases), "dataroot": str(tmp_path), "modality": "ct"}
    runner = AutoRunner(str(tmp_path / "work"), source, analyze=False, algo_gen=False, train=False)
    runner.set_device_info([0, 1])
    with pytest.raises(LookupError):
        runner._train_algo_in_sequence([{"algo_instance": Algo()}])
    monkeypatch.setattr(EnsembleRunner, "run", ensemble)
    runner.run()
    assert [setting["n_devices"] for setting in given] == [2, 2]


@pytest.mark.skipif(version("monai") < (1, 6, 2), reason="earlier releases do not check the devices")
def test_monai_cannot_load_an_algo_that_trained_without_gpus():
    algo = BundleAlgo(".")
    algo._run_cmd = lambda cmd: None
    algo.train({}, {"CUDA_VISIBLE_DEVICES": "", "n_devices": 0})
    with pytest.raises(ValueError, match="asks for 1 devices"):
        BundleAlgo(".").load_state_dict(algo.state_dict())


@pytest.mark.skipif(not hasattr(NormalizeIntensity, "inverse"), reason="this MONAI cannot invert it")
def test_monai_inverts_the_images_normalisation_on_predictions():
    normalize = NormalizeIntensityd("image", channel_wise=True)
    case = normalize({"image": MetaTensor(torch.tensor([[100.0, 300.0]]))})
    invert = Invertd("pred", normalize, orig_keys="image")
    assert invert({**case, "pred": MetaTensor(torch.tensor([[0.0, 1.0]]))})["pred"].tolist() == [[200, 300]]


ENDS = """
import mlflow
from mlflow.tracking import fluent

fluent.end_run = lambda *args, **kwargs: print("ended")
with mlflow.start_run():
    pass
"""


def test_mlflow_ends_runs_through_its_modules_end_run(tmp_path):
    """After a `with` block, and at exit, whatever ended the process."""
    env = {**os.environ, "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    done = subprocess.run([sys.executable, "-c", ENDS], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["ended"] * 2, done.stderr


@pytest.mark.extended
def test_the_stock_templates_have_the_settings_of_a_warm_restart():
    def finetune(name):
        return yaml.safe_load(Path(checkout(), name, "configs", "hyper_parameters.yaml").read_text())["finetune"]

    assert {"activate_finetune", "pretrained_ckpt_name", "overwrite"} == set(finetune("dints"))
    assert {"activate", "pretrained_ckpt_name"} == set(finetune("swinunetr"))
    assert all("enabled" in finetune(name) for name in ("segresnet", "segresnet2d"))
    assert not repeats_saved_epoch(Path(checkout(), "segresnet", "scripts"))
    assert repeats_saved_epoch(Path(checkout(), "segresnet2d", "scripts"))
