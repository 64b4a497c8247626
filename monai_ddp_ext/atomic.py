"""Durable file replacement: after a crash or on a full disk, a reader finds the old file or the whole new one."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monai_ddp_ext.compat.system import replace_file

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place and the permissions of `path`.

    The partial file lies beside `path`, or in `scratch`, which must be on the same file system.
    """
    partial = (scratch or path.parent) / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        replace_file(partial, path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def sync_folder(folder: Path) -> None:
    """Make a rename in `folder` survive a power cut. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
