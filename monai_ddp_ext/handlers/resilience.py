"""The handler that lets a training be killed and go on."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import TimeLimit
from ignite.metrics import Metric
from monai.handlers import CheckpointLoader, EarlyStopHandler, ValidationHandler

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.best_model import guard_savers
from monai_ddp_ext.checkpoint.position import unrepeatable
from monai_ddp_ext.checkpoint.random_generators import seed_epoch
from monai_ddp_ext.checkpoint.state import loader_of, named, stateful_objects
from monai_ddp_ext.compat import ignite as ignite_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.events import add_first, add_last, attached, handlers_by_event
from monai_ddp_ext.handlers.exact_validation import ExactValidation
from monai_ddp_ext.handlers.loss_check import LossCheck
from monai_ddp_ext.handlers.progress import attach_progress, loss_in
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.memory.worker.trainer import in_less_memory
from monai_ddp_ext.training import format_1
from monai_ddp_ext.training.checkpointer import Checkpointer
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.ending import Termination
from monai_ddp_ext.training.fingerprint import changes, checksum
from monai_ddp_ext.training.trainer_fingerprint import changeable_settings, trainer_fingerprint

logger = logging.getLogger(__name__)


class ResilienceHandler:
    """Saves a training as it goes, and continues an unfinished one exactly. Attach it on every rank.

    It finds the network, optimizer and scaler of a MONAI trainer, and the schedulers, early stoppers and savers
    attached to it. It also seeds each step, saves and stops on a signal, and ends all ranks together.

    Args:
        state_dir: the folder for its checkpoints; one for each training.
        evaluator: the engine that validates. By default, that of the trainer's `ValidationHandler`.
        state: more objects to save, by name, each with `state_dict` and `load_state_dict`. With a plain Ignite
            engine, give the network and the optimizer here.

    Example::

        trainer = SupervisedTrainer(...)
        ResilienceHandler("runs/spleen", state={"ema": ema}).attach(trainer)
        trainer.run()
    """

    def __init__(
        self, state_dir: str | os.PathLike[str], evaluator: Engine | None = None, state: Mapping[str, Any] | None = None
    ) -> None:
        for name, held in (state or {}).items():
            if not (hasattr(held, "state_dict") and hasattr(held, "load_state_dict")):
                raise UsageError(
                    f"state['{name}'] is a {type(held).__name__}, which cannot be saved. "
                    "Give an object with `state_dict` and `load_state_dict`."
                )
        self._context = WorkerContext.inherited(Path(state_dir))  # An integration puts its own here.
        self._evaluator = evaluator
        self._extra = dict(state or {})
        self._running = ExitStack()
        self._engines: list[Engine] = []
        self._lost: list[str] = []  # what a checkpoint of this training cannot restore
        self._saver: Checkpointer
        self._termination: Termination

    def attach(self, trainer: Engine) -> None:
        if not attached([trainer], ResilienceHandler):
            add_first(trainer, Events.STARTED, self._start)
            # Not EXCEPTION_RAISED: a handler there swallows the error, and may never be reached.
            trainer.run = partial(self._closing_after, trainer.run)

    def _closing_after(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._running:
            return run(*args, **kwargs)

    def _start(self, trainer: Engine) -> None:
        """The rest waits for this moment, when the trainer is complete wherever this handler stood in its list."""
        if not self._engines:
            self._wire(trainer)
        self._termination.is_early_stop = trainer.state.interrupted = False
        objects = stateful_objects(self._engines, self._extra)
        if not named(objects, torch.nn.Module):
            raise UsageError(
                "ResilienceHandler found no network on this engine, so a resumed training would lose its weights. "
                'Pass it: ResilienceHandler(..., state={"network": network, "optimizer": optimizer}).'
            )
        fingerprint = self._context.fingerprint | trainer_fingerprint(self._engines, objects)
        self._running.close()
        model = checksum([fingerprint.get(part) for part in ("network", "batch size", "transforms")])
        self._running.enter_context(in_less_memory(self._engines, model))
        self._saver = self._running.enter_context(
            Checkpointer(self._context, objects, fingerprint, attached([trainer], Metric), self._more_entries)
        )
        self._saver.before_stop = self._before_stop
        self._saver.read_loss = lambda may_wait: loss_in(trainer.state.output, may_wait)
        self._saver.find(format_1.signature(self._engines, objects))
        for saver in guard_savers(self._engines, self._saver.files, lambda: self._saver.refuse_nan()):
            if collectives.rank() == 0:
                saver.recall()

    def _wire(self, trainer: Engine) -> None:
        validators = [handler.validator for handler in attached([trainer], ValidationHandler)]
        self._engines = list(dict.fromkeys(filter(None, [trainer, self._evaluator, *validators])))
        ignite_compat.ENGINE.require(trainer)
        self._termination = Termination(trainer)
        for loader in attached(self._engines, CheckpointLoader):
            loader.map_location = "cpu"  # Not the GPU that saved it. Loading copies into the network's own device.
        for number, engine in enumerate(self._engines):
            phase = "validate" if number else "train"
            add_first(engine, Events.EPOCH_STARTED, self._seed_epoch, number)
            engine.add_event_handler(Events.EPOCH_STARTED | Events.ITERATION_COMPLETED, _heartbeat, phase)
        for evaluator in self._engines[1:]:
            add_first(evaluator, Events.STARTED, lambda: self._saver.pause())
            evaluator.add_event_handler(Events.COMPLETED, lambda: self._saver.end_pause())
        for evaluator in collectives.on_every_rank(self._engines[1:]):
            ExactValidation().attach(evaluator)
        midway = [*attached(self._engines, EarlyStopHandler), *attached([trainer], ValidationHandler)]
        may_stop_midway = attached([trainer], TimeLimit) or not all(handler.epoch_level for handler in midway)
        if any(collectives.all_gather_object(bool(may_stop_midway))):
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._termination.agree)
        attach_progress(trainer, self._engines[1:])
        if self._context.options.cases != "off":
            LossCheck(lambda: self._saver.nan).attach(trainer)
        add_first(trainer, Events.ITERATION_STARTED, lambda: self._saver.before_step())
        add_first(trainer, Events.EPOCH_COMPLETED, lambda: self._saver.check_finite(trainer.state.output))
        # Last: after the app has loaded its starting weights, and after it has validated and stepped its scheduler.
        add_last(trainer, Events.STARTED, self._begin)
        add_last(trainer, Events.EPOCH_STARTED, self._start_epoch)
        add_last(trainer, Events.ITERATION_COMPLETED, self._end_step)
        add_last(trainer, Events.EPOCH_COMPLETED, self._end_epoch)
        add_last(trainer, Events.TERMINATE, self._finish_if_last_event)
        add_last(trainer, Events.COMPLETED, self._finish)

    def _begin(self, trainer: Engine) -> None:
        saver, state = self._saver, trainer.state
        saver.begin(state.max_epochs, loader_of(trainer), state.epoch_length)
        if checkpoint := saver.resumed:
            state.epoch, state.epoch_length = checkpoint["epoch"], state.epoch_length or checkpoint["epoch_length"]
            state.iteration = state.epoch * (state.epoch_length or 0)
            if checkpoint["stopped"]:
                self._termination.is_early_stop = True
                trainer.terminate()
        self._lost, saver.epochs_done = checkpoint.get("lost", []) if checkpoint else [], state.epoch
        saver.check_finite(state.output)
        if not checkpoint:
            saver.end_epoch(state.epoch, state.epoch_length)

    def _seed_epoch(self, engine: Engine, number: int) -> None:
        state = self._engines[0].state
        identity = (self._saver.seed, state.epoch, state.iteration, collectives.rank(), number)
        seed_epoch(engine.state.dataloader, engine._process_function, *identity)

    def _start_epoch(self, trainer: Engine) -> None:
        self._saver.epochs_done = trainer.state.epoch - 1
        self._saver.start_epoch(trainer.state.dataloader, trainer.state.epoch_length, trainer._process_function)
        state = trainer.state
        state.iteration += self._saver.step  # Ignite then runs only the rest of the epoch.
        if (
            self._saver.step
            and not self._saver.skips_batches
            and not unrepeatable(state.dataloader, state.epoch_length)
        ):
            state.dataloader = None if state.dataloader is None else _Rest(state, self._saver.step)

    def _end_step(self, trainer: Engine) -> None:
        state, next_is_last = trainer.state, self._saver.step + 2 == self._saver.length
        due = [
            next_is_last and state.epoch % each.interval == 0
            if each.epoch_level
            else (state.iteration + 1) % each.interval == 0
            for each in attached([trainer], ValidationHandler)
        ]
        pause_is_next = any(due) if due else next_is_last and len(self._engines) > 1
        self._saver.after_step(pause_is_next, bool(trainer.should_terminate) and not self._termination.is_early_stop)

    def _end_epoch(self, trainer: Engine) -> None:
        self._termination.agree()
        self._saver.end_epoch(trainer.state.epoch, trainer.state.epoch_length)

    def _before_stop(self) -> bool:
        """False if the script's own signal handler is ending the trainer."""
        if self._engines[0].should_terminate:
            return False
        for engine in self._engines:  # A stop is no error, and needs neither a traceback nor a model saved for it.
            handlers_by_event(engine).pop(Events.EXCEPTION_RAISED, None)
            engine.logger.setLevel(logging.CRITICAL)
        return True

    def _more_entries(self) -> dict[str, Any]:
        return {"stopped": self._termination.is_early_stop, "lost": self._changed_by_handlers() or self._lost}

    def _changed_by_handlers(self) -> list[str]:
        now = stateful_objects(self._engines, self._extra)
        replaced = [
            f"its {name} was replaced"
            for name, held in self._saver.objects.items()
            if isinstance(held, torch.nn.Module | torch.optim.Optimizer) and now.get(name) is not held
        ]
        changed = replaced + changes(self._saver.fingerprint, changeable_settings(self._engines))
        return [f"{phrase} in mid-training, which no checkpoint restores" for phrase in changed]

    def _finish_if_last_event(self, trainer: Engine) -> None:
        if trainer.should_terminate == "skip_completed":
            self._finish(trainer)

    def _finish(self, trainer: Engine) -> None:
        ending = self._termination.ending(self._saver.epochs_done)
        trainer.state.interrupted = ending == "interrupted"
        if trainer.state.interrupted and collectives.rank() == 0:
            logger.warning(
                "Terminated before the last epoch. Start the training again to go on %s.", self._saver.where()
            )
        if trainer.state.iteration or trainer.state.interrupted:
            self._context.finish(ending, is_writer=collectives.rank() == 0)
        self._running.close()


class _Rest:
    """For one pass, the batches after the first `step`, of data that is no DataLoader."""

    def __init__(self, state: Any, step: int) -> None:
        self._state, self._data, self._step = state, state.dataloader, step

    def __iter__(self) -> Iterator[Any]:
        self._state.dataloader = self._data
        return islice(self._data, self._step, None)


def _heartbeat(phase: str) -> None:
    heartbeat(phase)
