"""A copy of a template's checkpoint, with the optimizer state that belongs to it.

The template overwrites its own files, so a state that is written beside them could not always match them.
"""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.checkpoint.background import BackgroundWriter, host_copy
from monai_ddp_ext.checkpoint.files import is_whole, save_whole

logger = logging.getLogger(__name__)

FORMAT = 1
_SMALL_BYTES = 2**22  # of a template's checkpoint. A snapshot of that takes milliseconds.


@dataclass(frozen=True)
class Snapshot:
    weights: Path
    """What the template saved, for it to load."""
    epoch: int
    state: Mapping[str, Any]


class Snapshots:
    """Keeps the newest one. Its weights are written last, so their file marks a whole pair."""

    def __init__(self, state_dir: Path) -> None:
        self._folder, self._writer = state_dir / "snapshot", BackgroundWriter()
        self._epoch: int | None = None
        self._due = time.monotonic() - 100  # Each second of copying adds 100, so the first second is free.
        self._has_warned = False

    def latest(self) -> Snapshot | None:
        epochs = (path.stem.removeprefix("weights_") for path in self._folder.glob("weights_*.pt"))
        if (epoch := max(map(int, filter(str.isdecimal, epochs)), default=None)) is None:
            return None
        weights, state = self._files(epoch)
        with suppress(FileNotFoundError):
            if is_whole(weights) and is_whole(state):
                # Mapped, so that the workers share one copy while they cache their data.
                content = torch.load(str(state), map_location="cpu", weights_only=False, mmap=True)
                if content["format"] <= FORMAT:
                    return Snapshot(weights, epoch, content)
        logger.warning("The optimizer's state in %s is damaged, or from a newer monai-ddp-ext.", self._folder)
        return None

    def save(self, checkpoint: Mapping[str, Any], size: int, state: Callable[[], Mapping[str, Any]]) -> None:
        """The template has just saved `checkpoint`, in `size` bytes. Large ones are spaced to cost 1% at most."""
        began = time.monotonic()
        if began < self._due or self._writer.is_busy:
            return
        try:
            self._writer.wait()
            if (epoch := int(checkpoint["epoch"])) == self._epoch:
                return
            self._epoch = epoch
            if size <= _SMALL_BYTES:
                return self._write(epoch, [checkpoint, {"format": FORMAT, **state()}])
            self._writer.start(partial(self._write, epoch, host_copy([checkpoint, {"format": FORMAT, **state()}])))
            self._due += 100 * (time.monotonic() - began)
        except Exception as error:  # The template trains without this, on a nearly full disk too.
            self.clear()  # An ever older snapshot would cost more epochs than it is worth.
            if not self._has_warned:
                logger.warning("The optimizer's state cannot be saved, so a restart would lack it: %s", error)
            self._has_warned = True

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, epoch: int, contents: list[Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        files = self._files(epoch)
        for path in reversed(files):
            with replacing(path) as unfinished:
                save_whole(contents.pop(), unfinished)
        for path in set(self._folder.iterdir()) - set(files):
            with suppress(OSError):  # NFS and Windows keep a file that is still mapped
                path.unlink()

    def _files(self, epoch: int) -> tuple[Path, Path]:
        return self._folder / f"weights_{epoch}.pt", self._folder / f"optimizer_{epoch}.pt"
