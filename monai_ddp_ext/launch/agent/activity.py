"""Decide whether a worker is working.

Any CPU time or I/O counts in the main thread, in threads of compiled code, and in the threads and processes that the
main thread waits for. The rest is the background, where a monitor does a little now and then for as long as a deadlock
lasts. There only sustained work counts, which also covers a helper that was not recognised as one.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from monai_ddp_ext.launch.agent import usage
from monai_ddp_ext.launch.agent.usage import Sample, Usage
from monai_ddp_ext.launch.worker.waiting import Waiting

_LEAST_CPU_SHARE, _LEAST_CPU_SECONDS, _CPU_WINDOW = 0.03, 0.035, 5.0
_SUSTAINED_SHARE = 0.25
_BYTES_LIKE_A_CPU_SECOND = 2**22


@dataclass(frozen=True)
class _Used:
    """Between two samples."""

    seconds: float = 0.0
    bytes_moved: int = 0
    is_held_up: bool = False
    """It waits for the disk, or for a core: on a crowded machine, what wants the CPU may get next to none of it."""

    @classmethod
    def between(cls, before: Mapping[int, Usage], after: Mapping[int, Usage], ids: Iterable[int]) -> "_Used":
        pairs = [(before.get(each, Usage()), after[each]) for each in ids if each in after]
        return cls(
            sum(new.seconds - old.seconds for old, new in pairs),
            sum(new.bytes_moved - old.bytes_moved for old, new in pairs),
            any(new.awaits_disk or (old.is_runnable and new.is_runnable) for old, new in pairs),
        )

    def __add__(self, other: "_Used") -> "_Used":
        is_held_up = self.is_held_up or other.is_held_up
        return _Used(self.seconds + other.seconds, self.bytes_moved + other.bytes_moved, is_held_up)


class _Meter:
    """Notices any I/O, and more CPU time than timers and the clock's rounding account for."""

    def __init__(self) -> None:
        self._since, self._seconds = time.monotonic(), 0.0

    def shows_work(self, used: _Used, now: float) -> bool:
        self._seconds += used.seconds
        computed = self._seconds >= max(_LEAST_CPU_SECONDS, _LEAST_CPU_SHARE * (now - self._since))
        worked = computed or bool(used.bytes_moved) or used.is_held_up
        if worked or now - self._since > _CPU_WINDOW:
            self._since, self._seconds = now, 0.0
        return worked


class Activity:
    """`window` is the time over which work in the background is averaged. It must not exceed the hang limit."""

    def __init__(self, pid: int, window: float) -> None:
        self._process, self._window = psutil.Process(pid), window
        self._last, self._sampled = Sample(), time.monotonic()
        self._awaited, self._polled = _Meter(), _Meter()
        self._background: deque[tuple[float, float]] = deque()  # when, and for how many seconds it was busy
        self._polled_has_worked = False
        self._times_slept: int | None = None
        self.bytes_moved = 0
        """Since the sample before, outside the background."""

    @property
    def stopped_child(self) -> int | None:
        return self._last.stopped

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return self._process.status() == psutil.STATUS_STOPPED
        return False

    def has_worked(self, waiting: Waiting | None, is_asleep: bool) -> bool:
        """Whether it has worked since the last call.

        Args:
            waiting: what the worker last said that its main thread waits for. Without that, all work counts.
            is_asleep: the main thread is in a call of `sleep`.
        """
        now, pid, before, after = time.monotonic(), self._process.pid, self._last, usage.sample(self._process)
        elapsed, self._last, self._sampled = now - self._sampled, after, now
        total = _total(before, after)
        if waiting is None or not after.threads:
            self.bytes_moved = total.bytes_moved
            return self._awaited.shows_work(total, now)

        def used_by(threads: Iterable[int], processes: Iterable[int]) -> _Used:
            of_threads = _Used.between(before.threads, after.threads, threads)
            return of_threads + _Used.between(before.processes, after.processes, processes)

        pools, programs = self._processes(waiting)
        blocked = {thread for thread in waiting.may_await_process if usage.awaits_lock(pid, thread)}
        awaits_program = set(waiting.may_await_process) - blocked - ({pid} if is_asleep else set())
        processes = (pools if waiting.awaits_pool else set()) | (programs if awaits_program else set())
        awaited = used_by(after.threads.keys() - waiting.background, processes)
        self.bytes_moved = awaited.bytes_moved
        is_held_up = used_by(waiting.background, after.processes.keys() - processes - {pid}).is_held_up
        background = _Used(total.seconds - awaited.seconds, total.bytes_moved - awaited.bytes_moved, is_held_up)

        polled = used_by(waiting.may_be_polled, programs)
        if pid in waiting.may_await_process and not self._has_monitor(waiting, after):
            polled = background  # This includes the programs that began and ended between two samples.
        signs = [
            self._awaited.shows_work(awaited, now),
            self._is_sustained(background, now, elapsed),
            self._polls_for_work(self._polled.shows_work(polled, now) and pid in waiting.may_await_process),
        ]
        return any(signs)

    @staticmethod
    def _has_monitor(waiting: Waiting, sample: Sample) -> bool:
        """Whether any background thread, besides the stack reporter, has ever done I/O or computed."""
        used = [sample.threads.get(thread, Usage()) for thread in waiting.background if thread != waiting.reporter]
        return any(each.seconds or each.bytes_moved for each in used)

    def _processes(self, waiting: Waiting) -> tuple[set[int], set[int]]:
        """Those that `multiprocessing` started, and all but those of background threads. Each with its descendants."""
        pid, pools, programs = self._process.pid, set[int](), set[int]()
        of_background = {child for thread in waiting.background for child in usage.started_by(pid, thread)}
        with suppress(psutil.Error):
            command = self._process.cmdline()
            for child in self._process.children():
                with suppress(psutil.Error):
                    ids, theirs = {each.pid for each in usage.family(child)}, child.cmdline()
                    if theirs == command or "from multiprocessing." in " ".join(theirs):  # forked, or spawned
                        pools |= ids
                    if child.pid not in of_background:
                        programs |= ids
        return pools, programs

    def _is_sustained(self, used: _Used, now: float, elapsed: float) -> bool:
        busy = max(used.seconds, used.bytes_moved / _BYTES_LIKE_A_CPU_SECOND, 0)
        # After a gap in sampling, as while the training was stepping, it is not known when that work was done.
        busy = 0.0 if elapsed > self._window else elapsed if used.is_held_up else min(busy, elapsed)
        self._background.append((now, busy))
        while self._background[0][0] < now - self._window:
            self._background.popleft()
        is_busy_now = busy >= _SUSTAINED_SHARE * elapsed
        return is_busy_now and sum(seconds for _, seconds in self._background) >= _SUSTAINED_SHARE * self._window

    def _polls_for_work(self, polled_has_worked: bool) -> bool:
        """A main thread that keeps waking up may be polling a helper. One that is deadlocked never wakes."""
        times_slept = usage.times_slept(self._process.pid, self._process.pid)
        has_woken, self._times_slept = times_slept is None or times_slept != self._times_slept, times_slept
        self._polled_has_worked |= polled_has_worked
        if not (has_woken and self._polled_has_worked):
            return False
        self._polled_has_worked = False
        return True


def _total(before: Sample, after: Sample) -> _Used:
    """A process that has ended is in its parent's figures by now, so take its own out."""
    running = _Used.between(before.processes, after.processes, after.processes)
    ended = [used for pid, used in before.processes.items() if pid not in after.processes]
    return running + _Used(-sum(each.seconds for each in ended), -sum(each.bytes_moved for each in ended))
