"""Run a job to its end: check the machine, then attempt, diagnose and, if that can help, attempt again."""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from monai_ddp_ext.compat.system import why_unsupervised
from monai_ddp_ext.devices import Placement, inventory, within_reach
from monai_ddp_ext.diagnose.job.records import Outcome
from monai_ddp_ext.diagnose.job.root_cause import Verdict, root_cause, stopped
from monai_ddp_ext.diagnose.preflight import cheap_checks
from monai_ddp_ext.diagnose.report import Attempt, Report
from monai_ddp_ext.launch import retry
from monai_ddp_ext.launch.agent_process import AgentLink, pause_after_kill
from monai_ddp_ext.launch.job import Job
from monai_ddp_ext.launch.state_dir import StateDir, scratch_folder
from monai_ddp_ext.launch.stopping import StopRequests
from monai_ddp_ext.launch.unsupervised import Unsupervised
from monai_ddp_ext.status.keeper import Keeper
from monai_ddp_ext.variables import EXAMINER, INSTRUMENT, PRELOAD, SETUP, STATE_DIR, STORE_POLICY

logger = logging.getLogger(__name__)

_WAIT_FOR_MEMORY = 30.0
_RUN_STATUS: dict[str, Any] = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


class Restart(NamedTuple):
    job: Job
    message: str
    """For the log: what is different now."""


class RestartPolicy(Protocol):
    """Restarts that change the job. They must be finite in number, since `max_restarts` does not count them."""

    may_restart: bool

    def after(self, verdict: Verdict | None, outcome: Outcome, job: Job) -> tuple[Verdict | None, Restart | None]:
        """Called after an attempt. Returns the verdict to report, and the restart that can help, if any."""

    def added_to(self, report: Report) -> Report:
        """The report, with what was changed."""


def supervise(
    job: Job, judge: Callable[[Path, bool], Verdict | None] | None = None, policies: Sequence[RestartPolicy] = ()
) -> Report:
    """Run the job and write its report. A job that fails is returned; one that cannot be started raises `UsageError`.

    Any thread may call this. The environment is never changed, and signal handlers are put back. Where the
    agent cannot run, as on Windows, the job gets one worker and one attempt.

    `judge` is called at the end, with the job's folder and whether all workers exited with 0. If they did, it can
    return a verdict that says why the job has not finished after all.
    """
    job = replace(job, placement=within_reach(job.placement))
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(StopRequests(job))
        folder = StateDir(job.state_dir)
        cleanup.callback(folder.tidy)
        keeper = Keeper(folder.path, scratch_folder(folder.path), job.details) if job.state_dir else None
        if keeper:
            cleanup.callback(keeper.close)
            job = replace(job, env={**job.env, **keeper.variables()})
        report = _attempt_until_done(job, folder, stop, policies, keeper)
        for policy in policies:
            report = policy.added_to(report)
        if judge and (verdict := judge(folder.path, report.status == "finished")):
            report = _with_verdict(report, verdict)
        report = _with_time_limit(report)
        _close_runs(folder.path, report, job.env.get(STORE_POLICY, "repair"))
        report = replace(report, path=folder.write(report))
        if keeper:
            keeper.close(report.to_dict())
        return report


def _with_verdict(report: Report, verdict: Verdict) -> Report:
    return replace(report, attempts=(*report.attempts[:-1], replace(report.attempts[-1], verdict=verdict)))


def _with_time_limit(report: Report) -> Report:
    """Rank 0 sent itself the SIGTERM, so name its reason in place of the signal."""
    last = report.attempts[-1]
    if not (last.verdict and last.status == "stopped" and (left := last.notices("time_limit"))):
        return report
    saved = next(iter(last.notices("position")), last.verdict.remedy)
    evidence = f"The SLURM job had {max(left[-1], 0)} s left before its time limit. {saved}"
    return _with_verdict(report, replace(last.verdict, summary="stopped before the time limit", evidence=evidence))


