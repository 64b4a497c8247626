"""One training in a folder at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from monai_ddp_ext.errors import UsageError

logger = logging.getLogger(__name__)

_SECONDS = 6  # A killed trainer's loader processes hold the lock until they notice, within 5 s.


@contextmanager
def locked(folder: Path, elsewhere: str) -> Iterator[None]:
    """Keep other trainings out of `folder`. `elsewhere` tells the user how to train in another one."""
    lock = FileLock(folder / "training.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_SECONDS)
    except Timeout:
        raise UsageError(f"Another training is using {folder}. Wait for it, stop it, or {elsewhere}.") from None
    except NotImplementedError:
        logger.warning("The file system of %s has no locks. See to it that no other training uses it.", folder)
    except OSError as failure:
        raise UsageError(f"Cannot train in {folder}: {failure.strerror}. Make it writable, with free space.") from None
    try:
        yield
    finally:
        lock.release()
