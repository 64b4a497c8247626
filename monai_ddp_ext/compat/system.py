"""What differs on Windows."""

import os
import time
from pathlib import Path

from monai_ddp_ext.variables import SUPERVISION

IS_WINDOWS = os.name == "nt"
RENAMES_OPEN_FILES = not IS_WINDOWS

_RENAME_SECONDS = 2.0


def why_unsupervised() -> str | None:
    """Why workers cannot be supervised here, or None if they can."""
    if os.name != "posix":
        return "this is Windows"
    return f"{SUPERVISION} is off" if os.environ.get(SUPERVISION, "").strip().lower() == "off" else None


def replace_file(source: Path, target: Path) -> None:
    """`os.replace`. Windows refuses it while a reader or a virus scanner has either file open, so there it waits."""
    deadline = time.monotonic() + _RENAME_SECONDS
    while True:
        try:
            return os.replace(source, target)
        except PermissionError:
            if RENAMES_OPEN_FILES or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
