"""An evaluator's key metric, for all cases and for each; and a validation that nothing else sees."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch.utils.data import SequentialSampler

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.best_model import savers_of
from monai_ddp_ext.data.cases import contents, listed_cases
from monai_ddp_ext.events import handlers_by_event
from monai_ddp_ext.handlers import MLFlowHandler, StoreRepairHandler
from monai_ddp_ext.handlers.exact_validation import run_without_cases
from monai_ddp_ext.publishing.names import case_file

# Handlers of other events, such as post-processing and DeepEdit's clicks, are part of computing a step.
_OBSERVED = (
    *(Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.COMPLETED),
    *(Events.TERMINATE, Events.EXCEPTION_RAISED),
)


@dataclass(frozen=True)
class Score:
    value: float | None = None
    """None if the evaluator has no key metric that is one number."""
    by_file: dict[str, float | None] = field(default_factory=dict)


class Scorer:
    """Make it on every rank that has the evaluator. `is_shared` says whether all have it."""

    def __init__(self, evaluator: Engine, is_shared: bool) -> None:
        self.evaluator, self.is_shared = evaluator, is_shared
        self.metric: str | None = getattr(evaluator.state, "key_metric_name", None)
        self._seen: list[str | None] = []
        evaluator.add_event_handler(Events.EPOCH_STARTED, self._forget_files)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._note_files)

    def gather(self, value: Any) -> list[Any]:
        return collectives.all_gather_object(value) if self.is_shared else [value]

    def lower_is_better(self) -> bool:
        """By the evaluator's `metric_cmp_fn`, or by a saver's `key_metric_negative_sign`."""
        for saver in savers_of([self.evaluator]):
            with suppress(Exception):  # It scores something else.
                if saver.score_function(_engine_with(self.metric, 1.0)) > saver.score_function(
                    _engine_with(self.metric, 2.0)
                ):
                    return True
        is_better = getattr(self.evaluator, "metric_cmp_fn", None)
        return bool(is_better and is_better(0.25, 0.75) and not is_better(0.75, 0.25))

    def latest(self) -> Score:
        """Of the validation that has just ended. A collective."""
        state = self.evaluator.state
        own = self._seen if None not in self._seen else files_in_order(self.evaluator)
        files = [file for shard in self.gather(own) for file in shard]
        value = state.metrics.get(self.metric)
        try:
            value = float(value)
        except (TypeError, ValueError, RuntimeError):
            value = None
        return Score(value, _by_file(files, getattr(state, "metric_details", {}).get(self.metric)))

    def score_unseen(self) -> Score:
        """Validate the network as it is now. Only the metrics and the step's own handlers take part. A collective."""
        with _hidden(self.evaluator):
            if self.evaluator.state.epoch_length == 0:
                run_without_cases(self.evaluator, 1)
            else:
                type(self.evaluator).run(self.evaluator)  # not the instance's, which MLFlowHandler wraps
            return self.latest()

    def _forget_files(self) -> None:
        self._seen = []

    def _note_files(self) -> None:
        batch = self.evaluator.state.batch
        for item in batch if isinstance(batch, list) else [batch]:
            image = item.get("image") if isinstance(item, Mapping) else None
            names = getattr(image, "meta", {}).get("filename_or_obj")
            self._seen += [str(name) for name in names] if isinstance(names, list) else [names and str(names)]


def files_in_order(engine: Engine) -> list[str]:
    """This rank's cases, as its loader draws them. Empty if that is at random."""
    loader = getattr(engine, "data_loader", None)
    cases, sampler = listed_cases(getattr(loader, "dataset", loader)), getattr(loader, "sampler", None)
    if not cases or not isinstance(sampler, list | SequentialSampler):
        return []
    return [case_file(cases[index]) for index in sampler if index < len(cases)]


def files_of(engine: Engine) -> list[str]:
    """The cases of this rank's dataset."""
    loader = getattr(engine, "data_loader", None)
    return [case_file(case) for case in contents(getattr(loader, "dataset", loader)) if case]


def _by_file(files: list[str], details: Any) -> dict[str, float | None]:
    """MONAI keeps a row for each sample, rank after rank, with a column for each class."""
    if not isinstance(details, torch.Tensor) or details.ndim not in (1, 2) or len(details) != len(files):
        return {}
    rows = defaultdict(list)
    for file, row in zip(files, details.detach().cpu().double(), strict=True):
        rows[file].append(row.flatten())
    means = {file: float(torch.cat(each).nanmean()) for file, each in rows.items()}
    return {file: mean if math.isfinite(mean) else None for file, mean in means.items()}


def _engine_with(metric: str | None, value: float) -> Any:
    return SimpleNamespace(state=SimpleNamespace(key_metric_name=metric, metrics={metric: value}))


@contextmanager
def _hidden(evaluator: Engine) -> Iterator[None]:
    table, state, loader = handlers_by_event(evaluator), evaluator.state, evaluator.data_loader
    everyone = {event: table.pop(event) for event in _OBSERVED if event in table}
    for event, entries in everyone.items():
        # Not an empty list: Ignite swallows every error if EXCEPTION_RAISED has one.
        if needed := [entry for entry in entries if _is_needed(entry[0])]:
            table[event] = needed
    evaluator.state = copy.copy(state)
    vars(evaluator.state).update(metrics={}, metric_details={}, times=dict(state.times))
    if getattr(loader, "persistent_workers", False):  # They would carry this pass's random generators on.
        evaluator.data_loader = copy.copy(loader)
    try:
        yield
    finally:
        evaluator.state, evaluator.data_loader = state, loader
        for event in _OBSERVED:
            table.pop(event, None)
        table.update(everyone)


def _is_needed(handler: Any) -> bool:
    """The metrics, and our own seeding, heartbeats and sharing of buffers."""
    # A filtered event wraps its handler. A metric's method is decorated, and so has `__wrapped__` too.
    inner = handler if inspect.ismethod(handler) else getattr(handler, "__wrapped__", handler)
    inner = inner.func if isinstance(inner, partial) else inner
    owner = getattr(inner, "__self__", inner)
    if isinstance(owner, Metric | Scorer):
        return True
    module = str(getattr(owner, "__module__", ""))
    is_ours = module.startswith("monai_ddp_ext.") and not module.startswith(("monai_ddp_ext.label", __package__))
    return is_ours and not isinstance(owner, MLFlowHandler | StoreRepairHandler)
