"""The state of a template's optimizers and GradScalers. It hands us neither, so they are found as it uses them."""

import copy
import gc
import logging
import warnings
import weakref
from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monai_ddp_ext import patches

logger = logging.getLogger(__name__)


class Optimizers:
    """Objects are matched with their saved states by the order in which they first appear.

    Args:
        saved: a `state` to load into them.
        continues: whether the template begins at a later epoch than its first.
    """

    def __init__(self, saved: Mapping[str, Any], continues: bool) -> None:
        self._continues = continues
        self._saved = {kind: dict(saved.get(kind, {})) for kind in ("optimizers", "scalers")}
        # Weak, since a template frees its optimizer's memory for the last validation.
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._scalers: list[weakref.ref[Any]] = []
        stock = torch.amp.GradScaler.__init__

        @wraps(stock)
        def init(scaler: Any, *args: Any, **kwargs: Any) -> None:
            stock(scaler, *args, **kwargs)
            self._add_scaler(scaler)

        patches.install("template_optimizer", setattr, torch.amp.GradScaler, "__init__", init)
        patches.install("template_optimizer", register_optimizer_step_pre_hook, self._before_step)

    def state(self) -> dict[str, Any]:
        """A saved state that has not been loaded yet is passed on: a scaler can skip every step of an epoch."""
        state = {kind: dict(waiting) for kind, waiting in self._saved.items()}
        for number, reference in enumerate(self._optimizers):
            if (optimizer := reference()) is not None:
                state["optimizers"][number] = {"layout": _layout(optimizer), "state": optimizer.state_dict()}
        for number, reference in enumerate(self._scalers):
            if (scaler := reference()) is not None:
                state["scalers"][number] = scaler.state_dict()
        return state

    def _add_scaler(self, scaler: Any) -> None:
        if saved := self._saved["scalers"].pop(len(self._scalers), None):  # a disabled one's is empty
            scaler.load_state_dict(saved)
        self._scalers.append(weakref.ref(scaler))

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if any(reference() is optimizer for reference in self._optimizers):
            return
        saved = self._saved["optimizers"].pop(len(self._optimizers), None)
        self._optimizers.append(weakref.ref(optimizer))
        if not self._continues:
            return
        rates = _scheduled_rates(optimizer)
        if saved and saved["layout"] == _layout(optimizer):
            optimizer.load_state_dict(copy.deepcopy(saved["state"]))  # A copy lets go of the mapped file.
        elif saved:
            logger.warning("The saved optimizer is of another class or has other parameters, so this one begins anew.")
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate  # The saved rate is that of the epoch before.


def _layout(optimizer: Optimizer) -> list[Any]:
    shapes = [[list(parameter.shape) for parameter in group["params"]] for group in optimizer.param_groups]
    return [type(optimizer).__name__, shapes]


def _scheduled_rates(optimizer: Optimizer) -> list[Any]:
    """segresnet sets its scheduler's `last_epoch` without a step, and so would train one epoch at the warm-up rate."""
    schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    schedulers = [each for each in schedulers if getattr(each, "optimizer", None) is optimizer]
    if len(schedulers) == 1 and isinstance(schedulers[0], LambdaLR):  # Most others build on the previous rate.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that `get_lr` is called outside a step
            return list(schedulers[0].get_lr())
    return [group["lr"] for group in optimizer.param_groups]
