"""Under real limits on RAM, shared memory and open files, torchrun fails, and we finish with the same weights."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.matrix import drivers, toy
from tests.memory.limits import in_group, ram_limit, with_dev_shm, with_open_files

SCRIPT = Path(__file__).with_name("limited.py")
CASES = 12
OURS = ["monai_ddp_ext", "run", "--resume=auto", "--state-dir=state"]
TORCHRUN = ["torch.distributed.run", "--standalone"]
# The MiB of a case, its tensors, and the loader's workers.
LARGE, SHARED, MANY = (100, 1, 0), (24, 1, 2), (1, 100, 2)


def run(folder, launcher, settings, before=(), workers=1, seconds=300):
    folder.mkdir()
    words = [sys.executable, "-m", *launcher, f"--nproc-per-node={workers}", SCRIPT, CASES, *settings]
    with (folder / "output").open("w") as output:
        command = [*before, "timeout", seconds, *words]
        code = subprocess.run(list(map(str, command)), cwd=folder, stdout=output, stderr=output).returncode
    job = SimpleNamespace(code=code, output=(folder / "output").read_text())
    if launcher is OURS:
        job.report = json.loads((folder / "state" / "report.json").read_text())
        job.causes = [attempt["cause"] for attempt in job.report["attempts"][:-1]]
        assert code == 0, job.output
        job.weights = (folder / "weights").read_text()
    return job


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Without a limit. They depend on none of the script's settings."""
    return run(tmp_path_factory.mktemp("limits") / "free", OURS, (0, 1, 0)).weights


@pytest.mark.extended
def test_the_stock_stack_fails_under_each(tmp_path):
    with ram_limit(1400) as members:
        assert "SIGKILL" in run(tmp_path / "ram", TORCHRUN, LARGE, in_group(members)).output
    for name, settings, before, words in [
        ("shm", SHARED, with_dev_shm(16), ("shared memory", "No space left")),
        ("files", MANY, with_open_files(128, 4096), ("Too many open files", "ancdata")),
    ]:
        job = run(tmp_path / name, TORCHRUN, settings, before, seconds=90)  # It may hang after the error.
        assert job.code and any(each in job.output for each in words), job.output


def test_a_cache_that_would_not_fit_in_ram(tmp_path, weights):
    with ram_limit(1400) as members:
        job = run(tmp_path / "job", OURS, LARGE, in_group(members))
    assert (job.causes, job.weights) == ([], weights)
    assert job.report["memory"][0].startswith("Caching a dataset would take about 1.2 GiB")


@pytest.mark.extended
def test_two_workers_share_the_limit_and_one_line(tmp_path):
    free = run(tmp_path / "free", OURS, (0, 1, 0), workers=2)
    with ram_limit(2800) as members:
        job = run(tmp_path / "job", OURS, LARGE, in_group(members), workers=2)
    assert (job.causes, job.weights) == ([], free.weights)
    assert sum(line.startswith("Caching a dataset on 2 workers") for line in job.output.splitlines()) == 1


@pytest.mark.extended
def test_a_worker_that_the_kernel_kills_restarts_with_a_smaller_cache(tmp_path, weights):
    with ram_limit(2000) as members:
        job = run(tmp_path / "job", OURS, (60, 1, 2, 800), in_group(members))
    assert (set(job.causes), job.weights) == ({"host_out_of_memory"}, weights)
    assert "cached" in job.report["memory"][0]


def test_a_small_dev_shm(tmp_path, weights):
    job = run(tmp_path / "job", OURS, SHARED, with_dev_shm(16))
    assert (job.causes, job.weights) == (["shared_memory"], weights)
    assert "pipes" in job.report["memory"][0]


@pytest.mark.extended
def test_a_low_soft_limit_on_open_files_is_raised(tmp_path, weights):
    job = run(tmp_path / "job", OURS, MANY, with_open_files(128, 4096))
    assert (job.causes, job.weights) == ([], weights)


@pytest.mark.extended
def test_a_low_hard_limit_on_open_files(tmp_path, weights):
    job = run(tmp_path / "job", OURS, MANY, with_open_files(128, 128))
    assert (job.causes, job.weights) == (["open_files"], weights)


@pytest.mark.extended
@pytest.mark.parametrize("integration", [drivers.Label, drivers.Bundle, drivers.Auto3DSeg])
def test_each_integration_caches_what_fits(tmp_path, monkeypatch, integration):
    for name, value in {"EPOCHS": 1, "EDGE": 64, "CASES": [f"case_{n:03}.nii.gz" for n in range(600)]}.items():
        monkeypatch.setattr(toy, name, value)
    monkeypatch.setenv(toy.STEP_FAULT, "none:0")

    def train(name, memory, members=None):
        driver = integration(tmp_path / name)
        driver.memory, driver.cases, stock = memory, "off", driver.train
        driver.train = lambda store: (members and members.write_text(str(os.getpid())), stock(store))
        return driver.run()

    with ram_limit(2000) as members:
        stock, ours = train("stock", "off", members), train("ours", "auto", members)
    # The kernel may choose the supervisor, which is a fork of pytest here, and as large.
    assert stock.process.exitcode == -signal.SIGKILL or stock.report["cause"] == "host_out_of_memory"
    assert ours.error is None and "would take about" in " ".join(ours.report["memory"]), ours.output
    if integration is not drivers.Auto3DSeg:  # Its template's loop is not seeded.
        free = train("free", "off")
        assert len({(job.folder / "steps").read_text().splitlines()[-1] for job in (ours, free)}) == 1
