"""Undo the last repair."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_ddp_ext.atomic import sync_folder
from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.tracking.filestore.findings import printable
from monai_ddp_ext.tracking.filestore.layout import Location, find_store
from monai_ddp_ext.tracking.repair.changes import inside
from monai_ddp_ext.tracking.repair.quarantine import JournalEntry, Quarantine, Session, delete, digest, duplicate

_SHOWN = 10


@dataclass
class RestoreReport:
    """`restored` are the paths, relative to the store, that are back as they were."""

    store: Path
    restored: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, "ok": True, "store": str(self.store), "restored": self.restored}


def restore_store(store: Location, quarantine: Location | None = None) -> RestoreReport:
    """Put back, byte for byte, what the last repair changed. Each further call undoes the repair before.

    Args:
        store: the path or `file:` URI of an `mlruns` folder.
        quarantine: the folder that the repair was given, if any.

    Raises:
        UsageError: `store` is not a file store, or there is no repair to undo.
        DDPExtError: a file has changed since the repair. Nothing is restored then.

    Example::

        print(restore_store("mlruns").restored)
    """
    root = find_store(store)
    keeper = Quarantine(root, quarantine)
    nothing = UsageError(
        f"{keeper.folder} holds no repair of {root} to undo. If the repair had --quarantine, give the same here."
    )
    try:
        if not keeper.sessions():
            raise nothing
        with keeper.locked():
            sessions = _last_repair(keeper.recover())
            if not sessions:
                raise nothing
            _refuse_changed(root, sessions)
            for session in sessions:
                if not session.finished:  # or the next call would roll back its last change
                    session.record({"action": "done", "continued": session is not sessions[0]})
            for session in sessions:
                for entry in reversed(session.changes):
                    _undo(session, entry)
                session.discard()
    except OSError as failure:
        raise DDPExtError(f"The restore of {root} stopped: {failure}. Put that right and restore again.") from failure
    return RestoreReport(root, sorted({entry["path"] for session in sessions for entry in session.changes}))


def _last_repair(sessions: list[Session]) -> list[Session]:
    """The last session and the interrupted ones that it completed, newest first."""
    chosen = sessions[-1:]
    for session in reversed(sessions[:-1]):
        if session.finished and not any(entry.get("continued") for entry in session.entries):
            break
        chosen.append(session)
    return chosen


def _refuse_changed(root: Path, sessions: list[Session]) -> None:
    """Simulate the restore, and raise if it would lose data. A killed restore may have put some files back already."""
    moves: list[tuple[Path, Path]] = []
    undone: dict[Path, Path | None] = {}
    problems = []

    def locate(relative: str) -> Path:
        path = root / relative
        for old, new in reversed(moves):
            path = new / path.relative_to(old) if path.is_relative_to(old) else path
        return path

    for session in sessions:
        for entry in reversed(session.changes):
            action, path, saved = entry["action"], locate(entry["path"]), session.saved(entry)
            current = undone.get(path, path if os.path.lexists(path) else None)
            problem = None
            if not inside(root, path):
                problem = "is now behind a link that leaves the store"
            elif action == "move":
                if current is None and os.path.lexists(locate(entry["to"])):
                    moves.append((root / entry["path"], root / entry["to"]))
                elif current is None or os.path.lexists(locate(entry["to"])):
                    problem = "has changed since"
            elif action == "mkdir":
                if current and current.is_dir() and all(undone.get(c, c) is None for c in current.iterdir()):
                    undone[path] = None
            else:
                problem = _conflict(entry, current, saved)
                if action == "create" and not problem:
                    undone[path] = None if current is None or digest(current) == entry["after"] else current
                elif os.path.lexists(saved):
                    undone[path] = saved
            if problem:
                problems.append(f"  {printable(entry['path'])} {problem}")
    if problems:
        more = [f"  and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
        opening = "Nothing was restored, because that would lose what was written after the repair:"
        closing = f"The originals are in {sessions[0].folder / 'files'}."
        raise DDPExtError("\n".join([opening, *problems[:_SHOWN], *more, closing]))


def _conflict(entry: JournalEntry, current: Path | None, saved: Path) -> str | None:
    changed = "has changed since"
    if entry["action"] == "create":
        return changed if current and current.is_file() and digest(current) != entry["after"] else None
    if not os.path.lexists(saved):
        back = current and ("before" not in entry or digest(current, entry["size"]) == entry["before"])
        return None if back else "has no original in the quarantine any more"
    if "before" in entry and not saved.is_symlink() and digest(saved, entry["size"]) != entry["before"]:
        return "has an original in the quarantine that was altered"
    if current is None:
        return None if entry["action"] == "remove" else changed
    now = digest(current)
    return None if now and now in (entry.get("after"), digest(saved)) else changed


def _undo(session: Session, entry: JournalEntry) -> None:
    action, path, saved = entry["action"], session.root / entry["path"], session.saved(entry)
    if action == "move":
        if not os.path.lexists(path):
            (session.root / entry["to"]).rename(path)
    elif action == "mkdir":
        with suppress(OSError):  # MLflow has put something in it since
            path.rmdir()
    elif action == "create":
        if digest(path) == entry["after"]:
            path.unlink()
    elif os.path.lexists(saved):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            saved.replace(path)
        except OSError as failure:
            if failure.errno != errno.EXDEV:
                raise
            delete(staged := session.staged)
            duplicate(saved, staged)
            staged.replace(path)
            sync_folder(path.parent)
            delete(saved)
    sync_folder(path.parent)
