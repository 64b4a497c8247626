"""Under `memory=split`: a `SupervisedTrainer`'s step that takes its batch in parts, and adds up their gradients."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from monai.data import MetaTensor
from monai.engines import SupervisedTrainer
from monai.engines.utils import IterationEvents
from monai.utils.enums import CommonKeys as Keys
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import collectives
from monai_ddp_ext.memory.worker import current
from monai_ddp_ext.memory.worker.tensors import map_tensors, tensors_in

logger = logging.getLogger(__name__)


class _Batch(NamedTuple):
    inputs: Any
    targets: Any
    args: Any = ()
    kwargs: Any = None


def splittable_samples(trainer: Any) -> int:
    """How many samples the running forward pass has, or 1 if this trainer's batches cannot be split."""
    output = trainer.state.output
    if not (_is_stock(trainer) and isinstance(output, dict)):
        return 1
    return _samples(_Batch(output.get(Keys.IMAGE), output.get(Keys.LABEL)))


@contextmanager
def split_batches(trainer: Any, samples: int) -> Iterator[None]:
    if not _is_stock(trainer):
        yield
        return
    step, stock = _SplitStep(samples), trainer._process_function
    # A plain function, since MONAI's seeding goes through the attributes of an object.
    vars(trainer)["_iteration"] = ours = lambda engine, batch: step(engine, batch)  # which DeepEdit's step calls
    if getattr(stock, "__func__", None) is SupervisedTrainer._iteration:
        trainer._process_function = ours
    try:
        yield
    finally:
        del vars(trainer)["_iteration"]
        trainer._process_function = stock


def _is_stock(trainer: Any) -> bool:
    is_compiled = vars(trainer).get("compile")
    return getattr(type(trainer), "_iteration", None) is SupervisedTrainer._iteration and not is_compiled


def _samples(batch: _Batch) -> int:
    if not (isinstance(batch.inputs, torch.Tensor) and batch.inputs.ndim):
        return 1
    count = len(batch.inputs)
    return count if all(each.shape[:1] == (count,) for each in tensors_in(batch.targets)) else 1


def _rows(held: Any, count: int, rows: slice) -> Any:
    """Without MONAI's metadata, which is not always fit to be divided."""

    def take(tensor: torch.Tensor) -> torch.Tensor:
        plain = tensor.as_tensor() if isinstance(tensor, MetaTensor) else tensor
        return plain[rows] if plain.shape[:1] == (count,) else tensor

    return map_tensors(take, held)


class _SplitStep:
    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._loss_is_sum: bool | None = None

    def __call__(self, engine: Any, data: Any) -> dict[str, Any]:
        batch = _Batch(*engine.prepare_batch(data, engine.state.device, engine.non_blocking, **engine.to_kwargs))
        count, parts = _samples(batch), [batch]
        if count > self._samples:
            parts = [_rows(batch, count, slice(at, at + self._samples)) for at in range(0, count, self._samples)]
        engine.network.train()
        if self._loss_is_sum is None and len(parts) > 1:
            self._examine(engine, parts)

        every, is_first, is_last = _accumulation(engine)
        if is_first:
            engine.optimizer.zero_grad(set_to_none=engine.optim_set_to_none)
        scaler = engine.scaler if engine.amp else None
        predictions, losses = [], []
        for part in parts:
            weight = 1 if self._loss_is_sum or len(parts) == 1 else len(part.inputs) / count
            with _synchronising(engine.network, part is parts[-1]):
                output = engine.state.output = {Keys.IMAGE: part.inputs, Keys.LABEL: part.targets}
                with _autocast(engine):
                    output[Keys.PRED] = _predict(engine, part)
                    engine.fire_event(IterationEvents.FORWARD_COMPLETED)
                    output[Keys.LOSS] = engine.loss_function(output[Keys.PRED], part.targets).mean()
                    engine.fire_event(IterationEvents.LOSS_COMPLETED)
                loss = engine.state.output[Keys.LOSS] * weight
                (scaler.scale(loss / every) if scaler else loss / every).backward()
            predictions.append(map_tensors(torch.Tensor.detach, engine.state.output[Keys.PRED]))
            losses.append(loss.detach())

        whole = {Keys.IMAGE: batch.inputs, Keys.LABEL: batch.targets, Keys.LOSS: sum(losses[1:], losses[0])}
        engine.state.output |= whole | {Keys.PRED: _joined(predictions, batch.inputs)}
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        if is_last and scaler:
            scaler.step(engine.optimizer)
            scaler.update()
        elif is_last:
            engine.optimizer.step()
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def _examine(self, engine: Any, parts: list[_Batch]) -> None:
        """Find out whether the loss is a mean or a sum over the samples, and say what a split changes."""
        each, both = _losses_of_two_samples(engine, parts)
        as_mean, as_sum = abs(sum(each) / 2 - both), abs(sum(each) - both)
        modules = engine.loss_function.modules() if isinstance(engine.loss_function, torch.nn.Module) else ()
        is_over_batch = min(as_mean, as_sum) > 1e-4 * abs(both) or any(vars(one).get("batch") for one in modules)
        if as_mean != as_sum and math.isfinite(both):  # With a loss of zero or NaN, the next step is tried.
            self._loss_is_sum = as_sum < as_mean
        layers = {type(layer).__name__ for layer in engine.network.modules()}
        reasons = [
            *["BatchNorm takes its statistics from each part"] * any("BatchNorm" in name for name in layers),
            *["the loss is over the whole batch, and is now taken over each part"] * is_over_batch,
            *["dropout draws other units"] * any(vars(layer).get("p") for layer in _dropouts(engine.network)),
        ]
        text = f"This changes the result: {'; '.join(reasons)}." if reasons else "The result is the same, to rounding."
        if collectives.rank() == 0 and current.changes.get("split") != text:
            current.note({"split": text})
            logger.warning("Each batch is split into parts of %d. %s", self._samples, text)


