"""What must hold in every integration.

Starting a job takes far longer than its training, so the scenarios share a few jobs, which follow each other in one
folder. Each job is a fixture that needs the one before and keeps what the tests look at, so any test can run alone.
"""

import os
import re
import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from monai_ddp_ext.demo.history import read_runs, store_uri, write_damaged_store
from monai_ddp_ext.errors import TrainingFailed, UsageError
from monai_ddp_ext.status.files import read_status
from tests.matrix import toy
from tests.waiting import wait_until


def saved_files(driver):
    """Checkpoints and models."""
    return {path: path.read_bytes() for path in driver.work.rglob("*.pt")}


def tensors_in(content):
    if isinstance(content, torch.Tensor):
        yield content
    elif isinstance(content, dict | list | tuple):
        for item in content.values() if isinstance(content, dict) else content:
            yield from tensors_in(item)


def lines_on_starting_anew(job):
    # A logger may put the time and its name first.
    return [line[line.index("Starting anew") :] for line in job.output.splitlines() if "Starting anew" in line]


class Scenarios:
    integration = None  # a driver's class
    epoch_while_waiting = 2

    @pytest.fixture(scope="class")
    def driver(self, tmp_path_factory):
        return self.integration(tmp_path_factory.mktemp("matrix"))

    @pytest.fixture(scope="class")
    def damage(self, driver):
        with patch.dict(os.environ):  # It allows file stores.
            path = write_damaged_store(driver.mlruns, "earlier")
        return SimpleNamespace(path=path, content=path.read_bytes())

    @pytest.fixture(scope="class")
    def stopped(self, driver, damage):
        """The first job is stopped in epoch 2."""
        job = driver.run("stop:2", store="off")
        job.saved = saved_files(driver)
        return job

    @pytest.fixture(scope="class")
    def continued(self, driver, damage, stopped):
        """The second finds the cases elsewhere, and gets a NaN in epoch 3."""
        driver.move_cases()
        job = driver.run("nan:3", store="off")
        job.saved = {path: torch.load(path, weights_only=False) for path in saved_files(driver)}
        job.damaged = damage.path.read_bytes()
        job.names = {path.name for path in driver.folder.rglob("*")}
        return job

    @pytest.fixture(scope="class")
    def killed(self, driver, continued):
        """The third has an edited label. In epoch 2 it waits while a rival is started, and then a worker dies."""
        toy.edit_label(driver.studies)
        earlier_runs = len(list(driver.mlruns.glob("*/*/metrics")))
        with driver.running("wait_and_die:2") as job:
            wait_until(lambda: (job.folder / "waiting").exists() or not job.process.is_alive(), seconds=400)
            assert job.process.is_alive(), job.output
            since = time.time() + 1  # for the workers' last messages
            wait_until(lambda: read_status(driver.state_dir)["updated"] > since)
            job.status_while_waiting = read_status(driver.state_dir)
            job.saved_before_rival = saved_files(driver)
            job.rival = driver.run()
            job.saved_after_rival = saved_files(driver)
            (job.folder / "go_on").touch()
        with patch.dict(os.environ):
            job.runs = read_runs(store_uri(driver.mlruns.parent))[earlier_runs:]
        return job

    @pytest.fixture(scope="class")
    def skipping(self, tmp_path_factory):
        """In a folder of its own, one image is cut short, and cases is skip."""
        driver = self.integration(tmp_path_factory.mktemp("skipping"))
        driver.cases, path = "skip", driver.studies / toy.CASES[2]
        content = path.read_bytes()[:-40]
        path.write_bytes(content)
        job = driver.run()
        job.file, job.is_unchanged = str(path), path.read_bytes() == content
        with patch.dict(os.environ):
            job.run = read_runs(store_uri(driver.mlruns.parent))[-1]
        return job

    @pytest.mark.extended
    def test_a_bad_case_is_named_and_left_out(self, skipping):
        assert (skipping.error, skipping.report["status"]) == (None, "finished"), skipping.output
        first, _ = skipping.report["attempts"]
        assert (first["cause"], first["case"], skipping.report["case"]) == ("bad_case", skipping.file, None)
        assert [entry["file"] for entry in skipping.report["skipped"]] == [skipping.file]
        assert f"Left out {skipping.file}: LoadImaged cannot read" in "\n".join(skipping.output.splitlines()[-20:])
        assert skipping.file in skipping.run.tags["ddp.skipped"] and "epoch_length" not in str(
            skipping.report["warnings"]
        )
        assert skipping.is_unchanged and skipping.epochs[-toy.EPOCHS :] == [1, 2, 3, 4]

    def test_a_stopped_training_has_not_finished(self, stopped):
        assert (stopped.error, stopped.report["status"]) == (TrainingFailed, "stopped"), stopped.output
        assert (stopped.epochs, len(stopped.report["attempts"])) == ([1, 2], 1)
        assert stopped.saved

    def test_the_next_job_continues_though_the_cases_have_moved(self, stopped, continued):
        assert continued.epochs[:1] == [2], continued.output
        assert continued.weights[0] == int((stopped.folder / "weights_at_stop").read_text())
        assert not lines_on_starting_anew(continued)

    def test_store_off_leaves_a_damaged_store_alone(self, damage, continued):
        assert continued.damaged == damage.content
        assert not [name for name in continued.names if name.endswith((".quarantine", ".db"))]

    def test_nan_is_a_failure(self, continued):
        assert (continued.error, continued.report["status"]) == (TrainingFailed, "failed"), continued.output
        assert (continued.report["cause"], continued.epochs[-1]) == ("non_finite_loss", 3), continued.output
        assert len(continued.report["attempts"]) == 1

    def test_nan_is_never_saved(self, continued):
        assert "model.pt" in {path.name for path in continued.saved}
        for path, content in continued.saved.items():
            assert not any(tensor.isnan().any() for tensor in tensors_in(content)), path

    def test_an_edited_label_starts_anew(self, killed):
        assert killed.epochs[:1] == [1], killed.output
        lines = lines_on_starting_anew(killed)
        assert len(lines) == 1 and "cases" in lines[0], killed.output

    def test_a_busy_folder_is_refused_and_its_training_unharmed(self, killed):
        assert (killed.rival.error, killed.rival.epochs) == (UsageError, []), killed.rival.output
        assert "Another training is using" in killed.rival.output
        assert killed.saved_before_rival and killed.saved_after_rival == killed.saved_before_rival
        assert killed.error is None, killed.output

    def test_a_killed_worker_is_restarted_and_resumes(self, driver, killed):
        assert (killed.error, killed.report["status"]) == (None, "finished"), killed.output
        attempts = [(attempt["cause"], attempt["rank"]) for attempt in killed.report["attempts"]]
        assert attempts == [("killed", driver.workers - 1), (None, None)]
        assert killed.epochs == [1, 2, 2, 3, 4]
        assert killed.weights[1] == killed.weights[2] and len(set(killed.weights)) == toy.EPOCHS

    def test_the_status_while_it_runs(self, driver, killed):
        status = killed.status_while_waiting
        assert (status["status"], status["epoch"], status["epochs"]) == ("running", self.epoch_while_waiting, 4)
        assert status["seconds_left"] > 0 and status["checkpoint"] and status["score"]["name"] == driver.score
        assert [(each["rank"], each["device"]) for each in status["workers"]] == [
            (rank, "CPU") for rank in range(driver.workers)
        ]
        assert all(each["memory"] > 2**26 and each["step_seconds"] > 0 for each in status["workers"])

    def test_the_status_at_each_end(self, stopped, continued, killed):
        assert [job.status["status"] for job in (stopped, continued, killed)] == ["stopped", "failed", "finished"]
        assert continued.status["failure"]["cause"] == "non_finite_loss"
        assert continued.status["curves"]["loss"][0] == stopped.status["curves"]["loss"][0]
        status = killed.status
        assert [each["cause"] for each in status["restarts"]] == ["killed"] and status["resumes"] == [1]
        assert [epoch for epoch, _ in status["curves"]["score"]] == [1, 2, 3, 4] and status["curves"]["loss"]
        assert (status["epoch"], status["step"], status["advice"]) == (4, status["steps"], [])

    def test_a_restarted_training_is_one_mlflow_run(self, driver, killed):
        assert [run.status for run in killed.runs] == ["FINISHED"]
        steps = [step for step, _ in killed.runs[0].curves[driver.score]]
        assert len(steps) == len(set(steps)) == toy.EPOCHS


