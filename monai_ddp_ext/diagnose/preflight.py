"""The checks that run before every training. They take milliseconds and import no large library."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str


def cheap_checks(folder: Path, workers: int) -> list[Finding]:
    """Check this machine for a training with `workers` local workers that writes under `folder`."""
    folder = folder.absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    return [Finding("disk", "ok" if free > 2**30 else "warning", f"{free / 2**30:.1f} GiB free for {folder}.")]