def _dropouts(network: torch.nn.Module) -> list[torch.nn.Module]:
    return [layer for layer in network.modules() if "Dropout" in type(layer).__name__]


@torch.no_grad()
def _losses_of_two_samples(engine: Any, parts: list[_Batch]) -> tuple[list[float], float]:
    """Each alone, and both together. It leaves no trace in the buffers or the random generators."""
    parts = parts[: 2 if len(parts[0].inputs) == 1 else 1]
    buffers = [(buffer, buffer.clone()) for buffer in engine.network.buffers()]
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []), _autocast(engine):
        pair = _joined([(_predict(engine, part), part.targets) for part in parts], None)
        count = sum(len(part.inputs) for part in parts)
        chosen = (_rows(pair, count, rows) for rows in (slice(0, 1), slice(1, 2), slice(0, 2)))
        *each, both = (float(engine.loss_function(*rows).mean()) for rows in chosen)
    for buffer, before in buffers:
        buffer.copy_(before)
    return each, both


def _predict(engine: Any, part: _Batch) -> Any:
    return engine.inferer(part.inputs, engine.network, *part.args, **(part.kwargs or {}))


def _joined(parts: list[Any], inputs: Any) -> Any:
    """One prediction for the whole batch, with its image's metadata, as the network would have given it."""

    def join(*tensors: torch.Tensor) -> torch.Tensor:
        whole = torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors).mean(dtype=torch.float32)
        return MetaTensor(whole).copy_meta_from(inputs) if isinstance(inputs, MetaTensor) and whole.ndim else whole

    return parts[0] if len(parts) == 1 else map_tensors(join, *parts)


def _accumulation(engine: Any) -> tuple[int, bool, bool]:
    """The trainer's own `accumulation_steps`, and whether this step is the first and the last of them."""
    every, length = getattr(engine, "accumulation_steps", 1), engine.state.epoch_length
    step = (engine.state.iteration - 1) % length if length else engine.state.iteration - 1
    return every, step % every == 0, (step + 1) % every == 0 or step + 1 == length


def _autocast(engine: Any) -> AbstractContextManager[Any]:
    return torch.autocast("cuda", **engine.amp_kwargs) if engine.amp and engine.scaler else nullcontext()


def _synchronising(network: Any, is_last: bool) -> AbstractContextManager[Any]:
    """Averaging after each part would be right too, only slower. A static graph fails under `no_sync`."""
    waits = isinstance(network, DistributedDataParallel) and not (is_last or network.static_graph)
    return network.no_sync() if waits else nullcontext()
