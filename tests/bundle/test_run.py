"""The commands, on real processes."""

import json
import os
import subprocess
import sys

import pytest
import torch

from monai_ddp_ext.bundle import OVERLAY
from monai_ddp_ext.compat.installed import version
from monai_ddp_ext.demo.history import OLD_RUN, read_runs, store_uri, write_damaged_store
from monai_ddp_ext.tracking import check_store
from tests.bundle import toy
from tests.bundle.tissue import copy_bundle
from tests.conftest import older_is_extended

pytestmark = pytest.mark.end_to_end

BOTH = "['configs/train.json','configs/multi_gpu_train.json']"


def call(folder, env, *words):
    path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), os.getcwd()]))
    env = {**env, "PYTHONPATH": path}
    done = subprocess.run(
        list(map(str, words)), cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, done.stdout


def default_runs(bundle):
    """The default store depends on MONAI's version."""
    database = bundle / "eval" / "mlruns.db"
    return read_runs(f"sqlite:///{database}" if database.exists() else store_uri(database.parent))


@pytest.fixture
def bundle(tmp_path):
    return copy_bundle(tmp_path / "my bundle é")


@older_is_extended
@pytest.mark.image_only
def test_a_damaged_store_unused_parameters_and_a_killed_worker_at_once(bundle, stack_env):
    store = bundle / "eval" / "mlruns"
    write_damaged_store(store, "monai_experiment")
    arguments = ["run", "--epochs", 3, "--tracking", "mlflow", "--tracking_uri", store.as_uri()]
    code, output = call(
        bundle, stack_env, sys.executable, "-m", "monai.bundle", *arguments, "--config_file", "configs/train.json"
    )
    assert code and ("malformed" in output or "file store" in output or "filesystem" in output), output

    (bundle / "kill").touch()
    code, output = call(bundle, stack_env, "monai-ddp", "bundle", *arguments, "--config_file", BOTH, "--workers", 2)
    assert code == 0 and "Resuming after epoch 1" in output and "finished after 1 restart" in output, output
    report = json.loads((bundle / "eval" / "ddp_ext" / "report.json").read_text())
    assert [(each["cause"], each["rank"]) for each in report["attempts"]] == [("killed", 1), (None, None)]
    assert check_store(store).ok
    old, new = read_runs(store_uri(store.parent))
    assert (old.name, new.status) == (OLD_RUN, "FINISHED")
    assert [step for step, _ in new.curves["train_loss"]] == [1, 2, 3, 4, 5, 6]
    assert [step for step, _ in new.curves["val_mean_dice"]] == [1, 2, 3]
    assert ("cross_attn" in new.tags["ddp.unused"]) == (version("monai") >= (1, 4))  # when UNETR got those layers
    assert not any(name.startswith("module.") for name in torch.load(bundle / "models" / "model.pt"))
    assert not (bundle / "eval" / "ddp_ext" / "resume").exists()


@pytest.mark.slow
@pytest.mark.extended
def test_the_overlay_under_plain_torchrun(bundle):
    files = BOTH.replace("]", f",'{OVERLAY}']")
    code, output = call(
        bundle, os.environ, *toy.TORCHRUN, "--config_file", files, "--epochs", 2, "--tracking", "mlflow"
    )
    assert code == 0, output
    (run,) = default_runs(bundle)
    assert (run.status, len(run.curves["train_loss"]), len(run.curves["val_mean_dice"])) == ("FINISHED", 4, 2)


@pytest.mark.slow
def test_a_bundle_that_never_trains_has_failed(tmp_path):
    config = toy.nested(tmp_path) | {"run": ["$@train#trainer.run() if @epochs > 5 else None"]}
    code, output = call(
        tmp_path, os.environ, "monai-ddp", "bundle", "run", "--json", "--config_file", *toy.write(tmp_path, config)
    )
    report = json.loads(output.splitlines()[-1])
    assert (code, report["status"], report["summary"]) == (1, "failed", "the bundle did not train")
    assert report == json.loads((tmp_path / "eval" / "ddp_ext" / "report.json").read_text())


@pytest.mark.extended
def test_default_tracking_of_flat_keys_without_a_multi_gpu_config(tmp_path, stack_env):
    files = toy.write(tmp_path, toy.flat(toy.nested(tmp_path)))
    code, output = call(
        tmp_path,
        stack_env,
        "monai-ddp",
        "bundle",
        "run",
        "--workers",
        2,
        "--config_file",
        *files,
        "--tracking",
        "mlflow",
    )
    assert code == 0, output
    (run,) = default_runs(tmp_path)
    assert (run.status, len(run.curves["train_loss"]), len(run.curves["error"])) == ("FINISHED", 3, 3)


@pytest.mark.extended
def test_stock_torchrun_ends_with_a_killed_worker(bundle):
    (bundle / "kill").touch()
    (bundle / "gloo.json").write_text(
        json.dumps(
            {
                "device": "cpu",
                "initialize": ["$dist.init_process_group('gloo')"],
                "network#device_ids": None,
                "network#find_unused_parameters": True,
            }
        )
    )
    code, output = call(bundle, {**os.environ}, *toy.TORCHRUN, "--config_file", BOTH.replace("]", ",'gloo.json']"))
    assert code and "SIGKILL" in output, output