class ScenariosThatExpectATraining(Scenarios):
    """A script of one's own need not train, and has its own output and its own MLflow tags."""

    def test_each_workers_output_is_kept_and_only_rank_0s_routine_is_shown(self, driver, killed):
        logs = [(driver.state_dir / "logs" / f"worker_{rank}.log").read_text() for rank in range(driver.workers)]
        assert all(f"routine of rank {rank}" in log and "attempt 2 ====" in log for rank, log in enumerate(logs))
        assert set(re.findall(r"routine of rank (\d)", killed.output)) == {"0"}
        assert ("[rank1]: WARNING of rank 1" in killed.output) == (driver.workers > 1)
        assert "Distributed Training = FALSE" not in killed.output

    def test_the_mlflow_run_has_the_cases_the_workers_and_the_versions(self, driver, killed):
        tags = killed.runs[0].tags
        assert sorted(f"{tags['ddp.training_cases']}, {tags['ddp.validation_cases']}".split(", ")) == toy.CASES
        assert (tags["ddp.split"], tags["ddp.workers"]) == ("4 training, 1 validation", str(driver.workers))
        assert f"torch {torch.__version__.partition('+')[0]}" in tags["ddp.versions"]

    def test_exit_0_without_training_is_a_failure(self, driver, killed):
        """After a finished training, whose result must not pass for this one's."""
        job = driver.run("exit:0")
        assert (job.error, job.report["status"], job.epochs) == (TrainingFailed, "failed", []), job.output
        assert "did not train" in job.output
