"""In a worker: putting off SIGTERM, SIGUSR1 and a first Ctrl-C until the training has been saved."""

import inspect
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any

from monai_ddp_ext import notices, patches

NUMBERS = {getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)}

_active: list["StopSignals"] = []
_masks: dict[int, Any] = {}  # by thread, while it forks


class StopSignals:
    """Only the main thread can handle signals. In another, they stay as they are."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.at_once: Callable[[], None] | None = None
        """Called from the handler. For while there is nothing left to save."""
        self._previous: dict[int, Any] = {}
        self._first = 0.0

    def install(self) -> None:
        if self._previous or threading.current_thread() is not threading.main_thread():
            return
        self.received = None
        for number in NUMBERS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._previous[number] = patches.install("stop_signals", signal.signal, number, self._handle)
        _active.append(self)
        _shield_loader_workers()
        notices.send(saves_on_signal=True, has_handler=callable(self._previous.get(signal.SIGTERM)))

    def uninstall(self) -> None:
        if self._previous and threading.current_thread() is threading.main_thread():
            _active.remove(self)
            notices.send(saves_on_signal=False)
            while self._previous:
                number, previous = self._previous.popitem()
                if signal.getsignal(number) == self._handle:  # unless the script has set its own since
                    signal.signal(number, previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self.received is None:
            self.received, self._first = number, now
            # The script's own handler. If that means to end the process, we do so after saving.
            if callable(own := self._previous[number]) and own is not signal.default_int_handler:
                with suppress(SystemExit, KeyboardInterrupt):
                    own(number, frame)
        elif number == signal.SIGINT and now - self._first > 0.2:  # A launcher may pass on the first press again.
            raise KeyboardInterrupt
        if self.at_once:
            self.at_once()


def stop_error(number: int) -> BaseException:
    """What ends the script, as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@cache
def _shield_loader_workers() -> None:
    """A scheduler signals every process of a job. If a loader's worker died of that, torch would end the step."""
    if hasattr(signal, "sigwaitinfo"):
        hooks = {"before": _block, "after_in_parent": _unblock, "after_in_child": _obey_only_parent}
        patches.install("loader_worker_signals", os.register_at_fork, **hooks)


def _block() -> None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if _active and any(name.endswith(os.path.join("torch", "utils", "data", "dataloader.py")) for name in files):
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, NUMBERS)


def _unblock() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _obey_only_parent() -> None:
    """In a new process. Any other than a loader's worker gets the handlers that it would have had."""
    is_loader_worker, parent = _masks.pop(threading.get_ident(), None) is not None, os.getppid()
    while _active:
        for number, previous in _active.pop()._previous.items():
            signal.signal(number, previous)

    def wait() -> None:
        while signal.sigwaitinfo(NUMBERS).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)  # as torch's own handler does

    if is_loader_worker:
        threading.Thread(target=wait, daemon=True).start()
