"""What only an engine can tell the status: the loss, the score, and where the backward pass lies in a step."""

from collections.abc import Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines.utils import IterationEvents
from monai.engines.workflow import Workflow

from monai_ddp_ext import collectives
from monai_ddp_ext.status import progress


def attach_progress(trainer: Engine, evaluators: list[Engine]) -> None:
    if collectives.size() > 1 and isinstance(trainer, Workflow):  # A plain Ignite engine has no such events.
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, lambda: progress.before_backward())
        trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, lambda: progress.after_backward())
    for evaluator in evaluators[:1]:
        evaluator.add_event_handler(Events.COMPLETED, _after_validation, trainer)


def _after_validation(evaluator: Engine, trainer: Engine) -> None:
    if trainer.state.iteration:  # Before the first step, it may be another model that is scored.
        send_score(evaluator)


def send_score(evaluator: Engine) -> None:
    metrics, is_better = evaluator.state.metrics, getattr(evaluator, "metric_cmp_fn", None)
    name = getattr(evaluator.state, "key_metric_name", None) or next(iter(metrics), None)
    if name in metrics:
        progress.score(str(name), metrics[name], lower_is_better=bool(is_better and is_better(0.25, 0.75)))


def loss_in(output: Any, may_wait: bool) -> float | None:
    """None if a step's output has none, or if reading it means waiting for a GPU and that is not allowed."""
    if isinstance(output, list) and output:
        output = output[0]
    if isinstance(output, Mapping):
        output = output.get("loss", next((value for key, value in output.items() if "loss" in str(key)), None))
    if isinstance(output, torch.Tensor) and output.numel() == 1 and (may_wait or output.is_cpu):
        output = output.item()
    return output if isinstance(output, float) else None
