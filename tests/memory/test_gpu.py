"""The GPU's remedies, against an allocator that really has a cap. `tests/gpu/capped` says which."""

import json
import os
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
import torch

from tests.gpu import ROOT, capped, checks
from tests.gpu.jobs import Job, environment
from tests.gpu.workers import less_memory
from tests.matrix import drivers, label_task, toy
from tests.memory import on_gpu

pytestmark = pytest.mark.extended


@pytest.fixture(autouse=True)
def device():
    if not torch.cuda.is_available():
        if not shutil.which("g++"):
            pytest.skip("the capped device needs g++")
        capped.build()


def test_a_script_takes_every_remedy_and_ends_as_without_a_cap(tmp_path):
    machine = {"gpus": [{}] * torch.cuda.is_available()}
    job = Job(tmp_path, environment(tmp_path), time.monotonic() + 800, machine)
    assert checks.less_memory(job).startswith("5 remedies")


def test_when_nothing_fits_it_says_what_to_shrink(tmp_path):
    job = Job(tmp_path, {**os.environ, "PYTHONPATH": str(ROOT)}, time.monotonic() + 800, {"gpus": []})
    assert job.python("monai_ddp_ext", "run", "--resume=auto", "--state-dir=state", "-m", less_memory.__name__, 4, 8)
    report = job.read("state/report.json")
    assert [attempt["cause"] for attempt in report["attempts"]] == ["gpu_out_of_memory"] * 3
    assert all(words in report["remedy"] for words in ("needed at least", "was free", "patch size", "--memory split"))


def label(folder, monkeypatch):
    monkeypatch.setattr(label_task, "Task", on_gpu.Task)
    return drivers.Label(folder)


def bundle(folder, monkeypatch):
    driver = drivers.Bundle(folder)
    path = driver.work / "configs" / "train.json"
    config = json.loads(path.read_text())
    config.update(patch=less_memory.PATCH, network_def={"_target_": f"{on_gpu.__name__}.Net"})
    config["train"]["handlers"].append({"_target_": f"{on_gpu.__name__}.OnDevice"})
    config["validate"]["evaluator"]["inferer"].update(sw_batch_size=4, overlap=0)
    path.write_text(json.dumps(config))
    return driver


@pytest.mark.skipif(torch.cuda.is_available(), reason="the drivers hide the GPUs")
@pytest.mark.parametrize("integration", [label, bundle])
def test_a_round_ends_bit_for_bit_as_without_a_cap_and_the_next_starts_with_what_worked(
    tmp_path, monkeypatch, integration
):
    monkeypatch.setattr(toy, "EDGE", 3 * less_memory.PATCH)
    monkeypatch.setattr(toy, "EPOCHS", 2)
    monkeypatch.setenv(on_gpu.CAP, "1000")
    free = integration(tmp_path / "free", monkeypatch).run()
    assert free.error is None and not free.report["memory"], free.output

    monkeypatch.setenv(on_gpu.CAP, "8")
    driver = integration(tmp_path / "capped", monkeypatch)
    first = driver.run()
    phases = [attempt["phase"] for attempt in first.report["attempts"]]
    assert first.error is None and phases[:-1] == ["train", "train", "validate", "validate"], first.output[-3000:]
    assert (first.folder / "result").read_text() == (free.folder / "result").read_text()
    with closing(sqlite3.connect(next(driver.work.rglob("ml*.db")))) as database:
        ((tag,),) = database.execute("SELECT value FROM tags WHERE key = 'ddp.memory'")
    assert tag == " ".join(first.report["memory"]) and "copying activations is" in tag

    second = driver.run()
    assert len(second.report["attempts"]) == 1 and "ran out of GPU memory before" in second.output, second.output
    driver.memory = "off"
    assert [attempt["cause"] for attempt in driver.run().report["attempts"]] == ["gpu_out_of_memory"]
