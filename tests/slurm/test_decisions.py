"""When to stop and whether to requeue, with a stand-in for scontrol. `test_cluster.py` has the real one."""

import os
import signal
import threading
import time

import pytest

from monai_ddp_ext.diagnose.job.records import WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.diagnose.report import Attempt, Report
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import requeue, slurm
from monai_ddp_ext.launch.slurm import SlurmJob
from monai_ddp_ext.launch.worker.time_limit import TimeLimit, stop_time
from tests.launch.commands import running
from tests.launch.conftest import write_script

SHOWN = """\
JobId=8 ArrayJobId=7 ArrayTaskId=0 JobName=other
   JobState=PENDING Reason=None EndTime=Unknown

JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=spleen
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:03 TimeLimit=04:00:00 TimeMin=N/A
   StartTime=1700000000 EndTime=1700014400 Deadline=N/A
   Command=/home/ada/job.sh Restarts=9
"""
SAVED, NEAR, CONTINUED = {"saves_on_signal": True}, {"time_limit": 120}, {"continues_earlier_job": True}


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """The file that `scontrol show job` prints. Calls are listed in `calls`."""
    program = tmp_path / "scontrol"
    program.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\ncat {tmp_path}/shown\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (tmp_path / "shown").write_text(SHOWN)
    return tmp_path / "shown"


def report_of(*notices, status="stopped", **more):
    verdict = None if status == "finished" else Verdict("killed", "", None, "", "", status=status)
    return Report((Attempt(0, 0, verdict, (WorkerRecord(0, notices=list(notices)),), **more),))


@pytest.mark.parametrize(("end", "moment"), [(15400, 15280), (1060, 1045), (None, None), (900, None)])
def test_the_margin(end, moment):
    assert stop_time(1000, end) == moment


def test_scontrol_beats_the_variables_while_it_answers(scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1700000060")
    assert slurm.current_job() == SlurmJob(end=1700014400, restarts=2)
    scontrol.write_text(SHOWN.replace("04:00:00", "UNLIMITED"))
    assert (known := slurm.current_job()).end is None
    scontrol.unlink()
    assert (slurm.current_job(known), slurm.current_job().end) == (known, 1700000060)
    assert slurm.job_from_variables({"SLURM_JOB_END_TIME": "soon"}).end is None


@pytest.mark.parametrize(
    ("report", "job", "words"),
    [
        (report_of(SAVED, NEAR), SlurmJob(), None),
        (report_of(SAVED, NEAR, CONTINUED), SlurmJob(restarts=3), None),
        (report_of(SAVED, stop_signal=signal.SIGUSR1), SlurmJob(), None),
        (report_of(SAVED, {"stopped_by": signal.SIGUSR1}), SlurmJob(), None),
        (report_of(SAVED), SlurmJob("COMPLETING", has_timed_out=True), None),
        (report_of(SAVED, NEAR, status="failed"), SlurmJob(), "failed"),
        (report_of(SAVED, NEAR), SlurmJob("COMPLETING"), "scancel"),
        (report_of(SAVED, stop_signal=signal.SIGTERM), SlurmJob(), "not stopped by the time limit"),
        (report_of(CONTINUED), SlurmJob("COMPLETING", has_timed_out=True), "no step was saved"),
        (report_of(SAVED, NEAR, {"continues_earlier_job": False}), SlurmJob(restarts=1), "started anew"),
        (report_of(SAVED, NEAR, CONTINUED, {"discards": True}), SlurmJob(restarts=1), "started anew"),
    ],
)
def test_whether_to_requeue(report, job, words):
    reason = requeue.obstacle(report, job)
    assert reason is None if words is None else words in reason


def test_only_the_first_node_requeues_and_only_an_unfinished_training(scontrol):
    said = []
    for settings in ({"node": 1}, {"status": "finished"}, {}):
        requeue.after(report_of(SAVED, NEAR, CONTINUED, **settings), said.append)
    assert said == ["SLURM job 7 is requeued."]
    assert scontrol.with_name("calls").read_text() == "show job 7\nrequeue 7\n"
    scontrol.unlink()
    requeue.after(report_of(SAVED, NEAR), said.append)
    assert "could not be requeued (scontrol says: " in said[1]


def test_what_could_not_be_requeued_is_refused_at_the_start(scontrol, monkeypatch):
    requeue.check("auto")
    for setting, words in (("Requeue=", "#SBATCH --requeue"), ("BatchFlag=", "interactive")):
        scontrol.write_text(SHOWN.replace(f"{setting}1", f"{setting}0"))
        with pytest.raises(UsageError, match=words):
            requeue.check("auto")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="not on the PATH"):
        requeue.check("auto")
    monkeypatch.delenv("SLURM_JOB_ID")
    with pytest.raises(UsageError, match="needs a SLURM job"):
        requeue.check("auto")


@pytest.mark.parametrize("then", ["the same", "extended", "lifted", "cancelled", "no longer saving"])
def test_the_limit_is_asked_for_again_before_stopping(monkeypatch, then):
    limit, signals, asked = TimeLimit(), [], []
    first = SlurmJob(end=time.time() + 0.05)
    later = {"extended": SlurmJob(end=time.time() + 0.3), "lifted": SlurmJob(), "cancelled": SlurmJob("COMPLETING", 1)}

    def current_job(known=None):
        asked.append(known)
        if known and then == "no longer saving":
            limit.on_notice({"saves_on_signal": False})
        return later.get(then, first) if known else first

    monkeypatch.setattr(slurm, "current_job", current_job)
    monkeypatch.setattr(os, "kill", lambda *_: signals.append(time.time()))
    limit.on_notice(SAVED)
    for thread in threading.enumerate():
        if "time limit" in thread.name:
            thread.join()
    assert len(signals) == (then in ("the same", "extended")) and len(asked) >= 2
    assert then != "extended" or signals[0] > first.end + 0.1


@pytest.mark.end_to_end
def test_a_training_is_saved_and_requeued_but_not_cut_short_before_it_saves(scontrol, tmp_path):
    body = f"""
        from pathlib import Path
        shown, end = Path("{scontrol}"), int(time.time()) + 1
        shown.write_text(shown.read_text().replace("1700014400", str(end)).replace("Restarts=2", "Restarts=0"))
        import torch
        from monai_ddp_ext import Resumable
        time.sleep(max(0, end - time.time()))
        training = Resumable("state", network=torch.nn.Linear(1, 1))
        for epoch in training.epochs(1):
            for batch in training.batches(range(10_000)):
                time.sleep(0.01)
    """
    with running(tmp_path, "--requeue", write_script(tmp_path, body)) as run:
        code, report, output = run.ended()
    assert (code, report["status"]) == (1, "stopped"), output
    assert "left before its time limit. It is saved after step" in report["evidence"]
    assert output.endswith("SLURM job 7 is requeued.\n")
