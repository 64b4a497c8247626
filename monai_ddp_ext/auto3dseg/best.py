"""Keep a template's best model through restarts, when its file holds no score.

A template saves the model and then appends its score to `progress.yaml`. The two count as one change. It is undone
if a kill came between them, or if a restarted template, which has forgotten its best score, saved a worse model.
"""

import json
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import yaml

from monai_ddp_ext import patches
from monai_ddp_ext.atomic import replacing, sync_folder, write_json
from monai_ddp_ext.auto3dseg.progress import PROGRESS_FILE, SCORE, Progress, keep_copy, rows_in

logger = logging.getLogger(__name__)

FORMAT = 1
_UNSCORED = -1.0  # what the templates start with


@dataclass
class _Journal:
    file: str | None = None
    """Relative to the algo's folder, if it lies there."""
    score: float | None = None
    """That of this training's best model, if it is known."""
    progress: str | None = None
    """While a change is under way, the text of `progress.yaml` before it."""
    is_restarted: bool = False


def is_best(name: str | Path) -> bool:
    return "best" in Path(name).name.lower()


class BestModel:
    """For rank 0, and for the parent while no worker runs."""

    def __init__(self, folder: Path, state_dir: Path) -> None:
        self._folder, self._path, self._journal = folder, state_dir / "best.json", _Journal()
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            content = json.loads(self._path.read_bytes())
            if content.pop("format") <= FORMAT:
                self._journal = _Journal(**content)

    def watch(self) -> None:
        """Judge a model as soon as its row is written: the other workers may load the file at the next moment."""
        stock, pid = yaml.dump_all, os.getpid()

        @wraps(stock)
        def dump_all(documents: Any, stream: Any = None, *args: Any, **kwargs: Any) -> Any:
            result = stock(documents, stream, *args, **kwargs)
            if str(getattr(stream, "name", "")).endswith(PROGRESS_FILE) and os.getpid() == pid:
                stream.flush()
                self._judge()
            return result

        patches.install("template_best_model", setattr, yaml, "dump_all", dump_all)

    def before_save(self, name: str) -> None:
        self._judge()
        journal = self._journal
        if journal.progress is not None or journal.file != name:  # no score came for the last one, or for this file
            journal.score = None
            self._end_change()
        journal.file = name
        if journal.score is not None and self._model.is_file():
            self._previous.unlink(missing_ok=True)
            try:
                os.link(self._model, self._previous)
            except OSError:
                with replacing(self._previous) as partial:
                    shutil.copyfile(self._model, partial)
        journal.progress = Progress(self._model).text()
        self._write()

    def restart(self, saved: Sequence[str]) -> None:
        """`saved` are the files of the unfinished training, newest last."""
        journal, names = self._journal, [name for name in saved if is_best(name) and (self._folder / name).is_file()]
        if journal.file is None and len(names) == 1:  # An earlier release kept no journal.
            journal.file = names[0]
            journal.score = (Progress(self._model).best() or {}).get(SCORE)
        journal.is_restarted = True
        self.recover()
        if journal.file and not self._model.is_file():
            journal.score = None
        if journal.progress is not None and self._model.name == "best_metric_model.pt" and self._model.is_file():
            Progress(self._model).add(_UNSCORED, -1)  # dints would take an earlier training's score for this model's
        self._end_change()
        if journal.score is None and names:  # Nothing tells whether the next one is better.
            keep_copy(self._folder / names[-1], "before_restart")

    def recover(self) -> None:
        """Settle the change that a worker left unfinished."""
        self._judge()
        journal = self._journal
        if journal.progress is not None and journal.score is not None and journal.is_restarted:
            if self._previous.exists() and self._model.exists() and not self._previous.samefile(self._model):
                keep_copy(self._model, "unscored")
            self._undo()

    def clear(self) -> None:
        """For a new training, which has no best model yet."""
        if self._journal.file:
            self._previous.unlink(missing_ok=True)
        self._path.unlink(missing_ok=True)

    def _judge(self) -> None:
        journal = self._journal
        if journal.progress is None or (text := Progress(self._model).text()) == journal.progress:
            return
        if not (rows := rows_in(text.removeprefix(journal.progress))):
            return
        score = rows[0][SCORE]
        if journal.is_restarted and journal.score is not None and not score >= journal.score:
            logger.warning("%s stays: it scored %.4f, and the new model %.4f.", self._model.name, journal.score, score)
            return self._undo()
        journal.score = score
        self._end_change()

    def _undo(self) -> None:
        """The model first: if a kill comes in between, the worse row still asks for this."""
        if self._previous.exists():
            os.replace(self._previous, self._model)
            sync_folder(self._model.parent)
        Progress(self._model).put_back(self._journal.progress or "")
        self._end_change()

    def _end_change(self) -> None:
        self._journal.progress = None
        self._write()
        if self._journal.file:
            self._previous.unlink(missing_ok=True)

    def _write(self) -> None:
        write_json(self._path, {"format": FORMAT, **asdict(self._journal)})

    @property
    def _model(self) -> Path:
        return (self._folder / (self._journal.file or "")).resolve()

    @property
    def _previous(self) -> Path:
        return self._model.with_name(f".{self._model.name}.previous")
