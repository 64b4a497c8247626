"""Read from the kernel whether a worker, with the processes under it, is computing or doing I/O."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

# These threads poll whether or not there is anything to do.
_POLLERS = re.compile(r"gloo_tcp_loop|pt_nccl|pt_tcpstore|NCCL|cuda-Evt|cuda0")
_LEAST_CPU_SHARE, _LEAST_CPU_SECONDS, _WINDOW = 0.03, 0.035, 5.0


class Activity:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._since, self._cpu, self.bytes_moved = time.monotonic(), 0.0, 0
        self._was_runnable = False
        self.stopped_child: int | None = None

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return self._process.status() == psutil.STATUS_STOPPED
        return False

    def has_worked(self) -> bool:
        """Whether it has computed or done I/O since the last call."""
        now, cpu, io, states = time.monotonic(), 0.0, 0, {}
        for process in self._family():
            with suppress(psutil.Error, OSError), process.oneshot():
                states[process.status()] = process.pid
                cpu += sum(process.cpu_times()[:4]) - _polling_seconds(process)
                counters = process.io_counters() if hasattr(process, "io_counters") else None
                io += counters.read_chars + counters.write_chars + counters.read_bytes if counters else 0
        self.stopped_child = states.get(psutil.STATUS_STOPPED)

        # On a crowded machine, a process that wants the CPU may get next to none of it.
        runnable, was_runnable = psutil.STATUS_RUNNING in states, self._was_runnable
        computed = abs(cpu - self._cpu) >= max(_LEAST_CPU_SECONDS, _LEAST_CPU_SHARE * (now - self._since))
        worked = computed or io != self.bytes_moved or psutil.STATUS_DISK_SLEEP in states or (runnable and was_runnable)
        self._was_runnable = runnable
        if worked or now - self._since > _WINDOW:
            self._since, self._cpu, self.bytes_moved = now, cpu, io
        return worked

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self._process, *self._process.children(recursive=True)]
        return []


def _polling_seconds(process: psutil.Process) -> float:
    seconds = 0.0
    for thread in process.threads():
        with suppress(OSError):
            if _POLLERS.match(Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text(errors="replace")):
                seconds += thread.user_time + thread.system_time
    return seconds


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory: in our control group, or else on this machine."""
    files = [Path("/proc/vmstat")]
    with suppress(OSError):
        if group := re.search(r"^0::/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            files.insert(0, Path("/sys/fs/cgroup", group[1], "memory.events"))
    for file in files:
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE):
                return int(count[1])
    return 0
