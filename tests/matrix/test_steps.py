"""Trainings that are stopped and killed at random steps end, bit for bit, as one left alone."""

import os
import random

import pytest

from monai_ddp_ext.demo.history import read_runs, store_uri
from tests.matrix import drivers, toy

STEPS = toy.EPOCHS * (len(toy.CASES) - toy.VALIDATED)


def run(driver, fault):
    """The job, and the weights after each of its steps."""
    os.environ[toy.STEP_FAULT] = fault
    job = driver.run()
    lines = (job.folder / "steps").read_text().splitlines()
    return job, {int(step): weights for step, weights in map(str.split, lines)}


@pytest.mark.extended
@pytest.mark.parametrize("integration", [drivers.Label, drivers.Bundle, drivers.UneditedScript, drivers.Loop])
def test_stopped_and_killed_at_random_steps(tmp_path, integration):
    _, alone = run(integration(tmp_path / "alone"), "none:0")
    driver = integration(tmp_path / "stopped")
    driver.checkpoint_every = 0.001
    stop, kill = sorted(random.Random(integration.__name__).sample(range(2, STEPS), 2))

    job, first = run(driver, f"SIGTERM:{stop}")
    assert (job.report["status"], max(first)) == ("stopped", stop), job.output
    assert "It is saved after" in "".join(job.output.splitlines()[-3:])
    job, second = run(driver, f"SIGKILL:{kill}")
    assert min(second) in (stop, stop + 1) and max(second) == kill, job.output
    job, third = run(driver, "none:0")
    assert job.report["status"] == "finished" and stop <= min(third) <= kill, job.output

    assert len(alone) == STEPS and first | second | third == alone
    if driver.mlruns:
        (only,) = read_runs(store_uri(driver.mlruns.parent))
        (losses,) = (curve for name, curve in only.curves.items() if name.lower().endswith("loss"))
        assert [step for step, _ in losses] == list(range(1, STEPS + 1))
