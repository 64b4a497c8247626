"""The summaries of earlier checks: one cache file for each folder of data, in the user's cache folder."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.compat.installed import version_text
from monai_ddp_ext.data.check.files.formats import stem, suffix, visible_names
from monai_ddp_ext.data.check.files.summary import FileSummary

FORMAT = 1  # Raise it when a summary's fields or their meaning change.
_READERS = ("monai", "nibabel", "pynrrd", "itk-io", "pydicom", "pillow")
_DETACHED_DATA = (".raw", ".zraw", ".raw.gz")


def file_stamp(path: str) -> str | None:
    """Changes with the content, even if a copy kept the date. None if not all of its parts are known."""
    parts = [path]
    if os.path.isdir(path):
        parts += [os.path.join(path, name) for name in visible_names(path)]
    elif suffix(path) in (".mhd", ".nhdr"):
        parts += filter(os.path.exists, (stem(path) + ending for ending in _DETACHED_DATA))
        if len(parts) == 1:
            return None
    return _digest(repr([(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, parts)]).encode())


class SummaryCache:
    """A cache file that is damaged, of another version or not writable costs only speed."""

    def __init__(self) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._home = Path(home, "monai-ddp", "cases")
        self._version = repr([FORMAT, *map(version_text, _READERS)]).encode()
        self._folders: dict[str, dict[str, Any]] = {}
        self._changed: set[str] = set()

    def get(self, path: str, is_label: bool, stamp: str | None) -> FileSummary | None:
        kept_stamp, fields = self._entries(path).get(str(is_label), (None, None))
        return FileSummary(**fields) if stamp and stamp == kept_stamp else None

    def put(self, path: str, is_label: bool, stamp: str | None, summary: FileSummary) -> None:
        self._entries(path)[str(is_label)] = (stamp, vars(summary))
        self._changed.add(os.path.dirname(path))

    def save(self) -> None:
        with suppress(OSError):
            while self._changed:
                folder = self._changed.pop()
                kept = self._folders[folder].items()
                content = json.dumps({n: e for n, e in kept if e and os.path.exists(os.path.join(folder, n))}).encode()
                self._home.mkdir(mode=0o700, parents=True, exist_ok=True)  # File names may identify patients.
                with replacing(self._file(folder)) as partial:
                    partial.write_bytes(self._checksum(content) + b"\n" + content)

    def _entries(self, path: str) -> dict[str, Any]:
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = {}
            with suppress(OSError):
                checksum, _, content = self._file(folder).read_bytes().partition(b"\n")
                if checksum == self._checksum(content):
                    self._folders[folder] = json.loads(content)
        return self._folders[folder].setdefault(name, {})

    def _file(self, folder: str) -> Path:
        return self._home / _digest(os.fsencode(folder))

    def _checksum(self, content: bytes) -> bytes:
        return _digest(self._version + content).encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
