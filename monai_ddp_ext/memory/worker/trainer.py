"""Applying the GPU's remedies to a trainer, and telling the supervisor what it needs to choose the next one."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import Evaluator

from monai_ddp_ext import collectives, notices
from monai_ddp_ext.data.failing.frames import calls, methods_of
from monai_ddp_ext.events import add_first
from monai_ddp_ext.memory.remedies import Remedies
from monai_ddp_ext.memory.worker import current
from monai_ddp_ext.memory.worker.activations import ActivationsInRam
from monai_ddp_ext.memory.worker.split import split_batches, splittable_samples
from monai_ddp_ext.memory.worker.validation import is_sliding, smaller_validations, windows_of

logger = logging.getLogger(__name__)

_STEPS_TIMED = 8


@contextmanager
def in_less_memory(engines: list[Engine], model: str) -> Iterator[None]:
    """For one run of the first engine. Every rank must enter it. `model` is rank 0's checksum of what is trained."""
    if current.spec is None:
        yield
        return
    trainer, remedies = engines[0], _agree(model)
    workers = (getattr(getattr(each, "data_loader", each.state.dataloader), "num_workers", 0) for each in engines)
    notices.send(memory_facts={"loader_workers": max(workers)})
    with ExitStack() as stack:
        activations = ActivationsInRam() if remedies.activations_in_ram else None
        if activations:
            stack.enter_context(activations)
        if remedies.samples:
            stack.enter_context(split_batches(trainer, remedies.samples))
        if remedies.windows or remedies.validate_on_cpu:
            stack.enter_context(smaller_validations())
        timer = _StepTimer(activations)
        stack.enter_context(trainer.add_event_handler(Events.GET_BATCH_STARTED, timer.start))
        stack.enter_context(add_first(trainer, Events.ITERATION_COMPLETED, timer.end))
        try:
            yield
        except Exception as error:
            with suppress(Exception):  # The error itself must not be buried under one of ours.
                notices.send(memory_failure=_where(trainer, error, timer.is_running))
            raise


def _agree(model: str) -> Remedies:
    """Rank 0's remedies. Nodes that share no folder may remember different ones."""
    assert current.spec
    spec, own = current.spec, current.spec.remedies
    if spec.model not in (None, model):  # The allocator has started, and the caches are full.
        kept = Remedies(expandable_segments=own.expandable_segments, no_gpu_cache=own.no_gpu_cache)
        own = own.with_gpu_of(kept)
    told = collectives.all_gather_object((own, current.changes.get("cache")), collectives.host_group())
    remedies = own.with_gpu_of(told[0][0])
    current.spec = replace(spec, remedies=remedies)
    if collectives.rank() == 0:
        is_remembered = spec.model == model
        used = remedies if spec.model in (None, model) else Remedies()
        notices.send(memory_trainer={"model": model, "remedies": asdict(used)})
        current.note(dict.fromkeys(spec.remedies.sentences().keys() - remedies.sentences().keys(), ""))
        if is_remembered and (said := remedies.of_gpu().sentences()):
            logger.warning(
                "This model ran out of GPU memory before, so it starts as it ended. %s", " ".join(said.values())
            )
        if "cache" not in current.changes and (text := next(filter(None, (cache for _, cache in told)), None)):
            current.note({"cache": text})
            logger.warning("%s", text)
    return remedies


def _where(trainer: Engine, error: Exception, is_in_step: bool) -> dict[str, Any]:
    evaluator = next((call["self"] for call in methods_of(Evaluator, calls(error))), None)
    if evaluator is None:
        return {"phase": "train", "samples": splittable_samples(trainer)} if is_in_step else {"phase": "handler"}
    return {"phase": "validate", "windows": windows_of(evaluator), "is_sliding": is_sliding(evaluator)}


class _StepTimer:
    """Times the first steps, with their wait for data, so that a remedy's cost can be told."""

    def __init__(self, activations: ActivationsInRam | None) -> None:
        self._activations = activations
        self._began, self._is_done, self.is_running = 0.0, collectives.rank() > 0, False
        self._seconds: list[float] = []

    def start(self) -> None:
        self._began, self.is_running = time.perf_counter(), True

    def end(self, trainer: Engine) -> None:
        self.is_running = False
        if self._is_done:
            return
        self._seconds.append(time.perf_counter() - self._began)
        state = trainer.state
        is_last = state.epoch_length and state.iteration % state.epoch_length == 0
        if len(self._seconds) == _STEPS_TIMED or (
            is_last and (len(self._seconds) > 2 or state.epoch == state.max_epochs)
        ):
            self._is_done = True
            self._tell(statistics.median_low(self._seconds))

    def _tell(self, seconds: float) -> None:
        notices.send(step_seconds=seconds)
        in_use = {name for name, text in current.changes.items() if text}
        if not (current.spec and in_use - {"windows", "validate_on_cpu", "validation_time"}):
            return
        text = f"A training step now takes {seconds:.3g} s"
        if before := current.spec.step_seconds:
            text += f", and took {before:.3g} s before"
        if self._activations:
            text += f"; copying activations is {self._activations.seconds / sum(self._seconds):.0%} of that"
        current.note({"step_time": f"{text}."})
        logger.warning("%s.", text)
