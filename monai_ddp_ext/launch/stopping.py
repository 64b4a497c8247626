"""Turn Ctrl-C, SIGTERM and their like into a request to stop, for as long as a job runs."""

import logging
import signal
import threading
import time
from types import FrameType
from typing import Any

from monai_ddp_ext.compat.system import IS_WINDOWS
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import streams
from monai_ddp_ext.launch.job import Job

_POSIX_ONLY = ("SIGHUP", "SIGQUIT", "SIGUSR1")


class StopRequests:
    """A context. Only the main thread receives signals; elsewhere `Job.stop` is the way to stop."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._previous: dict[int, Any] = {}
        self._received: list[tuple[int, float]] = []

    @property
    def signal(self) -> int | None:
        if self._received:
            return self._received[0][0]
        return int(signal.SIGTERM) if self._job.stop.is_set() else None

    @property
    def is_urgent(self) -> bool:
        """Ctrl-C was pressed again. Wrappers that pass a signal on can deliver the first one twice."""
        presses = [moment for number, moment in self._received if number == signal.SIGINT]
        return bool(presses) and presses[-1] - presses[0] > 0.2

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.signal and time.monotonic() < deadline:
            time.sleep(0.02)

    def __enter__(self) -> "StopRequests":
        numbers = [_number(name) for name in self._job.stop_signals if not (IS_WINDOWS and name in _POSIX_ONLY)]
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                previous = signal.getsignal(number)
                under_nohup = number == getattr(signal, "SIGHUP", None) and previous == signal.SIG_IGN
                if previous is not None and not under_nohup and number not in self._previous:
                    self._previous[number] = signal.signal(number, self._on_signal)
        return self

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._received.append((number, time.monotonic()))
        if frame and frame.f_code.co_filename == logging.__file__:  # Python goes back into a write that blocks.
            streams.discard_if_unread(2)

    def __exit__(self, *_: object) -> None:
        for number, previous in self._previous.items():
            signal.signal(number, previous)
        # A server that was told to shut down while it waited for us must still hear of it.
        for number in dict(self._received):
            if callable(self._previous[number]) and self._previous[number] is not signal.default_int_handler:
                self._previous[number](number, None)


def _number(name: str) -> int:
    number = getattr(signal.Signals, "SIG" + name.strip().upper().removeprefix("SIG"), None)
    if number is None or number.name in ("SIGKILL", "SIGSTOP"):
        raise UsageError(f"'{name}' is not a signal that can be handled. Use names such as SIGTERM,SIGUSR1.")
    return int(number)
