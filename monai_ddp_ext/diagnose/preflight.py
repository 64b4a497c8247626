"""The checks that run before every training. They take milliseconds and import no large library."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import psutil

from monai_ddp_ext.diagnose import versions

MIB, GIB = 2**20, 2**30
Level = Literal["ok", "warning", "error"]

# Below these, a 3D training is likely to fail.
DISK = 2 * GIB
MEMORY_PER_WORKER = GIB
SHARED_MEMORY_PER_WORKER = 256 * MIB

# For cgroup v2 and v1: the folder, the file with the limit, and the lines of memory.stat that are not mere cache.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class CheckResult:
    """An "error" cannot work; a "warning" may."""

    check: str
    level: Level
    message: str


def cheap_checks(folder: Path, workers: int) -> list[CheckResult]:
    """Check this machine for a training with `workers` local workers that writes under `folder`."""
    return [*check_versions(), check_memory(workers), *check_shared_memory(workers), *check_disks(folder)]


@cache
def check_versions() -> tuple[CheckResult, ...]:
    found = versions.installed()
    problems = versions.problems(found, versions.torch_for_torchvision())
    listed = ", ".join(f"{name} {found[name]}" for name in versions.SUPPORTED if name in found)
    return tuple(CheckResult("versions", *problem) for problem in problems) or (
        CheckResult("versions", "ok", f"{listed}."),
    )


def free_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Free and total bytes of RAM, within the limit of this container or job."""
    memory = psutil.virtual_memory()
    return min([(memory.available, memory.total), *_cgroup_memory(root)])


def process_limits() -> dict[str, int]:
    """`ulimit -v` and `-d`, with which some schedulers limit a job. The keys are those of psutil's `memory_info`."""
    if not psutil.LINUX:
        return {}
    kinds = {"vms": psutil.RLIMIT_AS, "data": psutil.RLIMIT_DATA}
    return {name: limit for name, kind in kinds.items() if (limit := psutil.Process().rlimit(kind)[0]) > 0}


def check_memory(workers: int, root: Path = Path("/")) -> CheckResult:
    free, total = free_memory(root)
    fact = f"{size(free)} of {size(total)} of RAM is free"
    if total < psutil.virtual_memory().total:
        fact += " within the limit of this container or job"
    if free >= workers * MEMORY_PER_WORKER:
        return CheckResult("memory", "ok", f"{fact}.")
    advice = "Each holds its own cache: close other programs, ask for more memory, or use fewer workers."
    return CheckResult("memory", "warning", f"Only {fact}, for {_count(workers)}. {advice}")


def check_shared_memory(workers: int, folder: Path = Path("/dev/shm")) -> Iterator[CheckResult]:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:  # Only Linux has it.
        return
    fact = f"{size(usage.free)} of {size(usage.total)} is free in {folder}"
    needed = workers * SHARED_MEMORY_PER_WORKER
    if usage.free >= needed:
        yield CheckResult("shared_memory", "ok", f"{fact}.")
        return
    advice = "Start the container with --shm-size=16g or --ipc=host."
    if usage.total >= needed:
        advice = "Other jobs, or files that they left, hold the rest."
    risk = f"Data loaders and NCCL may die of a bus error with {_count(workers)}."
    yield CheckResult("shared_memory", "warning", f"Only {fact}. {risk} {advice}")


def check_disks(folder: Path) -> Iterator[CheckResult]:
    """The disk of `folder`, which need not exist yet, and that of temporary files if it is another and short."""
    found = check_disk(folder)
    yield found
    with suppress(OSError):
        scratch = Path(tempfile.gettempdir())
        if scratch.stat().st_dev != _nearest(folder).stat().st_dev and (free := shutil.disk_usage(scratch).free) < GIB:
            yield CheckResult(
                "disk", "warning", f"Only {size(free)} is free for temporary files in {scratch}. Set TMPDIR."
            )


def check_disk(folder: Path) -> CheckResult:
    try:
        existing = _nearest(folder)
        free = shutil.disk_usage(existing).free
    except OSError as failure:
        return CheckResult("disk", "warning", f"{folder} cannot be reached: {failure.strerror}.")
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return CheckResult("disk", "warning", f"{existing} is not a folder that you can write to. Choose another.")
    if free < MIB or _out_of_inodes(existing):
        what = "space" if free < MIB else "inodes (too many files)"
        return CheckResult(
            "disk", "error", f"The disk is full: no {what} left for {folder}. Delete what is not needed."
        )
    if free < DISK:
        return CheckResult("disk", "warning", f"Only {size(free)} is free for {folder}. Checkpoints may not fit.")
    return CheckResult("disk", "ok", f"{size(free)} is free for {folder}.")


def size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"


def _count(workers: int) -> str:
    return f"{workers} worker{'s' * (workers != 1)}"


def _nearest(folder: Path) -> Path:
    folder = folder.absolute()
    return next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)


def _out_of_inodes(folder: Path) -> bool:
    if not hasattr(os, "statvfs"):
        return False
    numbers = os.statvfs(folder)
    return numbers.f_files > 0 and numbers.f_favail == 0


def _cgroup_memory(root: Path) -> Iterator[tuple[int, int]]:
    """Free and total bytes under each limit of Docker, Kubernetes or SLURM. psutil sees only the whole machine."""
    with suppress(OSError):
        for entry in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = entry.split(":", 2)
            if controller not in _CGROUPS:
                continue
            mount, limit_file, held = _CGROUPS[controller]
            own = Path(path.lstrip("/"))
            for group in (root / mount / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError):  # no such level, or its limit is "max"
                    limit = int((group / limit_file).read_text())
                    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                    yield max(0, limit - sum(int(stat.get(name, 0)) for name in held)), limit
