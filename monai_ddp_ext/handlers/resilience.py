"""The handler that lets a training be killed and go on."""

import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import TerminateOnNan
from monai.handlers import CheckpointLoader, EarlyStopHandler, ValidationHandler

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.best_model import guard_savers
from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.checkpoint.random_generators import seed_epoch
from monai_ddp_ext.checkpoint.state import signature, stateful_objects
from monai_ddp_ext.compat import ignite as ignite_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.events import add_first, add_last, attached
from monai_ddp_ext.handlers.exact_validation import ExactValidation
from monai_ddp_ext.launch import attempt, heartbeat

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
        self._checkpoints = Checkpoints(Path(state_dir).expanduser())
        self._evaluator = evaluator
        self._extra = dict(state or {})
        self._engines: list[Engine] = []
        self._objects: dict[str, Any] = {}
        self._signature: dict[str, Any] = {}
        self._resumed: dict[str, Any] | None = None
        self._seed = 0

    def attach(self, trainer: Engine) -> None:
        if not attached([trainer], ResilienceHandler):
            add_first(trainer, Events.STARTED, self._start)

    def _start(self, trainer: Engine) -> None:
        """The rest waits for this moment, when the trainer is complete wherever this handler stood in its list."""
        if not self._engines:
            self._wire(trainer)
        self._objects = stateful_objects(self._engines, self._extra)
        if not any(isinstance(held, torch.nn.Module) for held in self._objects.values()):
            raise UsageError(
                "ResilienceHandler found no network on this engine, so a resumed training would lose its weights. "
                'Pass it: ResilienceHandler(..., state={"network": network, "optimizer": optimizer}).'
            )
        self._signature = signature(self._engines, self._objects)
        self._resumed = collectives.broadcast_object(self._find_checkpoint() if collectives.rank() == 0 else None)
        for saver in guard_savers(self._engines, self._checkpoints):
            if collectives.rank() == 0:
                saver.recall()

    def _wire(self, trainer: Engine) -> None:
        validators = [handler.validator for handler in attached([trainer], ValidationHandler)]
        self._engines = list(dict.fromkeys(filter(None, [trainer, self._evaluator, *validators])))
        ignite_compat.ENGINE.require(trainer)
        for loader in attached(self._engines, CheckpointLoader):
            loader.map_location = "cpu"  # Not the GPU that saved it. Loading copies into the network's own device.
        for number, engine in enumerate(self._engines):
            phase = "validate" if number else "train"
            add_first(engine, Events.EPOCH_STARTED, self._seed_epoch, number)
            engine.add_event_handler(Events.EPOCH_STARTED | Events.ITERATION_COMPLETED, _beat, phase)
            if number and collectives.size() > 1:
                ExactValidation().attach(engine)
        stoppers = [handler for handler in attached(self._engines, EarlyStopHandler) if not handler.epoch_level]
        validates_midway = any(not handler.epoch_level for handler in attached([trainer], ValidationHandler))
        if any(
            collectives.all_gather_object(bool(stoppers or validates_midway or attached([trainer], TerminateOnNan)))
        ):
            trainer.add_event_handler(Events.ITERATION_COMPLETED, _stop_together)
        add_first(trainer, Events.EPOCH_COMPLETED, self._check_weights)
        # Last: after the app has loaded its starting weights, and after it has validated and stepped its scheduler.
        add_last(trainer, Events.STARTED, self._begin)
        add_last(trainer, Events.EPOCH_COMPLETED, self._end_epoch)
        add_last(trainer, Events.COMPLETED, self._finish)

    def _find_checkpoint(self) -> dict[str, Any] | None:
        finished = self._checkpoints.note("finished")
        # A worker may die after the last epoch. Its restart has nothing left to do, but a new job starts anew.
        if not finished or (attempt() > 0 and finished["job"] == _job()):
            checkpoint = self._checkpoints.latest()
            if checkpoint is None:
                return None
            changed = [fact for fact, value in self._signature.items() if checkpoint["signature"][fact] != value]
            if not changed:
                return checkpoint
            logger.warning("Not resuming the unfinished training: its %s changed.", " and ".join(changed))
        self._checkpoints.retire()
        return None

    def _begin(self, trainer: Engine) -> None:
        checkpoint, self._resumed = self._resumed, None
        if checkpoint is None:
            # The starting weights go into the seed, so that training a model further draws new crops.
            weights = next(self._parameters(), torch.zeros(1)).detach().flatten()[:1024]
            self._seed = collectives.broadcast_object(torch.initial_seed() + zlib.crc32(str(weights.tolist()).encode()))
            self._save(trainer)
            return
        for name, held in self._objects.items():
            if name in checkpoint["objects"]:
                held.load_state_dict(checkpoint["objects"][name])
        self._seed = checkpoint["seed"]
        trainer.state.epoch = checkpoint["epoch"]
        trainer.state.epoch_length = trainer.state.epoch_length or checkpoint["epoch_length"]
        trainer.state.iteration = checkpoint["epoch"] * (trainer.state.epoch_length or 0)
        if checkpoint["stopped"]:
            trainer.terminate()
        if collectives.rank() == 0:
            logger.info("Resuming after epoch %d of %s.", checkpoint["epoch"], trainer.state.max_epochs)
            if checkpoint["workers"] != collectives.size():
                logger.warning(
                    "The checkpoint is from %d worker(s) and there are now %d, so this resume is not exact.",
                    checkpoint["workers"],
                    collectives.size(),
                )

    def _seed_epoch(self, engine: Engine, number: int) -> None:
        state = self._engines[0].state
        seed_epoch(engine, self._seed, state.epoch, state.iteration, collectives.rank(), number)

    def _parameters(self) -> Any:
        modules = (held for held in self._objects.values() if isinstance(held, torch.nn.Module))
        return (weights for module in modules for weights in module.parameters())

    def _check_weights(self, trainer: Engine) -> None:
        """Stop before a network that has become NaN is validated, published or checkpointed."""
        if any(weights.isnan().any() for weights in self._parameters()):
            raise FloatingPointError(
                f"Non-finite loss or gradient: the weights are NaN in epoch {trainer.state.epoch}."
            )

    def _end_epoch(self, trainer: Engine) -> None:
        _stop_together(trainer)
        self._save(trainer)

    def _save(self, trainer: Engine) -> None:
        if collectives.rank() != 0:
            return
        heartbeat("save")
        content = {
            "epoch": trainer.state.epoch,
            "epoch_length": trainer.state.epoch_length,
            "stopped": bool(trainer.should_terminate),
            "seed": self._seed,
            "workers": collectives.size(),
            "signature": self._signature,
            "objects": {name: held.state_dict() for name, held in self._objects.items()},
        }
        self._checkpoints.save(trainer.state.epoch, content)

    def _finish(self) -> None:
        if collectives.rank() == 0:
            self._checkpoints.write_note("finished", {"job": _job()})
        heartbeat("done")


def _job() -> str | None:
    return os.environ.get("TORCHELASTIC_RUN_ID")


def _beat(phase: str) -> None:
    heartbeat(phase)


def _stop_together(trainer: Engine) -> None:
    if any(collectives.all_gather_object(bool(trainer.should_terminate))) and not trainer.should_terminate:
        trainer.terminate()
