"""Telling the status where a template's loop is. It has no events, so its own variables are read at each step."""

import inspect
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_ddp_ext.handlers.progress import loss_in
from monai_ddp_ext.status import progress

_NAMES = ("epoch", "num_epochs", "_round", "num_rounds", "train_loader", "loader", "loss")


class Loop:
    """An epoch is one pass through its loader. DiNTS and SwinUNETR call that a round."""

    def __init__(self, folder: Path, config: ConfigParser, continues: bool) -> None:
        self._folder, self._continues = str(folder), continues
        self._epochs: Any = config.get("num_epochs")
        self._epoch: int | None = None

    def after_step(self) -> None:
        with suppress(Exception):  # A template with other variables shows no epochs.
            found = self._variables()
            done = int(found["_round" if "num_rounds" in found else "epoch"])
            if self._epoch is None:
                epochs = found.get("num_rounds") or found.get("num_epochs") or self._epochs
                progress.begin(epochs if isinstance(epochs, int) else None, done, self._continues)
            if done + 1 != self._epoch:
                self._epoch, loader = done + 1, found.get("train_loader", found.get("loader"))
                progress.start_epoch(self._epoch, 0, len(loader) if isinstance(loader, Sized) else None)
            progress.end_step(lambda may_wait: loss_in(found.get("loss"), may_wait))

    def _variables(self) -> dict[str, Any]:
        """Of the template's running functions. An outer one's beats an inner one's."""
        found: dict[str, Any] = {}
        frame = inspect.currentframe()
        while frame:
            if frame.f_code.co_filename.startswith(self._folder) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                held = frame.f_locals
                found |= {name: held[name] for name in _NAMES if name in held}
                if isinstance(held, dict):  # Up to Python 3.12 it is a copy, which would keep this step's tensors.
                    held.clear()
            frame = frame.f_back
        return found
