"""One training in a folder at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from monai_ddp_ext.errors import UsageError


@contextmanager
def locked(folder: Path, elsewhere: str) -> Iterator[None]:
    """Keep other trainings out of `folder`. `elsewhere` tells the user how to train in another one."""
    lock = FileLock(folder / "training.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)  # Stop's signal may still be on its way to the holder.
    except Timeout:
        raise UsageError(f"Another training is using {folder}. Wait for it, stop it, or {elsewhere}.") from None
    except OSError as failure:
        raise UsageError(f"Cannot train in {folder}: {failure.strerror}. Make it writable, with free space.") from None
    try:
        yield
    finally:
        lock.release()
