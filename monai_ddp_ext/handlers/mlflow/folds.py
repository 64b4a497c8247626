"""Telling the next fold's trainer from an engine that belongs in the open run."""

import weakref
from typing import Any, NamedTuple

from ignite.engine import Engine
from monai.engines import Evaluator, Trainer


class Start(NamedTuple):
    """A call of `engine.run`, with what its handler logs."""

    engine: Engine
    data: Any
    max_epochs: int | None
    loss_name: str
    logs_iterations: bool

    @property
    def is_trainer(self) -> bool:
        """A plain Ignite engine does not say what it is. One that logs no loss and runs once is an evaluator."""
        if isinstance(self.engine, Trainer | Evaluator):
            return isinstance(self.engine, Trainer)
        return self.logs_iterations or (self.max_epochs or 1) > 1

    @property
    def starts_over_on_other_data(self) -> bool:
        state = self.engine.state
        goes_on = 0 < state.epoch < (self.max_epochs or state.max_epochs or 0)
        data = getattr(self.engine, "data_loader", self.data)
        return not goes_on and data is not None and data is not state.dataloader


class Folds:
    """The trainers that one run has had."""

    def __init__(self) -> None:
        self._trainers: dict[str, weakref.ref[Engine]] = {}  # by the name of their loss

    @property
    def has_trained(self) -> bool:
        return bool(self._trainers)

    def add(self, start: Start) -> None:
        if start.is_trainer:
            self._trainers[start.loss_name] = weakref.ref(start.engine)

    def is_next(self, start: Start) -> bool:
        """Whether this would draw a second curve over that of an earlier trainer."""
        earlier = self._trainers.get(start.loss_name) if start.is_trainer else None
        return earlier is not None and (earlier() is not start.engine or start.starts_over_on_other_data)
