"""Where repair keeps the original bytes, and its journal of what it changed. `docs/formats.md` gives the format."""

import hashlib
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from monai_ddp_ext.atomic import sync_folder
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.tracking.filestore.layout import Location, local_path, subfolders

FORMAT = 1
JOURNAL = "journal.jsonl"
JournalEntry = dict[str, Any]


class Session:
    """One repair. Each change is in the journal before it is made, so only the last can be in doubt."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder, self.root = folder, root
        self.entries: list[JournalEntry] = []
        self._ends = [0]
        with suppress(FileNotFoundError), (folder / JOURNAL).open("rb") as journal:
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                self.entries.append(self._parse(line))
                self._ends.append(self._ends[-1] + len(line))

    def _parse(self, line: bytes) -> JournalEntry:
        journal = self.folder / JOURNAL
        try:
            entry = json.loads(line)
            if not self.entries and entry["format"] > FORMAT:
                raise UsageError(
                    f"{journal} has format {entry['format']}, and this version reads format {FORMAT}. "
                    "Upgrade monai-ddp-ext."
                )
            paths = [Path(entry[key]) for key in ("path", "to") if key in entry]
            if entry["action"] and not any(path.is_absolute() or ".." in path.parts for path in paths):
                return entry
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError):
            pass
        raise UsageError(
            f"Line {len(self.entries) + 1} of {journal} is damaged. Move {self.folder} elsewhere to go on; "
            "the originals are in its 'files' folder."
        )

    @property
    def changes(self) -> list[JournalEntry]:
        return [entry for entry in self.entries if entry["action"] not in ("begin", "carried", "done")]

    @property
    def finished(self) -> bool:
        return any(entry["action"] == "done" for entry in self.entries)

    def saved(self, entry: JournalEntry) -> Path:
        return self.folder / "files" / entry["path"]

    @property
    def staged(self) -> Path:
        """The next change's temporary name, on the store's file system."""
        return self._staged(len(self.entries))

    def _staged(self, index: int) -> Path:
        if self.folder.stat().st_dev == self.root.stat().st_dev:
            return self.folder / f"{index}.partial"
        # At the top of a store, MLflow skips files, and folders whose name ends like this.
        return self.root / f".monai-ddp-{self.entries[0]['id']}-{index}.trash"

    def record(self, entry: JournalEntry) -> None:
        line = json.dumps(entry).encode() + b"\n"
        with (self.folder / JOURNAL).open("ab") as journal:
            journal.truncate(self._ends[-1])
            journal.write(line)
            journal.flush()
            os.fsync(journal.fileno())
        self.entries.append(entry)
        self._ends.append(self._ends[-1] + len(line))

    def roll_back_unfinished(self) -> None:
        """After a kill or an error, remove the last change from the journal if it was not made. Needs no free space."""
        delete(self.staged)
        last, staged = self.entries[-1], self._staged(len(self.entries) - 1)
        if not self._was_made(last, staged):
            if last["action"] == "replace":
                delete(self.saved(last))
            self.entries.pop()
            self._ends.pop()
            os.truncate(self.folder / JOURNAL, self._ends[-1])
        delete(staged)

    def _was_made(self, entry: JournalEntry, staged: Path) -> bool:
        action, path = entry["action"], self.root / (entry.get("to") or entry.get("path") or "")
        if action in ("replace", "create"):
            return not os.path.lexists(staged)
        if action == "remove":
            if os.path.lexists(staged) and not os.path.lexists(self.saved(entry)):
                if os.path.lexists(path):
                    self.copy_in(staged, entry)
                else:
                    staged.rename(path)
            return os.path.lexists(self.saved(entry))
        return action not in ("mkdir", "move") or os.path.lexists(path)

    def copy_in(self, original: Path, entry: JournalEntry) -> None:
        """Save an original from another file system. It appears whole or not at all."""
        delete(copy := self.folder / "copy.partial")
        duplicate(original, copy)
        copy.rename(self.saved(entry))
        sync_folder(self.saved(entry).parent)

    def discard(self) -> None:
        (self.folder / JOURNAL).unlink(missing_ok=True)
        shutil.rmtree(self.folder)


class Quarantine:
    def __init__(self, root: Path, folder: Location | None = None) -> None:
        path = root.with_name(root.name + ".quarantine") if folder is None else local_path(folder)
        if path is None:
            raise UsageError(f"The quarantine must be a folder on this machine, not '{folder}'.")
        self.root, self.folder = root, Path(os.path.realpath(path))
        self._shared = self.folder != root.with_name(root.name + ".quarantine")
        if self.folder.is_relative_to(root):
            raise UsageError(
                f"The quarantine {path} is inside the store, where MLflow would take it for an experiment. "
                "Give a folder outside the store."
            )
        if self.folder.exists() and not self.folder.is_dir():
            raise UsageError(f"The quarantine {path} is a file. Give a folder with --quarantine.")

    def sessions(self) -> list[Session]:
        """This store's repairs, oldest first. A folder that the user chose may serve other stores too."""
        found = [Session(folder, self.root) for folder in self._numbered()]
        return [s for s in found if s.entries and (not self._shared or s.entries[0].get("store") == str(self.root))]

    def _numbered(self) -> list[Path]:
        folders = [folder for folder in subfolders(self.folder) if folder.name.removeprefix("repair-").isdecimal()]
        ours = (folder for folder in folders if folder.name.startswith("repair-"))
        return sorted(ours, key=lambda folder: int(folder.name.removeprefix("repair-")))

    def begin(self) -> Session:
        number = max((int(folder.name.removeprefix("repair-")) for folder in self._numbered()), default=0) + 1
        folder = self.folder / f"repair-{number:04}"
        make_folder(folder, like=self.root)
        session = Session(folder, self.root)
        try:
            origin = {"store": str(self.root), "time": int(time.time()), "id": uuid.uuid4().hex[:12]}
            session.record({"action": "begin", "format": FORMAT, **origin})
        except OSError:
            session.discard()
            raise
        inherit_permissions(folder / JOURNAL, self.root)
        sync_folder(folder)
        return session

    def recover(self) -> list[Session]:
        """The sessions, after rolling back any change that a killed repair left unfinished. Call it under the lock."""
        sessions = self.sessions()
        for session in sessions:
            if not session.finished:
                session.roll_back_unfinished()
            if not session.changes:
                session.discard()
        return [session for session in sessions if session.changes]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One repair or restore at a time: by the store on this machine, and by the quarantine across machines."""
        with ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                descriptor = os.open(self.root, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                with suppress(OSError):  # some network file systems cannot lock a folder
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            make_folder(self.folder, like=self.root)
            stack.enter_context(FileLock(self.folder / "lock", mode=self.root.stat().st_mode & 0o666 | 0o600))
            inherit_permissions(self.folder / "lock", self.root)
            yield


def make_folder(folder: Path, like: Path) -> None:
    """Durably create a folder and its parents, with the owner and permissions of the folder `like`."""
    if not folder.is_dir():
        make_folder(folder.parent, like)
        folder.mkdir(exist_ok=True)
        inherit_permissions(folder, like)
        sync_folder(folder.parent)


def inherit_permissions(path: Path, folder: Path) -> None:
    """Give something new the owner and permissions that suit `folder`, as far as we may."""
    model = folder.stat()
    copy_owner(path, model)
    with suppress(OSError):
        path.chmod(model.st_mode & 0o7777 | 0o700 if path.is_dir() else model.st_mode & 0o666 | 0o600)


def copy_owner(path: Path, model: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in (-1, model.st_uid):  # anyone may be able to set the group; only root can set the owner
            with suppress(OSError):
                os.chown(path, owner, model.st_gid, follow_symlinks=False)


def duplicate(source: Path, target: Path) -> None:
    """Durably copy a file, link or folder, with its permissions and times."""
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    elif source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            duplicate(child, target / child.name)
        sync_folder(target)
    else:
        shutil.copyfile(source, target)
        with target.open("rb+") as written:
            os.fsync(written.fileno())
    copy_owner(target, source.lstat())
    shutil.copystat(source, target, follow_symlinks=False)


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def digest(path: Path, size: int = sys.maxsize) -> str | None:
    """The SHA-256 of a file, or of its first `size` bytes; None if it is no file."""
    if not path.is_file():
        return None
    total = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(min(size, 1 << 20)):
            total.update(block)
            size -= len(block)
    return total.hexdigest()
