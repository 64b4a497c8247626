"""Tell a file that is being written from one that was left broken. MLflow's writers take no lock."""

import os
import signal
import sys
import time
from pathlib import Path

QUIET_SECONDS = 2.0
_POLL_SECONDS = 0.02


class ChangeWatcher:
    """Waits to see if recently written files change. The waits overlap: about `QUIET_SECONDS` for a whole scan."""

    def __init__(self) -> None:
        self._began = time.time()

    def changes(self, path: Path, seen: os.stat_result) -> bool:
        """Whether `path` changes from `seen` before it has been quiet for long enough."""
        # A file server's clock may be ahead of ours.
        written = seen.st_mtime if seen.st_mtime <= time.time() else self._began
        while True:
            now = os.stat(path)
            if (now.st_ino, now.st_size, now.st_mtime_ns) != (seen.st_ino, seen.st_size, seen.st_mtime_ns):
                return True
            if time.time() >= written + QUIET_SECONDS:
                return False
            time.sleep(_POLL_SECONDS)


def has_writer(descriptor: int) -> bool:
    """Whether a process is known to hold this file open for writing: Linux then refuses a read lease."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        # A writer that arrives during the lease signals us, by default with the fatal SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return _leases_are_reliable(descriptor)
    except OSError:
        pass
    return False


def _leases_are_reliable(descriptor: int) -> bool:
    """False on network file systems, which also refuse leases on files that have no writer."""
    import psutil

    path = os.readlink(f"/proc/self/fd/{descriptor}")
    mounts = [mount for mount in psutil.disk_partitions(all=True) if Path(path).is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and not nearest.fstype.startswith(("nfs", "cifs", "smb"))


def await_writers(descriptor: int) -> None:
    deadline = time.monotonic() + QUIET_SECONDS
    while has_writer(descriptor) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
