"""What the bundle door relies on in MONAI, MONAI Label and torch that they do not promise."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
from monailabel.tasks.train.bundle import BundleTrainTask

# Run on both stacks. A worker imports our launcher before MONAI, which looks up bare names in every `monai*` module.
SEAMS = """
import inspect, sys, types
import monai_ddp_ext.launch.worker, monai_ddp_ext.launch.witness, monai_ddp_ext.devices.deferred
import monai.bundle
from monai.bundle import ComponentLocator, ConfigParser
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS
from monai_ddp_ext.bundle.arguments import POSITIONAL
from monai_ddp_ext.bundle.overlay import _caller
from monai_ddp_ext.bundle.training import TRACKING_KEYS

assert tuple(inspect.signature(monai.bundle.run).parameters)[:-1] == POSITIONAL
assert set(DEFAULT_MLFLOW_SETTINGS["configs"]) == {*TRACKING_KEYS, "trainer", "validator", "evaluator"}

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


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("run_single_gpu", ["request", "overrides"]),
        ("_load_checkpoint", ["model_pytorch", "pretrained", "train_handlers"]),
        ("_partition_datalist", ["datalist", "request", "shuffle"]),
    ],
)
def test_the_methods_that_labels_bundle_task_calls(method, parameters):
    assert list(inspect.signature(getattr(BundleTrainTask, method)).parameters)[1:] == parameters
    assert f"self.{method}(" in inspect.getsource(BundleTrainTask.__call__)
