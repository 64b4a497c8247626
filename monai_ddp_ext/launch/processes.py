"""Make sure that no process of a job is left, however the job ends."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from monai_ddp_ext.variables import JOB_MARK

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, so that it can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reopen_read_end(kill_pipe: int) -> int:
    """Open the pipe's reading end again. Unlike `dup`, this lets each worker's copy signal its own group."""
    return os.open(f"/proc/self/fd/{kill_pipe}", os.O_RDONLY) if sys.platform == "linux" else os.dup(kill_pipe)


def kill_group_on_close(read_end: int, group: int) -> None:
    """Have the kernel kill a process group that holds this end of a pipe, as soon as the last writing end closes.

    No code needs to run for that, so it works when all writers got SIGKILL, and on a stopped or stuck worker.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def descendants() -> list[psutil.Process]:
    return _running(psutil.Process().children(recursive=True))


def of_job(job_id: str) -> list[psutil.Process]:
    """The processes that have this job's id in their environment, whoever their parent is now."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if job_id in process.environ().get(JOB_MARK, "").split():
                found.append(process)
    return _running(found)


def kill_all(find: Callable[[], list[psutil.Process]], timeout: float = 3) -> list[int]:
    """Kill until `find` finds nothing. Returns those that are stuck in the kernel, on a dead GPU or file server."""
    deadline = time.monotonic() + timeout
    while (left := find()) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
    return [process.pid for process in left]


def reap_orphans(keep: Iterable[int] = ()) -> None:
    """Collect adopted processes that have ended. The exit codes of `keep` are someone else's to read."""
    with suppress(ChildProcessError, AttributeError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid not in keep:
            os.waitpid(ended.si_pid, 0)


def _running(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    running = []
    for process in processes:
        with suppress(psutil.Error):
            # A killed process reads as a zombie while its other threads are still ending.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                running.append(process)
    return running
