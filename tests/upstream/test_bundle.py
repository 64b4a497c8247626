"""What the bundle integration relies on in MONAI, MONAI Label and torch that they do not promise."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from monai.engines import SupervisedTrainer
from monailabel.datastore.local import LocalDatastore
from monailabel.tasks.train.bundle import BundleTrainTask

from tests.bundle.tissue import copy_bundle

# Run on both stacks. A worker imports our launcher before MONAI, which looks up bare names in every `monai*` module.
SEAMS = """
import inspect, sys, types
import monai_ddp_ext.launch.worker.main, monai_ddp_ext.launch.worker.stack_reporter, monai_ddp_ext.devices.deferred
import monai.bundle
from monai.bundle import ComponentLocator, ConfigParser
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS
from monai_ddp_ext.bundle.arguments import POSITIONAL
from monai_ddp_ext.bundle.overlay import _caller
from monai_ddp_ext.compat.monai import TRACKING_KEYS

assert tuple(inspect.signature(monai.bundle.run).parameters)[:-1] == POSITIONAL
assert set(DEFAULT_MLFLOW_SETTINGS["configs"]) <= {*TRACKING_KEYS, "trainer", "validator", "evaluator"}

def adapt(name):
    if name != "applied":
        raise AttributeError(name)
    parser = _caller(ConfigParser)
    del parser.config["last"]
    parser["value"] = 2
    parser.parse(reset=True)
    return True

sys.modules["hook"] = hook = types.ModuleType("hook")
hook.__getattr__ = adapt
parser = ConfigParser({"first": "$@value", "value": "$1 / 0", "last": "$from hook import applied"})
assert parser.get_parsed_content("first") == 2, "an import no longer comes first, or cannot change the config"

locator = ComponentLocator()
locator.get_component_module_name("UNet")
for name, modules in locator._components_table.items():
    ours = [module.startswith("monai_ddp_ext") for module in modules]
    assert not ours[0] or all(ours), f"our {name} hides MONAI's: {modules}"
"""


def test_monais_seams(stack_env):
    done = subprocess.run([sys.executable, "-c", SEAMS], env=stack_env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_module_calls_its_compiled_call_and_copies_leave_it_out():
    module = torch.nn.Identity()
    module._compiled_call_impl = lambda value: value + 1
    assert (module(1), copy.deepcopy(module)(1)) == (2, 1)


def test_a_loader_reads_its_batch_sampler_anew_and_refuses_its_assignment():
    loader = torch.utils.data.DataLoader(range(4), batch_size=2)
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_sampler = [[3]]
    vars(loader)["batch_sampler"] = [[3]]
    assert [batch.tolist() for batch in loader] == [[3]] and len(loader) == 1


def test_a_trainer_takes_its_steps_in_iteration():
    class Counting(SupervisedTrainer):
        def _iteration(self, engine, batch):
            return {"seen": batch}

    network = torch.nn.Linear(1, 1)
    trainer = Counting("cpu", 1, [7], network, torch.optim.SGD(network.parameters(), 1), None, 1, decollate=False)
    trainer.run()
    assert trainer.state.output == {"seen": 7}


def test_labels_bundle_task_calls_the_methods_that_we_override(tmp_path):
    calls = []

    class Recording(BundleTrainTask):
        def _partition_datalist(self, datalist, request, shuffle=False):
            calls.append("partition")
            return datalist, None

        def _load_checkpoint(self, model_pytorch, pretrained, train_handlers):
            calls.append(("load", Path(model_pytorch).name, pretrained))

        def run_single_gpu(self, request, overrides):
            calls.append(("run", overrides["train#trainer#max_epochs"]))

    bundle = copy_bundle(tmp_path / "tissue")
    datastore = LocalDatastore(str(bundle / "studies"), extensions=["*.nii.gz"], auto_reload=False)
    Recording(str(bundle), {})({"model": "tissue", "max_epochs": 3, "pretrained": False, "multi_gpu": False}, datastore)
    assert calls == ["partition", ("load", "model.pt", False), ("run", 3)]
