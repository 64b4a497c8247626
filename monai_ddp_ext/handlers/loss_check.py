"""Naming the case whose loss is not finite, in the step in which that happens."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines.utils import IterationEvents
from monai.engines.workflow import Workflow

from monai_ddp_ext import collectives, notices
from monai_ddp_ext.data import skipping
from monai_ddp_ext.data.failing.examine import report_case
from monai_ddp_ext.data.failing.non_finite import CAUSE, holding_non_finite
from monai_ddp_ext.data.failing.step import Member, members
from monai_ddp_ext.diagnose.job.bad_cases import BadCase
from monai_ddp_ext.events import add_first
from monai_ddp_ext.training.nan import NanCheck, loss_is_finite

logger = logging.getLogger(__name__)


class NonFiniteLoss(FloatingPointError):
    is_named = True  # So the worker need not search its cases for the cause.


class LossCheck:
    """A step whose loss is not finite ends nothing by itself: under mixed precision that is an ordinary overflow."""

    def __init__(self, nan: Callable[[], NanCheck]) -> None:
        self._nan = nan
        self._prediction: Any = None
        self._warned: set[str] = set()
        self._has_harmed = False

    def attach(self, trainer: Engine) -> None:
        if isinstance(trainer, Workflow):  # A plain Ignite engine has no such event.
            add_first(trainer, IterationEvents.LOSS_COMPLETED, self._keep_prediction)
        add_first(trainer, Events.ITERATION_COMPLETED, self._check)

    def _keep_prediction(self, trainer: Engine) -> None:
        """Post-processing is about to replace it."""
        self._prediction = trainer.state.output.get("pred") if isinstance(trainer.state.output, dict) else None

    def _check(self, trainer: Engine) -> None:
        prediction, self._prediction = self._prediction, None
        if self._has_harmed or loss_is_finite(trainer.state.output, may_wait=False):
            return
        batch = members(trainer.state.batch)
        cases = [case for member in batch if (case := holding_non_finite(member.case, member.tensors))]
        # Only rank 0's buffers are kept.
        harm = self._nan().bad_weights(with_buffers=collectives.rank() == 0)
        if harm and not cases:
            cases = _with_own_non_finite_loss(trainer, prediction, batch)
        if cases and (harm or (skipping.is_on() and all(case.files for case in cases))):
            for case in cases:
                report_case(case)
            then = f", and now {harm}" if harm else ""
            raise NonFiniteLoss(f"Non-finite loss on {cases[0].file} in epoch {trainer.state.epoch}{then}.")
        if harm and batch:
            self._has_harmed = True
            files = ", ".join(dict.fromkeys(member.case.file() for member in batch[:4]))
            notices.send(first_nan=f"The loss was first not finite on {files}, whose values are all finite.")
        has_scaler = getattr(getattr(trainer, "scaler", None), "is_enabled", bool)()
        for case in cases:
            if case.file not in self._warned:
                self._warned.add(case.file)
                # Accumulated gradients bring it to the weights later. A GradScaler skips the step.
                notices.warn(logger, f"Case {case}.", **({} if has_scaler else {"suspect": asdict(case)}))


def _with_own_non_finite_loss(trainer: Engine, prediction: Any, batch: list[Member]) -> list[BadCase]:
    """Those for which the loss function turns a finite prediction into NaN, as some do for an empty label."""
    if not (isinstance(prediction, torch.Tensor) and prediction.isfinite().all()):
        return []
    with suppress(Exception), torch.no_grad():
        return [
            member.case.bad(CAUSE, f"{type(trainer.loss_function).__name__} is not finite for its label", "label")
            for member in batch
            if not trainer.loss_function(prediction[member.rows], member.tensors["label"].to(prediction.device))
            .isfinite()
            .all()
        ]
    return []
