import json
import sys
from pathlib import Path

import monai.bundle  # noqa: F401 (imported once, before forking)
import monailabel.interfaces.app  # noqa: F401
import pytest
import torch.distributed as dist
from click.testing import CliRunner

from monai_ddp_ext.cli import main
from tests.ddp.running import succeed

APPS = Path(__file__).parents[2] / "apps"
SMALL = {"in_channels": 2, "out_channels": 2, "img_size": [48, 32], "spatial_dims": 2, "hidden_size": 12, "mlp_dim": 12}
NETWORKS = """
import torch
from torch import nn

print("loading")

class Net(nn.Module):
    def __init__(self, width, skip=0.0):
        super().__init__()
        self.first, self.norm, self.spare = nn.Linear(width, 4), nn.SyncBatchNorm(4), nn.Linear(4, 4)
        self.skip = skip

    def forward(self, x):
        x = self.norm(self.first(x))
        return x if torch.rand(()) < self.skip else self.spare(x)

built, number, pair, frozen = Net(3), 7, nn.Bilinear(2, 3, 1), Net(3).requires_grad_(False)
"""


def inspect(*arguments):
    """In a process of its own, since the command imports the user's code."""

    def run():
        dist.destroy_process_group()
        for name in [name for name in sys.modules if name.partition(".")[0] in ("lib", "scripts")]:
            del sys.modules[name]
        result = CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)
        return result.exit_code, result.stdout, result.stderr

    return succeed(1, run)[0]


def report(*arguments):
    code, output, errors = inspect(*arguments, "--json")
    assert code == 0, errors
    return json.loads(output)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_nets.py").write_text(NETWORKS)
    Path("bundle/configs").mkdir(parents=True)
    Path("bundle/scripts").mkdir()
    Path("bundle/scripts/nets.py").write_text(NETWORKS)
    config = {
        "device": "$torch.device('cuda:0')",
        "network_def": {"_target_": "UNETR", **SMALL},
        "network": "$@network_def.to(@device)",
        "critic": {"_target_": "scripts.nets.Net", "width": 3},
        "dataset": "$1 / 0",
    }
    Path("bundle/configs/train.json").write_text(json.dumps(config))
    Path("broken.yaml").write_text("network: [")
    Path("empty").mkdir()


def test_a_bundle(project):
    code, output, _ = inspect("bundle")
    assert code == 0
    assert "Mode:    static_graph (in torch's DDP: static_graph=True)" in output
    assert "Reason:  the graph is the same in every step, but vit.blocks.0." in output
    assert "\n  vit.blocks.11.norm_cross_attn.bias\n" in output and "2x48x32" in output


def test_a_bundles_config_with_another_key_and_an_override(project):
    found = report("bundle/configs/train.json", "--model", "critic", "--set", "critic#skip=1")
    assert (found["network"], found["unused"]) == ("Net", ["spare.weight", "spare.bias"])
    assert report("bundle", "--model", "network")["network"] == "UNETR"


def test_a_label_app():
    found = report(APPS / "brain_tissue")
    assert (found["network"], found["mode"]) == ("UNETR", "static_graph") and found["unused"]


def test_a_sample_apps_model():
    found = report("radiology", "--model", "segmentation_spleen", "--steps", 1)
    assert (found["network"], found["mode"], found["unused"]) == ("UNet", "default", [])


def test_a_monai_network_by_name():
    found = report("UNet", "--set", "spatial_dims = 2", "--set", "channels=4,8,8", "--set", "bias=FALSE")
    assert (found["mode"], found["shapes"]) == ("default", [[1, 1, 64, 64]])
    assert "in_channels=1" in found["notes"][0]


@pytest.mark.parametrize("path", ["my_nets.Net", "my_nets:Net", "./my_nets.py:Net"])
def test_an_import_path(project, path):
    found = report(path, "--set", "width=3", "--set", "skip=0.5", "--steps", 12)
    assert (found["mode"], found["unused"]) == ("find_unused", []) and "spare.weight" in found["reason"]


def test_shapes_as_people_type_them(project):
    assert report("my_nets:pair", "--shape", "(5, 2)", "--shape", " 5X3")["shapes"] == [[5, 2], [5, 3]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("monai.networks.nets.UNTER", "Did you mean 'UNETR'"),
        ("swinunetr", "Did you mean 'SwinUNETR'"),
        ("my_nets:Net", "--set width=VALUE"),
        ("my_nets:Net --set widht=3 --set width=3", "unexpected keyword argument 'widht'"),
        ("my_nets:number", "is a int"),
        ("my_nets:frozen", "no trainable parameters"),
        ("my_nets:built --set width=3", "takes no --set"),
        ("my_nets:built --shape 2,9", "does not run on an input of 2x9"),
        ("my_nets:pair", "--shape"),
        ("my_nets.py", "my_nets.py:Net"),
        ("gone.py:Net", "does not exist"),
        ("no/such/folder", "does not exist"),
        ("empty", "no configs folder"),
        ("broken.yaml", "cannot be read"),
        ("bundle --model critik", "Did you mean 'critic'"),
        ("bundle --model dataset", "ZeroDivisionError"),
        ("bundle --set netwrok_def#x=1", "Did you mean 'network_def'"),
        ("bundle --set 3", "KEY=VALUE"),
        ("bundle --shape 1,0", "--shape cannot be"),
        ("bundle --shape 1,1,999,999,999", "A small input"),
        (f"{APPS / 'brain_tissue'} --model brain", "--model takes: brain_tissue"),
        ("radiology", "--model"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_input_gets_a_message(project, arguments, words):
    code, output, errors = inspect(*arguments.split())
    assert (code, output) == (2, "") and words in errors
