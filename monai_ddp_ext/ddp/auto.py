"""Mode "auto": our own reducer, driven by real backward passes."""

import functools
import logging
import sys
import weakref
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monai_ddp_ext import patches
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.ddp.agreement import Agreement, Record, clock
from monai_ddp_ext.ddp.analysis.usage import Fact, Step, Trait
from monai_ddp_ext.ddp.backward import conclude
from monai_ddp_ext.ddp.contents import Contents
from monai_ddp_ext.ddp.reducer.coordinator import GroupLink
from monai_ddp_ext.ddp.reducer.reducer import Reducer
from monai_ddp_ext.errors import UsageError

logger = logging.getLogger(__name__)


class Averager(Agreement):
    """Averages at the end of a synchronised backward pass or, failing one, just before the optimizer's step."""

    def __init__(self, contents: Contents, record: Record, link: GroupLink, cap: int) -> None:
        super().__init__(contents, record, link)
        # SyncBatchNorm runs collectives inside backward, which rules out sending buckets early.
        may_overlap = not any(isinstance(layer, nn.SyncBatchNorm) for layer in contents.module.modules())
        self._reducer = Reducer(self.parameters, link, cap, may_overlap) if link.size > 1 else None
        self._never = [sys.maxsize] * len(self.names)
        self._ids = {id(parameter) for parameter in self.parameters}
        self._warned = False
        # Since the optimizer's last step:
        self._forwarded = False
        self._averaged = False
        self._bypassed: set[int] = set()  # the parameters that got a gradient from a pass that bypassed the wrapper
        self._bypassed_at = -1  # by `clock`
        if self._reducer:
            _watched().add(self)

    def forwarded(self, output: Any, synchronised: bool) -> None:
        super().forwarded(output, synchronised)
        self._forwarded |= synchronised

    def started(self) -> None:
        super().started()
        if self._reducer and torch_compat.in_compiled_autograd():
            raise UsageError(
                'AutoDDP\'s mode "auto" does not support compiled autograd, which never says that backward has '
                'ended. Turn it off (torch.compile works without it), or pin mode="default" and set '
                'torch._dynamo.config.optimize_ddp="python_reducer" before wrapping the network.'
            )

    def arrived(self, index: int) -> None:
        self.opened()
        self.thresholds = self._never
        if not (self._reducer and self.plan):
            return
        # A later hook may edit the gradient through .data, which we cannot detect. So wait for the next gradient.
        unfinished = index if _has_other_hooks(self.parameters[index], self.accumulators[index]) else -1
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            awaited = self._reducer.send_complete(self.counts, unfinished)
        if awaited == unfinished:
            self.thresholds = self.always
        elif awaited is not None:
            self.thresholds = self._never.copy()
            self.thresholds[awaited] = self._reducer.expected[awaited] - 1

    def pass_over(self) -> None:
        if self.arrivals and not self.accumulating:
            self._bypassed.update(self.arrivals)
            self._bypassed_at = next(clock)
        super().pass_over()

    def flush(self) -> list[int]:
        return self._reducer.flush(self.counts) if self._reducer else []

    def complete(self, step: Step) -> None:
        self._averaged, self._bypassed = True, set()
        if self._reducer:
            if step.traits & Trait.LATE:
                self._check_order()
            self._reducer.complete(step)
            self.plan = self._reducer.plan
            self.share_buffers()
        if step.traits & Trait.LATE and self.link.rank == 0 and step.any(Fact.FRESH):
            self._warn_once(
                "a worker's gradients were averaged only at the optimizer's step, because its loss did not come from "
                "the wrapped network's output. Clipping or unscaling before that step saw them unaveraged."
            )

    def _check_order(self) -> None:
        """A rank that averages only at the optimizer's step may have launched collectives since its backward pass."""
        counts = self.link.control.all_gather(np.array([torch_compat.collectives_launched(self.link.group)], np.int64))
        if counts.min() != counts.max():
            raise UsageError(
                f"The loss of one worker did not come from the output of {self.record.network}, and that worker called "
                "a collective before optimizer.step(), while the others were still averaging gradients. Make every "
                "worker's loss depend on the output: in place of a constant, use `output.sum() * 0`."
            )

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return any(id(parameter) in self._ids for group in optimizer.param_groups for parameter in group["params"])

    def catch_up(self) -> bool:
        """Start a late pass if backward never reached this rank's network (a constant loss): other ranks may wait."""
        is_local = self._has_local_gradients()
        if self._forwarded and (is_local or not self._averaged):
            self.forget_failed_pass()
            self.started()
            self.synchronised = self.reached = True
            self.traits |= Trait.LATE
            return True
        if is_local:
            self.traits |= Trait.SUSPECT
            self._warn_once("this step's gradients are not averaged. Call the wrapped network, not its .module.")
        return False

    def _has_local_gradients(self) -> bool:
        """A pass that bypassed this wrapper may have gone through another one around the same parameters."""
        local = {id(self.parameters[index]) for index in self._bypassed}
        for other in self.link.coordinator.networks.values() if local else ():
            if isinstance(other, Agreement) and other.averaged_at > self._bypassed_at:
                local.difference_update(map(id, other.parameters))
        return bool(local)

    def stepped(self) -> None:
        self._forwarded = self._averaged = self.output_hidden = False
        self._bypassed.clear()
        self.traits |= Trait.STEPPED

    def _warn_once(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("AutoDDP: in %s, %s", self.record.network, text)


def _has_other_hooks(parameter: nn.Parameter, accumulator: Node) -> bool:
    """Whether anyone else's hook runs when this parameter has its gradient."""
    # A node's hooks can be listed only through a handle, so register a temporary one.
    with accumulator.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1 or len(parameter._post_accumulate_grad_hooks) > 1


@functools.cache
def _watched() -> "weakref.WeakSet[Averager]":
    patches.install("average_before_step", register_optimizer_step_pre_hook, torch.compiler.disable(_before_step))
    return weakref.WeakSet()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    owners = [averager for averager in _watched() if averager.is_trained_by(optimizer)]
    # With a closure, the step's passes are still to come.
    if not any(callable(argument) for argument in (*args, *kwargs.values())):
        conclude([averager for averager in owners if averager.catch_up()])
    for averager in owners:
        averager.stepped()
