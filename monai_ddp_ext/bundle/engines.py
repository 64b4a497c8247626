"""What a bundle's config calls, in a worker, on the engines and handlers that it has built."""

from collections.abc import Callable
from functools import cache
from typing import Any

from monai.engines.workflow import Workflow

from monai_ddp_ext import collectives
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers import MLFlowHandler
from monai_ddp_ext.instrument.engines import finish_building, instrument_trainer, shard_evaluator
from monai_ddp_ext.instrument.evaluation import instrument_evaluation
from monai_ddp_ext.options import StorePolicy
from monai_ddp_ext.tracking.prepare import prepare_store
from monai_ddp_ext.training.context import WorkerContext

_prepared = cache(prepare_store)
contexts: list[WorkerContext] = []  # The config holds only an index, since MONAI writes it out as JSON.
on_trainer: list[Callable[[Workflow, WorkerContext], None]] = []


def protect_trainer(trainer: Any, handlers: list[Any], context: int) -> Any:
    if not isinstance(trainer, Workflow):
        raise UsageError(
            f"The bundle's trainer is a {type(trainer).__name__}, not a MONAI engine. Start it with `monai-ddp run`."
        )
    instrument_trainer(trainer, contexts[context], handlers)
    for add_to in on_trainer:
        add_to(trainer, contexts[context])
    return trainer


def protect_evaluator(evaluator: Any, handlers: list[Any], is_validator: bool) -> Any:
    """A validator is sharded when its trainer starts, since only then is it known whether every rank runs it."""
    if isinstance(evaluator, Workflow):
        if not is_validator:
            shard_evaluator(evaluator)
        finish_building(evaluator, handlers)
    return evaluator


def protect_evaluation(evaluator: Any, handlers: list[Any], context: int) -> Any:
    if not isinstance(evaluator, Workflow):
        raise UsageError(
            f"The bundle's evaluator is a {type(evaluator).__name__}, not a MONAI engine. Use `monai-ddp run`."
        )
    instrument_evaluation(evaluator, contexts[context], handlers)
    return evaluator


def prepare_tracking(handler: MLFlowHandler, policy: StorePolicy) -> MLFlowHandler:
    if collectives.rank() == 0:
        handler.tracking_uri = _prepared(handler.tracking_uri, policy)
    return handler
