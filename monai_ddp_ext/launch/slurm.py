"""What SLURM says of the job that this process runs in."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from monai_ddp_ext.errors import DDPExtError

_TIMEOUT = 15  # Seconds. scontrol itself gives a silent controller 10.


class SlurmError(DDPExtError):
    """scontrol is missing, or failed."""


@dataclass(frozen=True)
class SlurmJob:
    state: str = "RUNNING"
    end: float | None = None
    """In seconds since 1970. None without a limit. A job that is being ended has the present time."""
    has_timed_out: bool = False
    is_batch: bool = True
    may_requeue: bool = True
    restarts: int = 0


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID") or None


def scontrol(*words: str) -> str:
    env = {**os.environ, "SLURM_TIME_FORMAT": "%s"}  # The user may have chosen one such as "Tomorr 14:00".
    try:
        done = subprocess.run(
            ["scontrol", *words], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"scontrol gave no answer in {_TIMEOUT} s") from None
    except OSError as failure:
        raise SlurmError(f"scontrol cannot be run: {failure.strerror}") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]
        raise SlurmError(f"scontrol says: {said or f'exit code {done.returncode}'}")
    return done.stdout.decode(errors="replace")


def current_job(last_known: SlurmJob | None = None) -> SlurmJob:
    """The controller's word comes first: the variables are as old as the job, whose limit may have changed since."""
    with suppress(SlurmError):
        if (number := job_id()) and (job := parse_job(scontrol("show", "job", number), number)):
            return job
    return last_known or job_from_variables(os.environ)


def job_from_variables(env: Mapping[str, str]) -> SlurmJob:
    """For where scontrol is out of reach, as in a container. SLURM sets the end time from 23.02."""
    return SlurmJob(end=_moment(env.get("SLURM_JOB_END_TIME", "")), restarts=_count(env.get("SLURM_RESTART_COUNT", "")))


def parse_job(text: str, number: str) -> SlurmJob | None:
    """Read `scontrol show job`. For the task that has its array's own number, that lists the whole array."""
    for record in re.split(r"^(?=JobId=)", text, flags=re.MULTILINE):
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", record)))  # The first counts: free text comes later.
        if fields.get("JobId") == number:
            state = fields.get("JobState", "RUNNING")
            return SlurmJob(
                state=state,
                end=None if fields.get("TimeLimit") == "UNLIMITED" else _moment(fields.get("EndTime", "")),
                has_timed_out=state == "TIMEOUT" or (state, fields.get("Reason")) == ("COMPLETING", "TimeLimit"),
                is_batch=fields.get("BatchFlag") != "0",
                may_requeue=fields.get("Requeue") != "0",
                restarts=_count(fields.get("Restarts", "")),
            )
    return None


def _moment(text: str) -> float | None:
    with suppress(ValueError):
        return float(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp()
    return None


def _count(text: str) -> int:
    return int(text) if text.isdecimal() else 0
