"""Checkpoints and resume for a hand-written loop."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.random_generators import seed_epoch
from monai_ddp_ext.checkpoint.state import named, unwrapped
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.training.checkpointer import Checkpointer
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.fingerprint import changes
from monai_ddp_ext.training.trainer_fingerprint import loader_fingerprint, objects_fingerprint

T = TypeVar("T")


class Resumable:
    """Saves a loop of your own as it goes and on a signal, and continues it exactly. Use it on every rank.

    Args:
        state_dir: the folder for its checkpoints; one for each training.
        state: what to save, by name: objects with `state_dict` and `load_state_dict`, or plain dictionaries.

    Example::

        training = Resumable("runs/spleen", network=network, optimizer=optimizer)
        for epoch in training.epochs(100):
            for batch in training.batches(loader):
                ...
    """

    def __init__(self, state_dir: str | os.PathLike[str], **state: Any) -> None:
        self._objects = unwrapped(
            {name: _Values(held) if isinstance(held, dict) else held for name, held in state.items()}
        )
        for name, held in self._objects.items():
            if not (hasattr(held, "state_dict") and hasattr(held, "load_state_dict")):
                raise UsageError(
                    f"{name} is a {type(held).__name__}, which cannot be saved. Give an object with `state_dict` and "
                    "`load_state_dict`, or put the value in a dictionary."
                )
        if not named(self._objects, nn.Module):
            raise UsageError("Resumable was given no network. Pass it: Resumable(folder, network=..., optimizer=...).")
        self._context = WorkerContext.inherited(Path(state_dir))
        self._saver: Checkpointer | None = None
        self._has_batches = False  # in this epoch

    @property
    def step(self) -> int:
        """The running batch's number in its epoch, from 0. After a resume, `enumerate` would count from 0 again."""
        return self._saver.step if self._saver else 0

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, less the epochs that an unfinished training has done."""
        fingerprint = {"number of epochs": {"": str(count)}, **objects_fingerprint(self._objects)}
        with Checkpointer(self._context, self._objects, fingerprint) as saver:
            self._saver = saver
            saver.find()
            saver.begin(count)
            saver.check_finite()
            if not saver.resumed:
                saver.end_epoch(0, None)
            for epoch in range(saver.epochs_done, count):
                self._has_batches = False
                seed_epoch(None, None, saver.seed, epoch, collectives.rank())
                yield epoch
                saver.end_pause()
                saver.resumed, saver.step = None, saver.step or 1
                saver.check_finite()
                saver.end_epoch(epoch + 1, saver.length)
            self._context.finish("completed", is_writer=collectives.rank() == 0)
        self._saver = None

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """The training loader's batches, less those that this epoch has done. Call it once in each epoch."""
        if (saver := self._saver) is None or self._has_batches:
            raise UsageError(
                "Call batches() once in each turn of `for epoch in training.epochs(...)`, with the training loader. "
                "Go through any other loader as it is."
            )
        self._has_batches = True
        if "cases" not in saver.fingerprint:
            self._compare_loader(saver, loader)
        seed_epoch(loader, None, saver.seed, saver.epochs_done, collectives.rank(), 1)
        saver.start_epoch(loader, _length(loader))
        return self._steps(saver, loader)

    @staticmethod
    def _steps(saver: Checkpointer, loader: Iterable[T]) -> Iterator[T]:
        for batch in loader if saver.skips_batches else islice(loader, saver.step, None):
            saver.before_step()
            yield batch
            heartbeat("train")
            saver.after_step(pause_is_next=saver.step + 2 == saver.length)
        saver.pause()

    def _compare_loader(self, saver: Checkpointer, loader: Any) -> None:
        """By now the checkpoint is loaded, so it is too late to start anew."""
        facts = loader_fingerprint([loader])

        def compare() -> None:
            differences = "; ".join(changes(saver.resumed["fingerprint"] if saver.resumed else {}, facts))
            if differences and not self._context.attempt:
                raise UsageError(
                    f"The unfinished training in {saver.context.state_dir} is not this one: {differences}. To start "
                    "anew, move its folder `resume` away, or give another folder."
                )

        collectives.on_rank_0(compare)
        saver.fingerprint |= {"cases": {}} | facts


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


class _Values:
    """A dictionary of the user's, such as one with the best score. It is restored in place."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def state_dict(self) -> dict[Any, Any]:
        return dict(self._values)

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        self._values.update(state)
