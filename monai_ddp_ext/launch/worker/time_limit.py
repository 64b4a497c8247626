"""Stopping a training that saves on a signal, shortly before its SLURM job's time limit.

This runs in rank 0 and not in the supervisors. Only the worker knows whether a signal would save anything just now, and
one signal to one worker stops all nodes at the same step.
"""

import os
import signal
import threading
import time
from typing import Any

from monai_ddp_ext import notices
from monai_ddp_ext.launch import slurm

MARGIN = 120.0  # seconds


def stop_time(started: float, end: float | None) -> float | None:
    """A short job keeps three quarters of its time. An end before the start is stale, as the limit was extended."""
    if end is None or end <= started:
        return None
    return end - min(MARGIN, (end - started) / 4)


def stop_before_limit() -> None:
    """Call it when the worker starts."""
    if slurm.job_id() and os.environ.get("RANK") == "0" and os.name == "posix":
        notices.send_with(TimeLimit().on_notice)


class TimeLimit:
    """Watches the clock only while a training has its signal handlers in place."""

    def __init__(self) -> None:
        self._started = time.time()
        self._job: slurm.SlurmJob | None = None
        self._training_ended = threading.Event()
        self._lock = threading.RLock()

    def on_notice(self, notice: dict[str, Any]) -> None:
        if "saves_on_signal" in notice:
            with self._lock:  # The training puts the old handlers back next, so no signal of ours may follow.
                self._training_ended.set()
            if notice["saves_on_signal"]:
                self._training_ended = ended = threading.Event()
                threading.Thread(target=self._watch, args=(ended,), name="monai-ddp time limit", daemon=True).start()

    def _watch(self, training_ended: threading.Event) -> None:
        self._job = self._job or slurm.current_job()
        while (left := self._seconds_left()) is not None and not training_ended.wait(min(left, 60)):
            if not self._is_due():
                continue
            self._job = slurm.current_job(self._job)  # The limit may have been extended.
            with self._lock:
                if self._job.state != "RUNNING" or training_ended.is_set():  # SLURM sends its own signal.
                    return
                if self._is_due():
                    notices.send(time_limit=round((self._job.end or 0) - time.time()))
                    return os.kill(os.getpid(), signal.SIGTERM)

    def _seconds_left(self) -> float | None:
        moment = stop_time(self._started, self._job.end if self._job else None)
        return None if moment is None else moment - time.time()

    def _is_due(self) -> bool:
        return (left := self._seconds_left()) is not None and left <= 0
