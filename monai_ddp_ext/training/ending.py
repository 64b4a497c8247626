"""Why a trainer ended. Ignite fires COMPLETED after the last epoch, an early stop, a time limit and NaN alike."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ignite.engine import Engine
from ignite.handlers import TerminateOnNan

from monai_ddp_ext import collectives
from monai_ddp_ext.training.record import Ending

_EARLY_STOPPER = re.compile(r"early_?stop", re.IGNORECASE)


class Termination:
    """Sees who calls `trainer.terminate()`, since an early stopper may hang on an engine that we know nothing of."""

    def __init__(self, trainer: Engine) -> None:
        self._trainer = trainer
        self.is_early_stop = False
        trainer.terminate = partial(self._terminate, trainer.terminate)

    def _terminate(self, terminate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        owner = caller.f_locals.get("self")
        if isinstance(owner, TerminateOnNan):
            epoch = self._trainer.state.epoch
            raise FloatingPointError(f"Non-finite loss: TerminateOnNan ended the training in epoch {epoch}.") from None
        names = [caller.f_code.co_name, *(kind.__name__ for kind in type(owner).__mro__)]
        self.is_early_stop |= any(map(_EARLY_STOPPER.search, names))
        terminate(*args, **kwargs)

    def agree(self) -> None:
        """End all ranks if one is about to. Every rank must call this."""
        wishes = collectives.all_gather_object((bool(self._trainer.should_terminate), self.is_early_stop))
        ends, self.is_early_stop = map(any, zip(*wishes, strict=True))
        if ends and not self._trainer.should_terminate:
            self._trainer.terminate()

    def ending(self, epochs_done: int) -> Ending:
        state = self._trainer.state
        is_at_end = epochs_done >= state.max_epochs or state.iteration == getattr(state, "max_iters", None)
        return (
            "interrupted" if self._trainer.should_terminate and not (self.is_early_stop or is_at_end) else "completed"
        )
