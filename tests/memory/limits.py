"""Real limits for a test's own processes. A test is skipped where it may not set them."""

import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.waiting import wait_until


@contextmanager
def ram_limit(mib):
    """A control group inside this process's own. Yields the file to which a process writes its id to join it."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mount, limit, swap = ("memory", "memory.limit_in_bytes", "memory.swappiness")
    if mount not in own:
        mount, limit, swap = "", "memory.max", "memory.swap.max"
    group = Path("/sys/fs/cgroup", mount, own[mount].lstrip("/"), f"monai-ddp-test-{uuid.uuid4().hex}")
    try:
        group.mkdir()
    except OSError as failure:
        pytest.skip(f"no control group can be made: {failure}")
    try:
        if not (group / limit).exists():
            pytest.skip("this control group cannot limit the memory of those inside it")
        (group / limit).write_text(str(mib * 2**20))
        if (group / swap).exists():
            (group / swap).write_text("0")
        yield group / "cgroup.procs"
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), 30)
        group.rmdir()


def in_group(members):
    """What to put before a command."""
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(members)]


def with_dev_shm(mib):
    """A /dev/shm of its own, as Docker gives."""
    words = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={mib}m shm /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made")
    return words


def with_open_files(soft, hard):
    return ["prlimit", f"--nofile={soft}:{hard}"]
