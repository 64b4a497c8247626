import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import combinations

import pytest
from click.testing import CliRunner

from monai_ddp_ext.cli import main
from monai_ddp_ext.devices import Gpu, Inventory, Placement
from monai_ddp_ext.diagnose.preflight import CheckResult
from monai_ddp_ext.doctor import checks
from monai_ddp_ext.doctor.trial import check_links

GIB = 2**30
RUN = "0123456789abcdef0123456789abcdef"
CUDA = checks.Build("2.8.0", "12.8", gloo=True, nccl=True, sees_gpus=True)


@pytest.mark.end_to_end
@pytest.mark.slow
def test_a_sound_machine_with_a_damaged_store(tmp_path):
    metric = tmp_path / "model/spleen/train_01/mlruns/1" / RUN / "metrics/loss"
    metric.parent.mkdir(parents=True)
    metric.write_text("1700000000000 0.")
    before = sorted(tmp_path.rglob("*"))
    command = [sys.executable, "-m", "monai_ddp_ext", "doctor", "--json"]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "MLFLOW_TRACKING_URI": ""}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    report = json.loads(done.stdout)
    found = {check["check"]: check for check in report["checks"]}
    assert set(found) == {"gpus", "versions", "memory", "shared_memory", "disk", "store", "backend", "all_reduce"}
    assert (done.returncode, report["ok"]) == (1, False)
    assert [name for name, check in found.items() if check["level"] == "error"] == ["store"]
    assert "monai-ddp mlflow repair" in found["store"]["message"]
    assert "2 workers on the CPU got the right sums over gloo" in found["all_reduce"]["message"]
    assert sorted(tmp_path.rglob("*")) == before


def test_a_trial_that_fails_gives_the_workers_error(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    found = checks.check_all_reduce(Placement.cpu(2), timeout=600)
    assert found.level == "error"
    assert "interconnect" in found.message
    assert "absent0" in found.message


def test_a_gpu_that_is_not_there_is_a_bad_call():
    result = CliRunner().invoke(main, ["doctor", "--gpus", "99"])
    assert result.exit_code == 2


def test_a_filled_gpu_is_a_warning_with_its_free_memory():
    gpus = (Gpu(0, "0", name="A5000", total=24 * GIB, free=24 * GIB), Gpu(1, "1", total=24 * GIB, free=GIB // 2))
    free, filled = checks.check_gpus(Inventory(gpus))
    assert (free.level, filled.level) == ("ok", "warning")
    assert "0.5 of 24 GiB" in filled.message


@pytest.mark.parametrize(
    ("change", "gpus", "level", "words"),
    [
        ({}, 2, "ok", "NCCL"),
        ({"cuda": None, "nccl": False, "sees_gpus": False}, 2, "error", "without CUDA"),
        ({"cuda": None, "nccl": False, "sees_gpus": False}, 0, "ok", "CPU"),
        ({"sees_gpus": False}, 2, "error", "driver"),
        ({"nccl": False}, 2, "warning", "no NCCL"),
        ({"gloo": False}, 0, "error", "without gloo"),
    ],
)
def test_backend(change, gpus, level, words):
    found = checks.check_backend(replace(CUDA, **change), gpus)
    assert found.level == level
    assert words in found.message


def test_databases_servers_and_folders_that_are_no_store(tmp_path):
    sound, broken = tmp_path / "my runs #1.db", tmp_path / "broken.db"
    with closing(sqlite3.connect(sound)) as database:
        database.execute("CREATE TABLE runs (id)")
    broken.write_bytes(b"not a database" * 100)
    stores = [f"sqlite:///{sound}", str(broken), "postgresql://me:secret@127.0.0.1/runs", str(tmp_path / "absent")]
    found = list(checks.check_stores([*stores, str(tmp_path)]))
    assert [finding.level for finding in found] == ["ok", "error", "ok", "warning", "warning"]
    assert "secret" not in found[2].message


def test_a_trial_that_spins_ends_by_the_clock(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "def spin(tensor):\n"
        "    while True: pass\n"
        "if 'RANK' in os.environ:\n"
        "    import torch; torch.Tensor.__int__ = spin\n"
    )
    found = checks.check_all_reduce(Placement.cpu(2), 2, {"PYTHONPATH": str(tmp_path)})
    assert found.level == "error" and "did not end in 2 s" in found.message


@pytest.mark.parametrize("pair", list(combinations(range(4), 2)))
@pytest.mark.parametrize("cured", [True, False])
def test_the_pair_that_fails_is_named(pair, cured):
    def trial(placement, env):
        fails = set(pair) <= {gpu.index for gpu in placement.gpus} and not (cured and env == {"NCCL_P2P_DISABLE": "1"})
        return CheckResult("all_reduce", "error" if fails else "ok", "hang.")

    found = check_links(Placement(4, tuple(Gpu(index, str(index)) for index in range(4))), trial)
    assert found.level == "error" and "GPU {} and GPU {} fail together".format(*pair) in found.message
    assert ("=1 cures it" in found.message) == cured
