"""Making the app's own checkpoint savers atomic, and their best score last through a restart."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, DiskSaver
from ignite.handlers.checkpoint import BaseSaveHandler
from monai.handlers import CheckpointSaver

from monai_ddp_ext import collectives
from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.checkpoint.files import Checkpoints, save_whole
from monai_ddp_ext.compat import ignite as ignite_compat
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.events import attached
from monai_ddp_ext.launch import heartbeat


def guard_savers(engines: Iterable[Engine], checkpoints: Checkpoints, check: Callable[[], None]) -> list["SafeSaver"]:
    """Put a `SafeSaver` under each MONAI or Ignite saver of these engines that writes to disk from rank 0.

    `check` is called before each save, and raises if the network must not be saved.
    """
    savers = savers_of(engines)
    for number, saver in enumerate(savers):
        if _can_guard(saver.save_handler):
            saver.save_handler = SafeSaver(saver, checkpoints, f"saver_{number}", check)
    return [saver.save_handler for saver in savers if isinstance(saver.save_handler, SafeSaver)]


def savers_of(engines: Iterable[Engine]) -> list[Checkpoint]:
    engines = list(engines)
    savers = attached(engines, Checkpoint)
    for saver in attached(engines, CheckpointSaver):
        monai_compat.SAVER.require(saver)
        savers += filter(None, (saver._key_metric_checkpoint, saver._interval_checkpoint, saver._final_checkpoint))
    return savers


def divert_savers(engines: Iterable[Engine], file: Path, target: Path) -> bool:
    """Have the savers that would write `file` write `target`, once they are guarded. Returns whether there are any."""
    found = False
    for saver in savers_of(engines):
        if _can_guard(stock := saver.save_handler) or isinstance(stock, SafeSaver):
            name = getattr(stock, "filename", None) or saver.filename_pattern
            if name and Path(stock.dirname, name).resolve() == file.resolve():
                saver.ddp_ext_target, found = target, True
    return found


def has_written(checkpoints: Checkpoints, path: Path) -> bool:
    """Whether a saver of the training with these checkpoints wrote this file."""
    records = (checkpoints.metadata(file.stem) for file in checkpoints.folder.glob("saver_*.json"))
    return _checksum(path) in {write["mark"] for record in records for write in record.get("writes", [])} - {None}


def _can_guard(stock: object) -> bool:
    return isinstance(stock, DiskSaver) and not stock.kwargs and getattr(stock, "save_on_rank", 0) == 0


class SafeSaver(BaseSaveHandler):
    """Writes for an Ignite `Checkpoint`, which on its own deletes the best model before it writes the next.

    Before a file takes its place, its checksum and the saver's scores are recorded. A restart looks up the file that it
    finds there, so it knows the true best score at whichever moment the worker died.
    """

    def __init__(self, saver: Checkpoint, checkpoints: Checkpoints, name: str, check: Callable[[], None]) -> None:
        ignite_compat.SAFE_SAVING.require(saver)
        self.saver, self.checkpoints, self.name, self.check = saver, checkpoints, name, check
        self.folder = Path(saver.save_handler.dirname)
        self.dirname = self.folder  # Read by Ignite's `last_checkpoint`.
        self.filename: str | None = getattr(saver.save_handler, "filename", None)
        self.superseded: list[Path] = []

    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        if collectives.rank() != 0:
            return
        self.check()
        heartbeat("save")
        path = self._path(filename)
        with replacing(path) as partial:
            save_whole(checkpoint, partial)
            scores = [(float(score), name) for score, name in self.saver._saved]
            write = {"file": self.filename or filename, "mark": _checksum(partial), "scores": scores}
            self.checkpoints.write_metadata(self.name, {"writes": [write, *filter(None, [self._last_write()])]})
        for old in self.superseded:
            if old != path:
                old.unlink(missing_ok=True)
        self.superseded.clear()

    def remove(self, filename: str) -> None:
        self.superseded.append(self._path(filename))

    def recall(self) -> None:
        """Give the saver the scores of the files that it wrote before a restart."""
        if write := self._last_write():
            self.saver._saved = [Checkpoint.Item(score, name) for score, name in write["scores"]]

    def _last_write(self) -> dict[str, Any] | None:
        writes = self.checkpoints.metadata(self.name).get("writes", [])
        for write in writes:
            # Also where it would lie undiverted: the training may have been begun by an earlier release.
            if write["mark"] in map(_checksum, {self._path(write["file"]), self.folder / write["file"]}):
                return dict(write)
        return None

    def _path(self, filename: str) -> Path:
        return getattr(self.saver, "ddp_ext_target", None) or self.folder / (self.filename or filename)


def _checksum(path: Path) -> int | None:
    """Tells files from `torch.save` apart without reading their tensors: it sums the checksums that they list."""
    try:
        with zipfile.ZipFile(path) as archive:
            return zlib.crc32(str([entry.CRC for entry in archive.infolist()]).encode())
    except (OSError, zipfile.BadZipFile):
        return None
