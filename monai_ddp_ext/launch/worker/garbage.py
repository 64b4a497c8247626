"""Skipping garbage collections that only delay a restart. Importing MONAI makes a million objects for them to visit."""

import atexit
import gc
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.after_import import around_import

_hurries = False


def install() -> None:
    """Call it before the script runs, so that the script's own exit handlers come first."""
    atexit.register(_skip_last_collection)
    for name in ("torch", "monai"):
        patches.install("import_without_gc", around_import, name, partial(_paused, gc.get_freeze_count()))


@contextmanager
def _paused(frozen_at_start: int, _: object) -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() <= frozen_at_start:  # or else the script has frozen objects, which must stay so
            gc.freeze()  # With the next line, this moves everything to the oldest generation without visiting it.
            gc.unfreeze()
        gc.enable()


def hurry_exit() -> None:
    """For a worker that has only lost its peer. The restart waits for its exit, which would take over a second."""
    global _hurries
    _hurries = True


def _skip_last_collection() -> None:
    """It would also have closed the files that the script left open, so they are flushed here."""
    if not _hurries:
        return
    file_class: Any = io.IOBase.__base__  # Checking against the abstract class itself would take a second.
    for each in gc.get_objects():
        if issubclass(type(each), file_class):
            with suppress(Exception):  # closed, or on a full disk
                each.flush()
    gc.freeze()
