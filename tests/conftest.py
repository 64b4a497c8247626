"""Fixtures for every test: the two supported stacks, and a guard against leaked processes and variables."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from monai_ddp_ext.compat.installed import version

OLDER = Path(sys.prefix) / "older"
# For a long test that takes `stack_env`, so that CI stays short.
older_is_extended = pytest.mark.parametrize(
    "stack_env", ["newest", pytest.param("older", marks=pytest.mark.extended)], indirect=True
)
needs_radiology = pytest.mark.skipif(version("monai") < (1, 4), reason="MONAI Label's sample apps need MONAI 1.4")

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture
def older_env():
    """The environment for a subprocess on MONAI 1.5 and MLflow 2.22."""
    if not OLDER.is_dir():
        pytest.skip("the older stack is not installed; `make test` installs it")
    return {**os.environ, "PYTHONPATH": str(OLDER)}


@pytest.fixture(params=["newest", "older"])
def stack_env(request):
    """The environment for a subprocess, once for each supported stack."""
    return request.getfixturevalue("older_env") if request.param == "older" else dict(os.environ)


def _is_helper(process):
    """Python's multiprocessing keeps these for the life of the interpreter."""
    try:
        words = " ".join(process.cmdline())
        return process.status() == psutil.STATUS_ZOMBIE or "resource_tracker" in words or "forkserver" in words
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def nothing_leaks(tmp_path_factory):
    """Restore the environment after a test, and fail one that leaves a child process running."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.getbasetemp() / "state")  # Keep spools out of the home folder.
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp() / "cache")
    environment, before = dict(os.environ), set(psutil.Process().children())
    yield
    os.environ.clear()
    os.environ.update(environment)
    started = [child for child in set(psutil.Process().children()) - before if not _is_helper(child)]
    _, left = psutil.wait_procs(started, timeout=5)
    commands = [child.cmdline() for child in left]
    for child in left:
        child.kill()
    assert not commands, f"the test left processes running: {commands}"
