"""`status.json`: writing it, finding it, and telling a running job from one that was killed."""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from monai_ddp_ext.atomic import PARTIAL_SUFFIX
from monai_ddp_ext.compat.system import replace_file
from monai_ddp_ext.errors import UsageError

FORMAT = 1
STATUS_FILE, PAGE_FILE = "status.json", "progress.html"
GENERATOR = "monai-ddp-ext"  # at the top of both
LOST_AFTER = 60  # seconds without a write, for a job on another machine

_MOST_FOLDERS = 20_000
_LARGE = {"mlruns", "mlartifacts", "resume", "site-packages", "node_modules", "__pycache__", "cache"}


def write_text(path: Path, text: str) -> None:
    """A reader finds the old text or the new. It is not flushed to the disk, since it is rewritten in seconds."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if (head := file.read(200).strip(b"\0")) and GENERATOR.encode() not in head:
            raise FileExistsError(f"{path} is a file of your own, and is left as it is.")
    partial = path.with_name(f".{path.name}.{socket.gethostname()}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        replace_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def this_process() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid(), "uid": _uid(), "created": psutil.Process().create_time()}


def _machine() -> str:
    """A container may have its host's name, but has process ids of its own."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def read_status(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no such file of ours."""
    try:
        status = json.loads((folder / STATUS_FILE).read_bytes())
        version, supervisor = status["format"], status["supervisor"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT:
        raise UsageError(f"{folder / STATUS_FILE} is from a newer monai-ddp-ext. Upgrade it here.")
    if status["status"] == "running" and not _is_alive(supervisor, status["updated"]):
        status |= {"status": "lost", "seconds_left": None}
    return {**status, "folder": str(folder)}


def _is_alive(supervisor: dict[str, Any], updated: float) -> bool:
    if supervisor["machine"] != _machine():
        return time.time() - updated < LOST_AFTER
    try:
        process = psutil.Process(supervisor["pid"])
        return abs(process.create_time() - supervisor["created"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:  # Other users' processes may be hidden.
        return supervisor["uid"] != _uid() and time.time() - updated < LOST_AFTER


def _uid() -> int | None:
    return os.getuid() if hasattr(os, "getuid") else None


def find_statuses(top: Path) -> list[dict[str, Any]]:
    """Of the trainings in or under a folder, the latest first."""
    return sorted(_statuses(top), key=lambda status: -status["started"])


def _statuses(top: Path) -> Iterator[dict[str, Any]]:
    for number, (folder, names, files) in enumerate(os.walk(top)):
        if number == _MOST_FOLDERS:
            raise UsageError(f"{top} has more than {_MOST_FOLDERS} folders. Give one that is nearer to the training.")
        if STATUS_FILE in files and (status := read_status(Path(folder))):
            yield status
        names[:] = [name for name in names if name not in _LARGE and not name.startswith((".", "cache_", "events_"))]