def _attempt_until_done(
    job: Job, folder: StateDir, stop: StopRequests, policies: Sequence[RestartPolicy], keeper: Keeper | None
) -> Report:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    env, report, restarts = environment(job, folder.path), Report(activity=job.activity), 0
    agent = Unsupervised(job, env) if why_unsupervised() else AgentLink(job, env)
    try:
        if obstacle := _check_machine(job, folder.path):
            return report.after(Attempt(time.time(), 0, obstacle, ()))
        folder.reserve_space()
        while True:
            started = time.time()
            may_restart = restarts < job.max_restarts or any(policy.may_restart for policy in policies)
            if keeper:
                _show_attempt(keeper, job.placement, report, policies)
            outcome = agent.run(job, len(report.attempts), may_restart, stop)
            verdict = root_cause(outcome)
            if verdict and verdict.cause == "killed":
                stop.sleep(pause_after_kill(outcome, restarts < job.max_restarts))
            if stop.signal and verdict:
                verdict = stopped(stop.signal, outcome)
            verdict, placement = _without_crowded_gpu(verdict, outcome, job.placement)
            changed = None
            for policy in policies:
                if not (changed or (placement and restarts < job.max_restarts)):
                    verdict, changed = policy.after(verdict, outcome, job)
            report = report.after(Attempt.of(outcome, verdict, started))
            if changed and outcome.can_restart:
                job, placement = changed.job, changed.job.placement
            elif verdict and verdict.transient and outcome.can_rendezvous_again:
                placement = job.placement
            if verdict is None or placement is None:
                return report
            if changed:
                logger.warning("%s\n%s", report.account(), changed.message)
            elif verdict.status == "regrouped":
                logger.info("%s Restarting the workers to take it in.", verdict.evidence)
            elif restarts < job.max_restarts:
                restarts += 1
                logger.warning("%s\nRestart %d of %d: %s.", report.account(), restarts, job.max_restarts, placement)
            else:
                return report
            job = replace(job, placement=placement)
            _await_memory(placement, stop)
            if not agent.is_usable:
                agent = AgentLink(job, env)
    finally:
        agent.close()


def _show_attempt(keeper: Keeper, placement: Placement, report: Report, policies: Sequence[RestartPolicy]) -> None:
    for policy in policies if report.attempts else ():
        report = policy.added_to(report)
    devices = [placement.device_name(local_rank) for local_rank in range(placement.workers)]
    keeper.start_attempt(devices, report.to_dict() if report.attempts else {})


def _await_memory(placement: Placement, stop: StopRequests) -> None:
    deadline = time.monotonic() + _WAIT_FOR_MEMORY
    while placement.gpus and not stop.signal and (held := retry.still_held(placement, inventory())):
        if time.monotonic() > deadline:
            return logger.warning(
                "Restarting although %s has only %s, less than at the start.", held[0], held[0].memory
            )
        stop.sleep(0.25)


def _without_crowded_gpu(
    verdict: Verdict | None, outcome: Outcome, placement: Placement
) -> tuple[Verdict | None, Placement | None]:
    """The verdict with what the GPUs show now, and where to try again without a GPU that another job fills."""
    if verdict and verdict.cause == "gpu_out_of_memory":
        now = inventory()
        if gpu := retry.crowded_gpu(verdict, outcome, placement, now):
            verdict = replace(verdict, remedy=retry.advice(gpu, now), gpu_is_shared=True)
            return verdict, retry.elsewhere(gpu, verdict, outcome, placement)
    return verdict, None


def environment(job: Job, folder: Path) -> dict[str, str]:
    env = {**os.environ, **job.env, STATE_DIR: str(folder)}
    if job.placement.workers > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    if job.examiner:
        env[EXAMINER] = job.examiner
    if job.preload:
        env[PRELOAD] = job.preload
    if job.instrument:
        env[INSTRUMENT] = job.instrument
    if job.setup:
        env[SETUP] = job.setup
    return env


def _check_machine(job: Job, folder: Path) -> Verdict | None:
    """Only a full disk refuses a job: the script may not need what else is wrong."""
    for note in job.placement.notes:
        logger.warning(note)
    for finding in cheap_checks(folder if job.state_dir else Path(job.cwd or "."), job.placement.workers):
        if job.state_dir and (finding.check, finding.level) == ("disk", "error"):
            return Verdict.of("disk_full", None, finding.message)
        if finding.level != "ok":
            logger.warning(finding.message)
    return None


def _close_runs(folder: Path, report: Report, policy: str) -> None:
    from monai_ddp_ext.tracking.writer.closing import close_runs

    close_runs(folder, _RUN_STATUS[report.status], policy)
