"""What a worker's engines get once they are built. Their handler lists stay as they are: bundles slice them by rank."""

import logging
from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine, Events
from monai.engines.workflow import Workflow
from monai.handlers import LogfileHandler, StatsHandler, TensorBoardHandler, ValidationHandler

from monai_ddp_ext import collectives
from monai_ddp_ext.data.cases import Case, listed_cases
from monai_ddp_ext.data.check import warn_of_cases
from monai_ddp_ext.data.sharding import shard_for_training, shard_for_validation, training_shard
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.events import add_first, attached, handlers_by_event
from monai_ddp_ext.handlers import ResilienceHandler
from monai_ddp_ext.handlers.exact_validation import ExactValidation
from monai_ddp_ext.instrument.networks import wrap_networks
from monai_ddp_ext.instrument.run_tags import tag_runs
from monai_ddp_ext.options import Options
from monai_ddp_ext.training.context import WorkerContext

logger = logging.getLogger(__name__)


def instrument_trainer(
    trainer: Workflow,
    context: WorkerContext,
    handlers: Iterable[Any] = (),
    evaluator: Engine | None = None,
    labels: Any = None,
) -> None:
    """Give it and its validators shards, AutoDDP and checkpoints, and attach `handlers`. Every rank must call this.

    `labels` are the values that label files may hold, if they are known.
    """
    _shard(trainer)
    finish_building(trainer, handlers)
    ResilienceHandler(context.state_dir, evaluator).attach(trainer)
    for handler in attached([trainer], ResilienceHandler):  # which may be the app's own
        handler._context = context
    add_first(trainer, Events.STARTED, _start, context.options, labels)


def shard_evaluator(evaluator: Any, in_order: bool = False) -> None:
    """Have each case validated on one rank. Every rank must call this."""
    if not isinstance(evaluator, Workflow) or attached([evaluator], ExactValidation):
        return
    loader = shard_for_validation(evaluator.data_loader, in_order)
    if loader is not evaluator.data_loader:
        state = evaluator.state
        is_cut_short = state.epoch_length < len(evaluator.data_loader)
        state.epoch_length = min(state.epoch_length, len(loader)) if is_cut_short else len(loader)
        evaluator.data_loader = loader
        ExactValidation().attach(evaluator)


def _shard(trainer: Workflow) -> None:
    loader, state = trainer.data_loader, trainer.state
    if training_shard(loader) is None and collectives.size() > 1:  # The config does not show where this loader is made.
        length = len(loader) if state.epoch_length and hasattr(loader, "__len__") else None
        if training_shard(shard_for_training(loader)) is not None and state.epoch_length == length:
            state.epoch_length = len(loader)
    if (shard := training_shard(loader)) is not None:
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: shard.start_epoch(trainer.state.epoch))
    lengths = collectives.all_gather_object(state.epoch_length)
    if 0 in lengths:
        raise UsageError(
            "The training loader is empty: there is no case, or too few for one whole batch. Check the data's "
            "path, such as dataset_dir."
        )
    if None not in lengths:
        state.epoch_length = max(lengths)


def finish_building(engine: Workflow, handlers: Iterable[Any] = ()) -> None:
    for handler in handlers:
        handler.attach(engine)
    if collectives.rank() > 0:  # Rank 0 speaks for all.
        engine.logger.setLevel(logging.WARNING)
        for event, entries in list(handlers_by_event(engine).items()):
            entries[:] = [entry for entry in entries if not _only_reports(entry[0])]
            if not entries:  # Ignite swallows every error if EXCEPTION_RAISED has a list, even an empty one.
                del handlers_by_event(engine)[event]


def _only_reports(handler: Any) -> bool:
    inner = getattr(handler, "__wrapped__", handler)
    owner = getattr(inner, "__self__", inner)
    is_stock = type(owner).__module__.startswith("monai.")  # A bundle's subclass may need every rank.
    return is_stock and isinstance(owner, StatsHandler | TensorBoardHandler | LogfileHandler)


def _start(trainer: Workflow, options: Options, labels: Any) -> None:
    evaluators = [handler.validator for handler in attached([trainer], ValidationHandler) if handler.validator]
    training, validation = _all_cases([trainer]), _all_cases(evaluators)
    if collectives.rank() == 0:
        tag_runs(training, validation, collectives.size(), getattr(trainer.data_loader, "batch_size", None))
        if options.cases != "off":
            warn_of_cases(training, validation, labels)
    for evaluator in collectives.on_every_rank(evaluators):
        shard_evaluator(evaluator)
        if isinstance(evaluator, Workflow):
            finish_building(evaluator)
    if collectives.size() > 1:
        wrap_networks(trainer, evaluators, options.mode)
    if collectives.rank() == 0 and (batch := getattr(trainer.data_loader, "batch_size", None)):
        logger.info(
            "Training on %d worker(s), with a batch size of %d per worker and %d in total.",
            *(collectives.size(), batch, batch * collectives.size()),
        )


def _all_cases(engines: list[Any]) -> list[Case]:
    """Those of all ranks, each once."""
    datasets = (getattr(getattr(engine, "data_loader", None), "dataset", None) for engine in engines)
    shards = collectives.all_gather_object([case for each in datasets for case in listed_cases(each) or ()])
    return list({repr(case): case for shard in shards for case in shard}.values())
