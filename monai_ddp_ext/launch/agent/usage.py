"""Read from the kernel what a worker's threads, and the processes under it, have used so far."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

# These threads poll whether or not there is anything to do.
_POLLERS = re.compile(r"gloo_tcp_loop|pt_nccl|pt_tcpstore|NCCL|cuda-Evt|cuda0")
_BYTES = re.compile(r"^(?:rchar|wchar|read_bytes): (\d+)$", re.MULTILINE)
_SLEEPS = re.compile(r"^voluntary_ctxt_switches:\s*(\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class Usage:
    """Of a thread or a process."""

    seconds: float = 0.0
    bytes_moved: int = 0
    is_runnable: bool = False
    awaits_disk: bool = False


@dataclass(frozen=True)
class Sample:
    processes: dict[int, Usage] = field(default_factory=dict)
    """By id. Each includes its threads and children that have ended."""
    threads: dict[int, Usage] = field(default_factory=dict)
    """The worker's own, by id. Empty where the kernel does not account for threads."""
    stopped: int | None = None
    """A process that is stopped."""


def sample(worker: psutil.Process) -> Sample:
    processes, threads, stopped = {}, {}, None
    for process in family(worker):
        with suppress(psutil.Error, OSError), process.oneshot():
            status, own = process.status(), _threads(process.pid)
            polling = sum(usage.seconds for name, usage in own.values() if _POLLERS.match(name))
            counters = process.io_counters() if hasattr(process, "io_counters") else None
            moved = counters.read_chars + counters.write_chars + counters.read_bytes if counters else 0
            seconds = sum(process.cpu_times()[:4]) - polling
            processes[process.pid] = Usage(
                seconds, moved, status == psutil.STATUS_RUNNING, status == psutil.STATUS_DISK_SLEEP
            )
            stopped = process.pid if status == psutil.STATUS_STOPPED else stopped
            if process is worker and _read(process.pid, process.pid, "io"):
                threads = {
                    thread: Usage(bytes_moved=usage.bytes_moved) if _POLLERS.match(name) else usage
                    for thread, (name, usage) in own.items()
                }
    return Sample(processes, threads, stopped)


def family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def started_by(pid: int, thread: int) -> set[int]:
    """The running processes that this thread has started."""
    return set(map(int, _read(pid, thread, "children").split()))


def times_slept(pid: int, thread: int) -> int | None:
    found = _SLEEPS.search(_read(pid, thread, "status"))
    return int(found[1]) if found else None


def awaits_lock(pid: int, thread: int) -> bool:
    return "futex" in _read(pid, thread, "wchan")


def _threads(pid: int) -> dict[int, tuple[str, Usage]]:
    threads = {}
    with suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            name, _, rest = _read(pid, thread, "stat").partition("(")[2].rpartition(")")
            if fields := rest.split():
                seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
                moved = sum(map(int, _BYTES.findall(_read(pid, thread, "io"))))
                threads[thread] = name, Usage(seconds, moved, fields[0] == "R", fields[0] == "D")
    return threads


def _read(pid: int, thread: int, name: str) -> str:
    """Empty if the thread has ended, or this kernel has no such file."""
    try:
        return Path(f"/proc/{pid}/task/{thread}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory: in our control group, or else on this machine."""
    files = [Path("/proc/vmstat")]
    with suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text()
        if group := re.search(r"^\d+:memory:/(.*)$", groups, re.MULTILINE):  # version 1
            files.insert(0, Path("/sys/fs/cgroup/memory", group[1], "memory.oom_control"))
        elif group := re.search(r"^0::/(.*)$", groups, re.MULTILINE):
            files.insert(0, Path("/sys/fs/cgroup", group[1], "memory.events"))
    for file in files:
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE):
                return int(count[1])
    return 0
