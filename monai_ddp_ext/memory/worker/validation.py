"""Validating in less GPU memory, with the same scores."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from monai.engines import Evaluator, SupervisedEvaluator
from monai.engines.utils import IterationEvents
from monai.engines.workflow import Workflow
from monai.inferers import SlidingWindowInferer
from monai.networks.utils import train_mode
from torch.overrides import TorchFunctionMode

from monai_ddp_ext import collectives, patches
from monai_ddp_ext.events import add_first
from monai_ddp_ext.memory.worker import current
from monai_ddp_ext.memory.worker.tensors import map_tensors

logger = logging.getLogger(__name__)


def is_sliding(evaluator: Evaluator) -> bool:
    return isinstance(getattr(evaluator, "inferer", None), SlidingWindowInferer)


def windows_of(evaluator: Any) -> int:
    """Its `sw_batch_size`, or 1 if the windows of a batch act on each other, through BatchNorm's statistics."""
    network = getattr(evaluator, "network", None)
    layers = network.modules() if isinstance(network, torch.nn.Module) else ()
    mixes = any(
        evaluator.mode is train_mode or layer.running_mean is None
        for layer in layers
        if "BatchNorm" in type(layer).__name__ and hasattr(layer, "running_mean")
    )
    return int(evaluator.inferer.sw_batch_size) if is_sliding(evaluator) and not mixes else 1


@contextmanager
def smaller_validations() -> Iterator[None]:
    """For every evaluator that runs meanwhile: a handler of the user's own may call one that we do not know.

    Not `Evaluator.run`: a handler that has wrapped an evaluator's `run` holds the stock method.
    """
    stock = Workflow.run

    @wraps(stock)
    def run(evaluator: Workflow, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(evaluator, Evaluator):
            return stock(evaluator, *args, **kwargs)
        began = time.monotonic()
        with ExitStack() as undo:
            _shrink(evaluator, undo)
            result = stock(evaluator, *args, **kwargs)
        if collectives.rank() == 0 and "validation_time" not in current.changes:
            current.note({"validation_time": (text := f"A validation now takes {time.monotonic() - began:.3g} s.")})
            logger.warning("%s", text)
        return result

    patches.install("smaller_validation", setattr, Workflow, "run", run)
    try:
        yield
    finally:
        patches.install("smaller_validation", setattr, Workflow, "run", stock)


def _shrink(evaluator: Any, undo: ExitStack) -> None:
    remedies = current.remedies()

    def change(name: str, value: Any) -> None:
        undo.callback(setattr, evaluator, name, getattr(evaluator, name))
        setattr(evaluator, name, value)

    if is_sliding(evaluator):
        change("inferer", inferer := copy.copy(evaluator.inferer))  # The trainer may have the same one.
        if remedies.windows and windows_of(evaluator) > remedies.windows:
            inferer.sw_batch_size = remedies.windows
        # Another step function may compute with the prediction on the GPU.
        is_stock = getattr(evaluator._process_function, "__func__", None) is SupervisedEvaluator._iteration
        if remedies.validate_on_cpu and is_stock:
            inferer.device, inferer.sw_device = torch.device("cpu"), inferer.sw_device or evaluator.state.device
            change("prepare_batch", partial(_prepare_on_cpu, evaluator.prepare_batch))
    if remedies.validate_on_cpu:
        staying = undo.enter_context(ExitStack())
        event = IterationEvents.MODEL_COMPLETED
        undo.enter_context(add_first(evaluator, event, _go_to_cpu, staying))
        undo.enter_context(evaluator.add_event_handler(event, lambda: staying.close()))


def _prepare_on_cpu(prepare: Callable[..., Any], batch: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    """The image and the label. Any further arguments go to the network as they are, so they belong on the GPU."""
    prepared = prepare(batch, torch.device("cpu"), False, *args[1:], **kwargs)
    return *prepared[:2], *map_tensors(lambda tensor: tensor.to(device), prepared[2:])


def _go_to_cpu(evaluator: Evaluator, staying: ExitStack) -> None:
    state = evaluator.state
    state.output, state.batch = map_tensors(lambda tensor: tensor.cpu(), (state.output, state.batch))
    staying.enter_context(_StayOnCpu())


class _StayOnCpu(TorchFunctionMode):
    """Post-processing often begins by moving the prediction to the GPU, as in MONAI Label's sample apps."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].cpu()
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], torch.device | str | int):
            args = (args[0], "cpu", *args[2:])
        return func(*args, **kwargs)
