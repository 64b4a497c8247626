"""What a bundle's engines get once they are built. Their handler lists stay as they are: bundles slice them by rank."""

import logging
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from ignite.engine import Engine, Events
from ignite.handlers import TerminateOnNan
from monai.engines.workflow import Workflow
from monai.handlers import LogfileHandler, StatsHandler, TensorBoardHandler, ValidationHandler

from monai_ddp_ext import collectives
from monai_ddp_ext.bundle.networks import wrap_networks
from monai_ddp_ext.bundle.receipt import note_trained
from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.data.cases import contents
from monai_ddp_ext.data.sharding import shard_for_training, shard_for_validation, training_shard
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.events import add_first, attached, handlers_by_event
from monai_ddp_ext.handlers import MLFlowHandler, ResilienceHandler
from monai_ddp_ext.handlers.exact_validation import ExactValidation
from monai_ddp_ext.launch import attempt, heartbeat
from monai_ddp_ext.options import Mode, Options, Resume, StorePolicy
from monai_ddp_ext.tracking.prepare import prepare_store
from monai_ddp_ext.training.continuation import continue_or_clear

logger = logging.getLogger(__name__)

_prepared = cache(prepare_store)


def protect_trainer(
    trainer: Any, handlers: list[Any], identity: int, mode: Mode, resume: Resume, folder: str, bundle: str
) -> Any:
    """`identity` stands for the config. The paths of the state `folder` and the `bundle` are in hexadecimal."""
    if not isinstance(trainer, Workflow):
        raise UsageError(
            f"The bundle's trainer is a {type(trainer).__name__}, not a MONAI engine. Start it with `monai-ddp run`."
        )
    state_dir, root = (Path(os.fsdecode(bytes.fromhex(path))) for path in (folder, bundle))
    _shard(trainer)
    _finish_building(trainer, handlers)
    _continue_or_clear(trainer, state_dir, root / "cache", identity, resume)
    for own in attached([trainer], ResilienceHandler):
        own._checkpoints = Checkpoints(state_dir)  # Only there do we know whether the config has changed.
    ResilienceHandler(state_dir).attach(trainer)
    add_first(trainer, Events.STARTED, _start, mode)
    add_first(trainer, Events.COMPLETED, _refuse_nan_stop)
    trainer.add_event_handler(Events.COMPLETED, _end, state_dir)
    return trainer


def protect_evaluator(evaluator: Any, handlers: list[Any]) -> Any:
    if not isinstance(evaluator, Workflow) or hasattr(evaluator, "_ddp_ext_protected"):
        return evaluator
    evaluator._ddp_ext_protected = True
    loader = shard_for_validation(evaluator.data_loader)
    if loader is not evaluator.data_loader:
        state = evaluator.state
        is_cut_short = state.epoch_length < len(evaluator.data_loader)
        state.epoch_length = min(state.epoch_length, len(loader)) if is_cut_short else len(loader)
        evaluator.data_loader = loader
        ExactValidation().attach(evaluator)
    _finish_building(evaluator, handlers)
    return evaluator


def prepare_tracking(handler: MLFlowHandler, policy: StorePolicy) -> MLFlowHandler:
    if collectives.rank() == 0:
        handler.tracking_uri = _prepared(handler.tracking_uri, policy)
    return handler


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
            "The training loader is empty: the config finds no case, or too few for one whole batch. Check the data's "
            "path, such as dataset_dir."
        )
    if None not in lengths:
        state.epoch_length = max(lengths)


def _finish_building(engine: Workflow, handlers: list[Any]) -> None:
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


def _validators(trainer: Engine) -> list[Any]:
    return [handler.validator for handler in attached([trainer], ValidationHandler) if handler.validator]


def _continue_or_clear(trainer: Workflow, folder: Path, unpacked: Path, identity: int, resume: Resume) -> None:
    """In a worker, since only evaluating the config tells which cases it trains on."""
    loaders = [engine.data_loader for engine in (trainer, *_validators(trainer))]
    held = collectives.all_gather_object([contents(getattr(loader, "dataset", None)) for loader in loaders])
    checkpoints, job = Checkpoints(folder), os.environ.get("TORCHELASTIC_RUN_ID")
    if collectives.rank() > 0 or (attempt() > 0 and checkpoints.note("job").get("id") == job):
        return
    # Each once and in order, so that another number of workers has the same cases.
    distinct = [{repr(case): case for shard in shards for case in shard} for shards in zip(*held, strict=True)]
    cases = [[each[name] for name in sorted(each)] for each in distinct]
    continue_or_clear(folder, Options(resume=resume), {"config": identity}, cases, unpacked)
    checkpoints.write_note("job", {"id": job})


def _start(trainer: Workflow, mode: Mode) -> None:
    evaluators = [protect_evaluator(validator, []) for validator in _validators(trainer)]
    if collectives.size() > 1:
        wrap_networks(trainer, evaluators, mode)
    if collectives.rank() == 0 and (batch := getattr(trainer.data_loader, "batch_size", None)):
        logger.info(
            "Training on %d worker(s), with a batch size of %d per worker and %d in total.",
            *(collectives.size(), batch, batch * collectives.size()),
        )


def _refuse_nan_stop(trainer: Workflow) -> None:
    """Ignite's `TerminateOnNan` ends a training as though it had finished."""

    def fail() -> NoReturn:
        raise FloatingPointError(f"Non-finite loss: TerminateOnNan ended the training in epoch {trainer.state.epoch}.")

    for check in attached([trainer], TerminateOnNan):
        if trainer.should_terminate and trainer.state.output is not None:
            check(SimpleNamespace(state=trainer.state, terminate=fail))


def _end(trainer: Workflow, folder: Path) -> None:
    if collectives.rank() == 0 and trainer.state.iteration > 0:
        note_trained(Checkpoints(folder).folder)
    heartbeat("done")  # An export that follows is no hang.
