"""The served file, and the folder of its versions beside it. It imports no torch."""

import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path

from filelock import FileLock, Timeout

from monai_ddp_ext.atomic import PARTIAL_SUFFIX, replacing, sync_folder, write_json
from monai_ddp_ext.checkpoint.files import set_aside
from monai_ddp_ext.compat.system import replace_file
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.publishing.index import FORMAT, Index, Version

logger = logging.getLogger(__name__)

SUFFIX = ".versions"
_VERSION_FILE = re.compile(r"(\d+)-[0-9a-f]{12}\.pt")
_LOCK_SECONDS = 300
_COARSEST_CLOCK = 2  # seconds between two modification times, on FAT


def sha256_of(path: Path | None) -> str | None:
    """None if there is no such file."""
    if path is None or not path.is_file():
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class ModelStore:
    """Every change is made under a lock, and a kill at any moment leaves the index true to the served file."""

    def __init__(self, served: Path) -> None:
        self.served = served
        self.folder = served.with_name(served.name + SUFFIX)
        self._index = self.folder / "index.json"
        # Written before the served file is replaced. It is the index as soon as that has happened.
        self._next = self.folder / "index.next.json"

    def path(self, version: Version) -> Path:
        return self.folder / version.file

    def served_file(self, index: Index) -> Path | None:
        """The file that inference loads now."""
        paths = [self.served, *([self.served.parent / index.pretrained] if index.pretrained else [])]
        return next((path for path in paths if path.is_file()), None)

    def relative(self, path: Path | None) -> str | None:
        """For the index, so that an app can be moved."""
        try:
            return Path(os.path.relpath(path, self.served.parent)).as_posix() if path else None
        except ValueError:  # on another drive
            return str(path)

    def read(self) -> Index:
        """Takes no lock, and writes nothing."""
        return self._parse(self._next) if self._is_next_due() else self._parse(self._index)

    @contextmanager
    def locked(self) -> Iterator[Index]:
        """Yields the index, to change and then to pass to `save` or `serve`."""
        lock = FileLock(self.folder / "lock")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with suppress(NotImplementedError):  # A training warns of a file system without locks.
                lock.acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise UsageError(f"Another process has been writing to {self.folder} for minutes. Try again.") from None
        try:
            if self._is_next_due():
                replace_file(self._next, self._index)
            for leftover in (self._next, *self.folder.glob(f".*{PARTIAL_SUFFIX}")):
                leftover.unlink(missing_ok=True)
            if self._index.exists() and _load(self._index) is None:
                logger.warning("%s is damaged, and is kept as %s.", self._index, set_aside(self._index).name)
            yield self.read()
        finally:
            lock.release()

    def keep(self, source: Path, number: int) -> Version:
        """Copy a file into the store. The checksum is the copy's, in case someone is writing to `source`."""
        partial = self.folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            shutil.copyfile(source, partial)
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            version = Version(number, str(sha256_of(partial)))
            replace_file(partial, self.path(version))
            sync_folder(self.folder)
            return version
        finally:
            partial.unlink(missing_ok=True)

    def served_version(self, index: Index) -> Version | None:
        """Under the lock. A file that we did not put there becomes a version now, which is never pruned."""
        if (file := self.served_file(index)) is None:
            return None
        version = index.find(sha256_of(file))
        if version is None or not self.path(version).exists():
            kept = self.keep(file, version.number if version else index.new_number())
            if version is None or version.sha256 != kept.sha256:
                version, kept.found_as, kept.time = kept, file.name, _modified(file)
                index.put(kept)
        if version.found_as or index.history[-1:] != [version.number]:
            version.pinned = True
        if index.history[-1:] != [version.number]:
            index.note_served(version)
        return version

    def save(self, index: Index) -> None:
        before = self._parse(self._index)
        index.prune()
        write_json(self._index, index.to_dict())
        self._delete_dropped(before, index)

    def serve(self, index: Index, version: Version, is_restore: bool = False) -> None:
        """Replace the served file in one step, and save the index. Call `served_version` first."""
        before, old = self._parse(self._index), self.served_file(index)
        index.note_served(version)
        index.is_restored, index.restores = is_restore, index.restores + is_restore
        index.prune()
        target = self.served.resolve()
        with replacing(target, None if self.served.is_symlink() else self.folder) as partial:
            shutil.copyfile(self.path(version), partial)
            # MONAI Label reloads a model only if its modification time differs from the one that it has cached.
            if old and partial.stat().st_mtime <= old.stat().st_mtime:
                os.utime(partial, (old.stat().st_mtime + _COARSEST_CLOCK,) * 2)
            write_json(self._next, index.to_dict())
        replace_file(self._next, self._index)
        self._delete_dropped(before, index)

    def _is_next_due(self) -> bool:
        index = _load(self._next)
        version = index.get(index.history[-1]) if index else None
        return bool(version and version.sha256 == sha256_of(self.served))

    def _parse(self, path: Path) -> Index:
        return _load(path) or _load(self._index) or self._from_files()

    def _from_files(self) -> Index:
        """Without an index nothing is known of the files, so all are kept."""
        index = Index()
        for path in sorted(self.folder.glob("*.pt"), key=lambda each: each.stat().st_mtime):
            if match := _VERSION_FILE.fullmatch(path.name):
                version = Version(int(match[1]), str(sha256_of(path)), _modified(path), path.name, pinned=True)
                index.last_number = max(index.last_number, version.number)
                if version.file == path.name:
                    index.put(version)
        return index

    def _delete_dropped(self, before: Index, now: Index) -> None:
        """Also another epoch's file of a version that stays, which a kill may have left."""
        numbers = {version.number for version in (*before.versions, *now.versions)}
        wanted = {version.file for version in now.versions}
        for path in self.folder.glob("*.pt"):
            if (match := _VERSION_FILE.fullmatch(path.name)) and int(match[1]) in numbers and path.name not in wanted:
                with suppress(OSError):  # Windows deletes no file that is being read.
                    path.unlink()


def _load(path: Path) -> Index | None:
    """None if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            return Index.from_dict(content)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        return None
    except PermissionError as failure:
        raise UsageError(f"Cannot read {path}: {failure.strerror}. Run this as the server's user.") from None
    raise UsageError(
        f"{path} has format {content['format']}, written by a newer monai-ddp-ext; this one reads up to {FORMAT}. "
        "Upgrade it."
    )


def _modified(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, timezone.utc).isoformat(timespec="seconds")
