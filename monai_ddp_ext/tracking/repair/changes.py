"""Carry out fixes so that a kill, a full disk or a live writer loses nothing."""

import errno
import io
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from monai_ddp_ext.atomic import sync_folder
from monai_ddp_ext.compat.system import RENAMES_OPEN_FILES, replace_file
from monai_ddp_ext.tracking.filestore.fixes import Fix, MakeFolder, Move, Remove, RewriteMetric, Write
from monai_ddp_ext.tracking.filestore.liveness import await_writers
from monai_ddp_ext.tracking.filestore.points import MetricReader
from monai_ddp_ext.tracking.repair.quarantine import (
    JournalEntry,
    Session,
    copy_owner,
    delete,
    digest,
    inherit_permissions,
    make_folder,
)

_RECENT_SECONDS = 60


class Declined(Exception):
    """A fix that must not be made, or not now. The message says why."""


def inside(root: Path, path: Path) -> bool:
    """Whether changing the name `path` stays within the store, whatever links lead to it."""
    return Path(os.path.realpath(path.parent)).is_relative_to(root)


class Changer:
    """Makes the changes of one repair."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.writers_near = False
        self._kinds: list[str] = []

    def apply(self, fix: Fix, kinds: list[str]) -> None:
        if not inside(self.session.root, fix.path) or (isinstance(fix, Move) and not inside(self.session.root, fix.to)):
            real = os.path.realpath(fix.path.parent)
            raise Declined(f"a link leads out of the store, to {real}; move that folder into the store, or migrate")
        self._kinds = kinds
        try:
            match fix:
                case Write():
                    self._write(fix)
                case RewriteMetric():
                    self._rewrite_metric(fix)
                case Remove():
                    self._remove(fix.path)
                case MakeFolder():
                    self._make_folder(fix.path)
                case Move():
                    self._move(fix)
        except BaseException:
            self.session.roll_back_unfinished()
            raise

    @contextmanager
    def _journalled(self, action: str, path: Path, **details: Any) -> Iterator[JournalEntry]:
        entry = {"action": action, "path": self._relative(path), "damage": self._kinds, **details}
        if action in ("replace", "remove") and os.path.lexists(self.session.saved(entry)):
            raise Declined("it was changed once already; repair again")
        self.session.record(entry)
        yield entry
        sync_folder(path.parent)

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.session.root).as_posix()

    def _stage(self, blocks: Iterable[bytes], path: Path) -> Path:
        staged = self.session.staged
        with staged.open("xb") as stream:
            stream.writelines(blocks)
            stream.flush()
            if path.is_file():
                copy_owner(staged, path.stat())
                shutil.copystat(path, staged)
                os.utime(staged)
            else:
                inherit_permissions(staged, path.parent)
            os.fsync(stream.fileno())
        return staged

    def _keep(self, path: Path, entry: JournalEntry) -> None:
        """Save the original. A hard link also catches what a writer adds to it after it was replaced."""
        saved = self.session.saved(entry)
        make_folder(saved.parent, like=self.session.folder)
        try:
            os.link(path, saved, follow_symlinks=not path.is_symlink())
        except (OSError, NotImplementedError):
            self.session.copy_in(path, entry)
        sync_folder(saved.parent)

    def _swap(self, staged: Path, path: Path, old: BinaryIO, entry: JournalEntry) -> None:
        """Put `staged` in place. On Windows that closes `old`, and what writers add is then seen in the saved file."""
        if RENAMES_OPEN_FILES:
            return os.replace(staged, path)
        old.close()
        saved = self.session.saved(entry)
        if path.samefile(saved):
            return replace_file(staged, path)
        # Unlike a hard link, a copy misses later writes. So it must still be identical, and we must swap at once.
        if digest(saved) != digest(path):
            raise Declined("another process has just written it; repair again")
        os.replace(staged, path)

    def _write(self, fix: Write) -> None:
        path = fix.path
        if fix.expected is None:
            self._make_folder(path.parent)
            staged = self._stage([fix.content], path)
            with self._journalled("create", path, after=digest(staged)):
                if os.path.lexists(path):
                    raise Declined("another process has just written it; repair again")
                staged.rename(path)
            return
        with ExitStack() as files:
            old = files.enter_context(path.open("rb"))
            staged = self._stage([fix.content], path)
            size = os.fstat(old.fileno()).st_size
            with self._journalled("replace", path, size=size, before=digest(path), after=digest(staged)) as entry:
                self._keep(path, entry)
                await_writers(old.fileno())
                seen = _content(old, len(fix.expected))
                if seen != fix.expected or not os.path.samestat(os.fstat(old.fileno()), path.stat()):
                    raise Declined("another process has just written it; repair again")
                self._swap(staged, path, old, entry)
            old = files.enter_context(self.session.saved(entry).open("rb")) if old.closed else old
            # A writer that opened the file just before the swap wrote to the old one, and its version is the newer.
            await_writers(old.fileno())
            if _content(old, len(fix.expected)) != seen:
                old.seek(0)
                replace_file(self._stage(old, path), path)

    def _rewrite_metric(self, fix: RewriteMetric) -> None:
        path = fix.path
        if fix.busy:
            raise Declined("its last line is still being written; repair again when the writer has finished")
        with ExitStack() as files:
            old = files.enter_context(path.open("rb"))
            self.writers_near |= time.time() - os.fstat(old.fileno()).st_mtime < _RECENT_SECONDS
            reader = MetricReader(old, fix.of_model)
            staged = self._stage(reader, path)
            size = old.tell()
            details = {"size": size, "before": digest(path, size), "resume": reader.resume, "of_model": fix.of_model}
            if reader.points:
                with self._journalled("replace", path, after=digest(staged), **details) as entry:
                    self._keep(path, entry)
                    self._swap(staged, path, old, entry)
            else:
                staged.unlink()
                if not RENAMES_OPEN_FILES:
                    old.close()
                entry = self._remove(path, **details)
            saved = self.session.saved(entry)
            old = files.enter_context(saved.open("rb")) if old.closed else old
            await_writers(old.fileno())
            if not saved.is_symlink():
                if os.fstat(old.fileno()).st_size > (copied := saved.stat().st_size):
                    old.seek(copied)
                    if not os.path.samestat(os.fstat(old.fileno()), saved.stat()):
                        with saved.open("ab") as copy:
                            shutil.copyfileobj(old, copy)
                carry_late_points(self.session, [entry])

    def _remove(self, path: Path, **details: Any) -> JournalEntry:
        staged = self.session.staged
        with self._journalled("remove", path, **details) as entry:
            saved = self.session.saved(entry)
            make_folder(saved.parent, like=self.session.folder)
            try:
                path.rename(saved)
            except OSError as failure:
                if failure.errno != errno.EXDEV:
                    raise
                path.rename(staged)
                self.session.copy_in(staged, entry)
                delete(staged)
            sync_folder(saved.parent)
        return entry

    def _make_folder(self, path: Path) -> None:
        if not path.is_dir():
            with self._journalled("mkdir", path):
                make_folder(path, like=path.parent)

    def _move(self, fix: Move) -> None:
        if os.path.lexists(fix.to):
            raise Declined(f"{self._relative(fix.to)} is in the way; move one of the two out of the store")
        with self._journalled("move", fix.path, to=self._relative(fix.to)):
            fix.path.rename(fix.to)
            sync_folder(fix.to.parent)


def _content(stream: BinaryIO, expected_size: int) -> bytes:
    with open(stream.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
        unbuffered.seek(0)
        return unbuffered.read(expected_size + (expected_size < 1 << 24))


def late_entries(session: Session) -> list[JournalEntry]:
    """The replaced metric files that have grown since their points were last carried over."""
    sizes = {entry["path"]: entry["size"] for entry in session.entries if "resume" in entry}
    return [entry for entry in session.changes if "resume" in entry and _size(session, entry) > sizes[entry["path"]]]


def _size(session: Session, entry: JournalEntry) -> int:
    saved = session.saved(entry)
    return saved.stat().st_size if saved.is_file() and not saved.is_symlink() else 0


def carry_late_points(session: Session, entries: list[JournalEntry]) -> int:
    """Append to the store what writers added to replaced files. Safe to repeat. Returns the number of points."""
    carried = 0
    for entry in entries:
        if _size(session, entry) <= entry["size"]:
            continue
        path = session.root / entry["path"]
        latest = next(e for e in reversed(session.entries) if "resume" in e and e["path"] == entry["path"])
        with session.saved(entry).open("rb") as old:
            old.seek(latest["resume"])
            late = old.read()
        reader = MetricReader(io.BytesIO(late), entry["of_model"])
        lines = dict.fromkeys(b"".join(reader).splitlines(keepends=True))
        if lines and path.parent.is_dir() and inside(session.root, path) and not path.is_symlink():
            with path.open("ab+") as current:
                current.seek(0)
                for line in current:
                    lines.pop(line, None)
                current.write(b"".join(lines))
                current.flush()
                os.fsync(current.fileno())
            carried += len(lines)
        start = latest["resume"]
        session.record(
            {"action": "carried", "path": entry["path"], "resume": start + reader.resume, "size": start + len(late)}
        )
    return carried
