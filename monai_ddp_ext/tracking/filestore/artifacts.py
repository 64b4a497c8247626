"""Artifact paths are absolute, so they go stale when a store is moved or copied from another machine."""

import os
from pathlib import Path

from monai_ddp_ext.tracking.filestore.layout import has_entries, local_path
from monai_ddp_ext.tracking.filestore.metadata import Document
from monai_ddp_ext.tracking.filestore.survey import StoreEntry


class Artifacts:
    """Finds the files that a stale path meant.

    For a file store, a new URI names where the folder belongs, since repair or MLflow's undelete will move it there.
    Migration moves no folders, so with `current_paths` it names where the folder is now.
    """

    def __init__(self, root: Path, experiments: list[StoreEntry], current_paths: bool) -> None:
        self.current_paths = current_paths
        self._root = root
        self._experiments = {entry.id: entry for entry in experiments}

    def home(self, folder: Path, *ids: str) -> Path:
        return folder if self.current_paths else self._root.joinpath(*ids)

    def is_stale(self, uri: str, files: Path, home: Path) -> bool:
        """Whether `uri` leads nowhere while the folder `files`, to be linked as `home`, has content."""
        if uri == home.as_uri() or (path := local_path(uri)) is None:
            return False
        if not uri or (self.current_paths and not path.is_absolute()):
            return has_entries(files)
        return not has_entries(path) and has_entries(files) and ("\0" in str(path) or not _same_place(path, home))

    def repoint(self, document: Document, key: str, files: Path, home: Path) -> None:
        if self.is_stale(document.fields[key], files, home):
            document.correct(key, home.as_uri(), "moved_artifacts")

    def find(self, uri: str) -> str | None:
        """The new URI for a stale one that led to some experiment's files."""
        path = local_path(uri)
        parts = str(path).replace("\\", "/").split("/") if path else []
        for index, part in enumerate(parts[:-1]):
            if (experiment := self._experiments.get(part)) and ".." not in parts[index:]:
                files = experiment.folder.joinpath(*parts[index + 1 :])
                home = self.home(files, *parts[index:])
                if self.is_stale(uri, files, home):
                    return home.as_uri()
        return None


def _same_place(path: Path, other: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)
