"""`--requeue`: putting the SLURM job back in the queue when its time ran out before the training did."""

import os
import shutil
import signal
import time
from collections.abc import Callable

from monai_ddp_ext.diagnose.report import Report
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import slurm
from monai_ddp_ext.launch.slurm import SlurmError, SlurmJob

_WAIT_FOR_FIRST_NODE = 30.0


def check(resume: str) -> None:
    """Refuse now what would fail only when the time is up."""
    if resume == "never":
        raise UsageError("With --resume never, each requeued job would start anew. Use --resume auto with --requeue.")
    if not slurm.job_id():
        raise UsageError(
            "--requeue needs a SLURM job, and SLURM_JOB_ID is not set. Submit with sbatch, or leave it out."
        )
    if not shutil.which("scontrol"):
        raise UsageError("--requeue needs SLURM's scontrol, which is not on the PATH. Add it, or leave --requeue out.")
    job = slurm.current_job()
    if not job.is_batch:
        raise UsageError(
            "SLURM requeues only batch jobs, and this one is interactive. Use sbatch, or leave out --requeue."
        )
    if not job.may_requeue:
        raise UsageError("SLURM does not allow this job to be requeued. Add `#SBATCH --requeue` to its batch script.")


def obstacle(report: Report, job: SlurmJob) -> str | None:
    """Why the job of an unfinished training is not to be requeued, if there is a reason."""
    last = report.attempts[-1]
    if report.status != "stopped":
        return "the training failed"
    if job.state != "RUNNING" and not job.has_timed_out:  # `scontrol requeue` would undo a scancel.
        return "SLURM is ending it, as after scancel or a preemption"
    is_warned = getattr(signal, "SIGUSR1", -1) in (last.stop_signal, *last.notices("stopped_by"))  # sbatch --signal
    if not (job.has_timed_out or is_warned or last.notices("time_limit")):
        return "the training was not stopped by the time limit or by SIGUSR1"
    if not _was_sent(report, "saves_on_signal"):
        return (
            "no step was saved, so the next job would get no further. It needs --resume auto, a ResilienceHandler or "
            "Resumable, and enough time to reach its first step"
        )
    if job.restarts and (_was_sent(report, "discards") or not _was_sent(report, "continues_earlier_job")):
        return (
            "it was requeued before, and yet started anew. See that its state folder outlasts a job, and look for "
            "'Starting anew' in the log"
        )
    return None


def _was_sent(report: Report, notice: str) -> bool:
    return any(any(attempt.notices(notice)) for attempt in report.attempts)


def after(report: Report, say: Callable[[str], None]) -> None:
    """Call it on every node, in the main thread, as the last thing before exiting."""
    if report.status == "finished":
        return
    number = str(slurm.job_id())
    if report.attempts[-1].node != 0:
        # If this node exited with 1 now, srun could kill the first before that has requeued the job.
        if "SLURM_STEP_ID" in os.environ and not obstacle(report, slurm.job_from_variables(os.environ)):
            time.sleep(_WAIT_FOR_FIRST_NODE)
        return
    if reason := obstacle(report, slurm.current_job()):
        return say(f"SLURM job {number} is not requeued: {reason}.")
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM's may come before scontrol has returned.
    try:
        slurm.scontrol("requeue", number)
        say(f"SLURM job {number} is requeued.")
    except SlurmError as failure:
        say(f"SLURM job {number} could not be requeued ({failure}). Submit it again to go on.")
    finally:
        signal.signal(signal.SIGTERM, previous)
