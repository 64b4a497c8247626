"""The handler that lets a training be killed and go on."""

import logging
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import TimeLimit
from monai.handlers import CheckpointLoader, EarlyStopHandler, ValidationHandler

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.best_model import guard_savers
from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.checkpoint.random_generators import seed_epoch, unrepeatable
from monai_ddp_ext.checkpoint.state import load_state, named, state_of, stateful_objects
from monai_ddp_ext.compat import ignite as ignite_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.events import add_first, add_last, attached
from monai_ddp_ext.handlers.exact_validation import ExactValidation
from monai_ddp_ext.handlers.loss_check import LossCheck
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.training import format_1
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.ending import Termination
from monai_ddp_ext.training.fingerprint import Fingerprint, changes
from monai_ddp_ext.training.nan import NanCheck, nan_error
from monai_ddp_ext.training.trainer_fingerprint import changeable_settings, trainer_fingerprint

logger = logging.getLogger(__name__)


class ResilienceHandler:
    """Saves a training after each epoch, and continues an unfinished one exactly. Attach it on every rank.

    It finds the network, optimizer and scaler of a MONAI trainer, and the schedulers, early stoppers and savers
    attached to it. It also seeds each epoch, reports progress to the supervisor, and ends all ranks together.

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
        self._lock = ExitStack()
        self._engines: list[Engine] = []
        self._objects: dict[str, Any] = {}
        self._fingerprint: Fingerprint = {}
        self._resumed: dict[str, Any] | None = None
        self._lost: list[str] = []  # what a checkpoint of this training cannot restore
        self._seed = self._epochs_done = 0
        self._nan = NanCheck()
        self._termination: Termination

    def attach(self, trainer: Engine) -> None:
        if not attached([trainer], ResilienceHandler):
            add_first(trainer, Events.STARTED, self._start)
            # Not EXCEPTION_RAISED: a handler there swallows the error, and may never be reached.
            trainer.run = partial(self._unlocking_after, trainer.run)

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self._context.state_dir)

    def _unlocking_after(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return run(*args, **kwargs)

    def _start(self, trainer: Engine) -> None:
        """The rest waits for this moment, when the trainer is complete wherever this handler stood in its list."""
        if not self._engines:
            self._wire(trainer)
        self._termination.is_early_stop = trainer.state.interrupted = False
        self._objects, self._nan = stateful_objects(self._engines, self._extra), NanCheck()
        if not (modules := named(self._objects, torch.nn.Module)):
            raise UsageError(
                "ResilienceHandler found no network on this engine, so a resumed training would lose its weights. "
                'Pass it: ResilienceHandler(..., state={"network": network, "optimizer": optimizer}).'
            )
        for name, module in modules.items():
            self._nan.watch(name, module)
        self._fingerprint = self._context.fingerprint | trainer_fingerprint(self._engines, self._objects)
        signature = format_1.signature(self._engines, self._objects)
        self._resumed = collectives.on_rank_0(partial(self._find_checkpoint, signature))
        for saver in guard_savers(self._engines, self._checkpoints, partial(self._refuse_nan, trainer)):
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
        for evaluator in collectives.on_every_rank(self._engines[1:]):
            ExactValidation().attach(evaluator)
        midway = [*attached(self._engines, EarlyStopHandler), *attached([trainer], ValidationHandler)]
        may_stop_midway = attached([trainer], TimeLimit) or not all(handler.epoch_level for handler in midway)
        if any(collectives.all_gather_object(bool(may_stop_midway))):
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._termination.agree)
        if self._context.options.cases != "off":
            LossCheck(lambda: self._nan).attach(trainer)
        add_first(trainer, Events.EPOCH_COMPLETED, self._check_epoch)
        # Last: after the app has loaded its starting weights, and after it has validated and stepped its scheduler.
        add_last(trainer, Events.STARTED, self._begin)
        add_last(trainer, Events.EPOCH_COMPLETED, self._end_epoch)
        add_last(trainer, Events.TERMINATE, self._finish_if_last_event)
        add_last(trainer, Events.COMPLETED, self._finish)

    def _find_checkpoint(self, signature: Mapping[str, Any]) -> dict[str, Any] | None:
        checkpoint, fingerprint = None, dict(self._fingerprint)

        def saved() -> Fingerprint | None:
            nonlocal checkpoint
            if (checkpoint := self._checkpoints.latest()) and checkpoint["format"] == 1:
                fingerprint.update(format_1.as_fingerprint(signature))
                return format_1.as_fingerprint(checkpoint["signature"])
            return checkpoint and checkpoint["fingerprint"]

        self._lock.close()
        self._lock.enter_context(self._context.lock())
        return checkpoint if self._context.resume_or_clear(fingerprint, saved) else None

    def _begin(self, trainer: Engine) -> None:
        checkpoint, self._resumed = self._resumed, None
        if checkpoint:
            self._resume(trainer, checkpoint)
        else:
            # The starting weights go into the seed, so that training a model further draws new crops.
            parameters = (
                each for module in named(self._objects, torch.nn.Module).values() for each in module.parameters()
            )
            weights = next(parameters, torch.zeros(1)).detach().flatten()[:1024]
            self._seed = collectives.broadcast_object(torch.initial_seed() + zlib.crc32(str(weights.tolist()).encode()))
            self._lost = []
        self._epochs_done = trainer.state.epoch
        self._check_epoch(trainer)
        if not checkpoint:
            self._save(trainer)

    def _resume(self, trainer: Engine, checkpoint: Mapping[str, Any]) -> None:
        self._lost, self._seed = checkpoint.get("lost", []), checkpoint["seed"]
        reasons = [*load_state(self._objects, checkpoint), *self._lost, *unrepeatable(trainer)]
        trainer.state.epoch = checkpoint["epoch"]
        trainer.state.epoch_length = trainer.state.epoch_length or checkpoint["epoch_length"]
        trainer.state.iteration = checkpoint["epoch"] * (trainer.state.epoch_length or 0)
        if checkpoint["stopped"]:
            self._termination.is_early_stop = True
            trainer.terminate()
        if checkpoint["workers"] != collectives.size():
            reasons.append(f"the checkpoint is from {checkpoint['workers']} worker(s), not {collectives.size()}")
        if collectives.rank() == 0:
            logger.info("Resuming after epoch %d of %s.", checkpoint["epoch"], trainer.state.max_epochs)
            if reasons and checkpoint["epoch"]:
                logger.warning("This resume is not exact: %s.", "; ".join(reasons))

    def _seed_epoch(self, engine: Engine, number: int) -> None:
        state = self._engines[0].state
        seed_epoch(engine, self._seed, state.epoch, state.iteration, collectives.rank(), number)

    def _refuse_nan(self, trainer: Engine) -> None:
        if problem := self._nan.bad_weights():
            raise nan_error(problem, f"in epoch {trainer.state.epoch}" if trainer.state.epoch else "from the start")

    def _check_epoch(self, trainer: Engine) -> None:
        """Only rank 0's buffers count, since they are the ones that are saved and that replace the others'."""

        def check() -> None:
            self._refuse_nan(trainer)
            scalers = named(self._objects, torch.amp.GradScaler).values()
            if problem := self._nan.skipped_steps(scalers, trainer.state.output):
                raise nan_error(problem, f"by epoch {trainer.state.epoch}")

        collectives.on_rank_0(check)

    def _end_epoch(self, trainer: Engine) -> None:
        self._termination.agree()
        self._epochs_done = trainer.state.epoch
        self._save(trainer)

    def _save(self, trainer: Engine) -> None:
        if collectives.rank() != 0:
            return
        heartbeat("save")
        content = {
            "epoch": trainer.state.epoch,
            "epoch_length": trainer.state.epoch_length,
            "stopped": self._termination.is_early_stop,
            "seed": self._seed,
            "workers": collectives.size(),
            "fingerprint": self._fingerprint,
            "lost": self._changed_by_handlers() or self._lost,
            **state_of(self._objects),
        }
        self._checkpoints.save(trainer.state.epoch, content)

    def _changed_by_handlers(self) -> list[str]:
        now = stateful_objects(self._engines, self._extra)
        replaced = [
            f"its {name} was replaced"
            for name, held in self._objects.items()
            if isinstance(held, torch.nn.Module | torch.optim.Optimizer) and now.get(name) is not held
        ]
        changed = replaced + changes(self._fingerprint, changeable_settings(self._engines))
        return [f"{phrase} in mid-training, which no checkpoint restores" for phrase in changed]

    def _finish_if_last_event(self, trainer: Engine) -> None:
        if trainer.should_terminate == "skip_completed":
            self._finish(trainer)

    def _finish(self, trainer: Engine) -> None:
        ending = self._termination.ending(self._epochs_done)
        trainer.state.interrupted = ending == "interrupted"
        if trainer.state.interrupted and collectives.rank() == 0:
            logger.warning(
                "Terminated before the last epoch. Start the training again to go on after epoch %d.", self._epochs_done
            )
        if trainer.state.iteration or trainer.state.interrupted:
            self._context.finish(ending, is_writer=collectives.rank() == 0)
        self._lock.close()


def _heartbeat(phase: str) -> None:
    heartbeat(phase)
