"""Saving a training as it goes, and continuing it. `ResilienceHandler` and `Resumable` tell it where the loop is."""

import logging
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from monai_ddp_ext import collectives, notices
from monai_ddp_ext.checkpoint.background import BackgroundWriter, host_copy, seconds_between
from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.checkpoint.position import ResumableBatches, unrepeatable
from monai_ddp_ext.checkpoint.random_generators import Generators, seed_for, seed_globals
from monai_ddp_ext.checkpoint.rank_state import RankState
from monai_ddp_ext.checkpoint.state import load_state, named, state_of
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.status import progress
from monai_ddp_ext.training import format_1
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.fingerprint import Fingerprint
from monai_ddp_ext.training.nan import NanCheck, nan_error
from monai_ddp_ext.training.signals import StopSignals, stop_error

logger = logging.getLogger(__name__)

_SHORT_PAUSE = 5.0  # Seconds. A stop can wait for so short a validation.


class Checkpointer:
    """For one run of one training. Every rank must call each method, unless it says otherwise.

    Args:
        objects: what to save, by name.
        metrics: the running metrics of an epoch.
        more: gives further entries for a checkpoint.
    """

    def __init__(
        self,
        context: WorkerContext,
        objects: Mapping[str, Any],
        fingerprint: Fingerprint,
        metrics: Sequence[Any] = (),
        more: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.context, self.objects, self.fingerprint, self._more = context, objects, fingerprint, more
        self.files, self.nan = Checkpoints(context.state_dir), NanCheck()
        for name, module in named(objects, torch.nn.Module).items():
            self.nan.watch(name, module)
        self.seed = 0
        self.epochs_done = self.step = 0  # `step` counts those done in the running epoch.
        self.length: int | None = None  # of an epoch
        self.resumed: dict[str, Any] | None = None  # until the first epoch has started
        self.before_stop: Callable[[], bool] = lambda: True  # False if the loop is about to end by itself
        self.read_loss: Callable[[bool], float | None] | None = None  # for `progress.end_step`
        self._own, self._writer, self._signals = RankState(objects, metrics), BackgroundWriter(), StopSignals()
        self._batches: ResumableBatches | None = None
        self._in_step: Generators | None = None
        self._moves_together = self._is_saved_for_pause = self._has_stopped = False
        self._saved_at, self._cost, self._saved_position = time.monotonic(), 0.0, (0, 0)
        self._pause_began: float | None = None
        self._longest_pause: float | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._signals.at_once = None
        progress.flush()
        with self._cleanup, suppress(OSError):  # A full disk must not hide the error that ends the training.
            self._cleanup.callback(self._signals.uninstall)
            self._cleanup.callback(self._own.close)
            self._writer.wait()
        if self._signals.received and not (error_type or self._has_stopped):  # It came after the last save.
            raise stop_error(self._signals.received)

    # The start.

    def find(self, signature: Mapping[str, Any] | None = None) -> None:
        """Lock the state folder, and read the checkpoint to resume from, if any. `signature` is for format 1."""
        self.resumed = collectives.on_rank_0(partial(self._read, signature or {}), collectives.host_group())

    def _read(self, signature: Mapping[str, Any]) -> dict[str, Any] | None:
        checkpoint, fingerprint = None, dict(self.fingerprint)

        def saved() -> Fingerprint | None:
            nonlocal checkpoint
            if (checkpoint := self.files.latest()) and checkpoint["format"] == 1:
                fingerprint.update(format_1.as_fingerprint(signature) if signature else {})
                return format_1.as_fingerprint(checkpoint["signature"])
            return checkpoint and checkpoint["fingerprint"]

        self._cleanup.enter_context(self.context.lock())
        return checkpoint if self.context.resume_or_clear(fingerprint, saved) else None

    def begin(self, epochs: int | None, loader: Any = None, length: int | None = None) -> None:
        """Load what `find` found. Or else choose the seed, and save the start."""
        if not (checkpoint := self.resumed):
            # The starting weights go into the seed, so that training a model further draws new crops.
            parameters = (
                each for module in named(self.objects, torch.nn.Module).values() for each in module.parameters()
            )
            weights = next(parameters, torch.zeros(1)).detach().flatten()[:1024]
            self.seed = collectives.broadcast_object(torch.initial_seed() + zlib.crc32(str(weights.tolist()).encode()))
            return progress.begin(epochs, 0, is_resumed=False)
        self.seed, self.epochs_done, step = checkpoint["seed"], checkpoint["epoch"], checkpoint.get("step", 0)
        self._saved_position, self.length = (self.epochs_done, step), checkpoint["epoch_length"]
        reasons = [*load_state(self.objects, checkpoint), *checkpoint.get("lost", []), *unrepeatable(loader, length)]
        self._load_own(checkpoint)
        progress.begin(epochs, self.epochs_done + step / (self.length or 1), is_resumed=True)
        if checkpoint["workers"] != collectives.size():
            rest = ", so the rest of this epoch takes the cases that it had not seen" * bool(step)
            reasons.append(f"the checkpoint is from {checkpoint['workers']} worker(s), not {collectives.size()}{rest}")
        if collectives.rank() == 0:
            logger.info("Resuming %s of %s.", self.where(), epochs)
            if reasons and (self.epochs_done or step):
                logger.warning("This resume is not exact: %s.", "; ".join(reasons))

    def _load_own(self, checkpoint: Mapping[str, Any]) -> None:
        if ranks := checkpoint.get("ranks"):
            self._own.load(ranks[collectives.rank() % len(ranks)]["state"], collectives.rank() < len(ranks))

    # An epoch.

    def start_epoch(self, loader: Any, length: int | None, step_function: Any = None) -> None:
        """Call it just before the first batch is taken. `step` then says how many steps of it are done already."""
        checkpoint, self.resumed = self.resumed or {}, None
        step, seen = checkpoint.get("step", 0), None
        if step:  # Again, since what runs at an epoch's start has now run a second time.
            load_state(self.objects, checkpoint)
            self._load_own(checkpoint)
            if (checkpoint["workers"], checkpoint["epoch_length"]) != (collectives.size(), length):
                seen = set().union(*(rank["seen"] for rank in checkpoint["ranks"]))
        self.length, self._in_step = length, step_function and Generators(step_function)
        is_one_pass = hasattr(loader, "__len__") and not unrepeatable(loader, length)
        self._batches = ResumableBatches.of(loader) if is_one_pass and length else None
        if self._batches is not None:
            self.step = self._batches.start_epoch(seed_for(self.seed, self.epochs_done, collectives.rank()), step, seen)
        else:
            self.step = min(step, (length or 1) - 1)
        self._moves_together = set(collectives.all_gather_object(length, collectives.host_group())) == {length or 0}
        if self._moves_together:
            self._signals.install()
        progress.start_epoch(self.epochs_done + 1, self.step, length)
        progress.start_clock()

    @property
    def skips_batches(self) -> bool:
        """Whether the loader itself begins at `step`."""
        return self._batches is not None

    def before_step(self) -> None:
        """On this rank alone."""
        progress.got_batch()
        seed = seed_for(self.seed, self.epochs_done, collectives.rank(), self.step, 1)
        seed_globals(seed)
        if self._in_step:
            self._in_step.seed(seed)
        self._own.start_step()

    def after_step(self, pause_is_next: bool, is_interrupted: bool = False) -> None:
        """`pause_is_next` says that a validation follows the next step, in which a stop could not save.

        `is_interrupted` says that the loop is about to end before its last epoch.
        """
        self.step += 1
        progress.end_step(self.read_loss)
        if not self._moves_together:
            return
        if self.step == self.length:  # The epoch's end is saved next, unless a long validation comes first.
            if self._is_saved_for_pause and (number := collectives.largest([self._signals.received or 0])[0]):
                self._stop_together(number)
            return
        saves_for_pause = pause_is_next and self._must_save_for_pause()
        wishes = [self._signals.received or 0, is_interrupted, saves_for_pause, self._is_due()]
        number, ends, for_pause, is_due = collectives.largest(wishes)
        self._is_saved_for_pause = bool(for_pause)
        if number or ends or for_pause or is_due:
            self._save(in_background=not (number or ends))
        progress.waited_for_others()
        if number:
            self._stop_together(number)

    def pause(self) -> None:
        """On this rank alone: a validation begins."""
        self._pause_began = time.monotonic()
        if self._is_saved_for_pause:
            self._signals.at_once = self._stop
            if self._signals.received:
                self._stop()

    def end_pause(self) -> None:
        self._signals.at_once = None
        if self._pause_began is not None:
            self._longest_pause = max(self._longest_pause or 0, time.monotonic() - self._pause_began)
            self._pause_began = None

    def end_epoch(self, epochs_done: int, length: int | None) -> None:
        self.end_pause()
        progress.flush()
        self.epochs_done, self.step, self.length = epochs_done, 0, length
        self._save(in_background=False)
        self._is_saved_for_pause = length == 1  # The validation then follows the first step.
        if number := collectives.largest([self._signals.received or 0])[0]:
            self._stop_together(number)

    def check_finite(self, output: Any = None) -> None:
        """Only rank 0's buffers count, since they are the ones that are saved and that replace the others'."""

        def check() -> None:
            self.refuse_nan()
            if problem := self.nan.skipped_steps(named(self.objects, torch.amp.GradScaler).values(), output):
                raise nan_error(problem, f"by epoch {self.epochs_done + bool(self.step)}")

        collectives.on_rank_0(check)

    def refuse_nan(self) -> None:
        """On this rank alone."""
        if problem := self.nan.bad_weights():
            epoch = self.epochs_done + bool(self.step)
            raise nan_error(problem, f"in epoch {epoch}" if epoch else "from the start")

    # Saving and stopping.

    def _is_due(self) -> bool:
        every = self.context.options.checkpoint_every
        if collectives.rank() != 0 or every == "epoch" or self._writer.is_busy:
            return False
        self._writer.wait()
        seconds = seconds_between(self._cost + self._writer.cpu_seconds) if every == "auto" else every
        late = time.monotonic() - self._saved_at - seconds
        # Accumulated gradients would have to be gathered from every rank, and the optimizer's step is near.
        return late >= 0 and (late > min(seconds, 15) or not self._own.accumulated())

    def _must_save_for_pause(self) -> bool:
        if collectives.rank() != 0 or self.context.options.checkpoint_every == "epoch":
            return False
        is_cheap = time.monotonic() - self._saved_at > seconds_between(self._cost + self._writer.cpu_seconds) / 2
        return is_cheap or self._longest_pause is None or self._longest_pause > _SHORT_PAUSE

    def _save(self, in_background: bool) -> None:
        self._writer.wait()
        began, position = time.monotonic(), (self.epochs_done, self.step)
        seen = self._batches.seen(self.step) if self._batches is not None and self.step else set()
        ranks = collectives.gather_object({"state": self._own.dump(), "seen": seen}, collectives.host_group())
        if collectives.rank() != 0:
            return
        if not in_background:
            heartbeat("save")
        content = {
            "epoch": self.epochs_done,
            "step": self.step,
            "epoch_length": self.length,
            "stopped": False,
            "seed": self.seed,
            "workers": collectives.size(),
            "fingerprint": self.fingerprint,
            "ranks": ranks,
            **self._more(),
            **state_of(self.objects),
        }

        def write() -> None:
            if not position[1] or self.nan.is_sound(content["objects"]):  # The epoch's end will report the NaN.
                self.files.save(*position, content)
                self._saved_position = position
                progress.saved(self.where() if any(position) else "at the start")

        if in_background:
            content = host_copy(content)
            self._writer.start(write)
            self._cost = time.monotonic() - began
        else:
            write()
        self._saved_at = time.monotonic()

    def _stop_together(self, number: int) -> None:
        self._writer.wait()
        collectives.largest([0])  # A rank that left before the write had ended would be taken for a failure.
        self._signals.received = number
        self._stop()

    def _stop(self) -> None:
        self._signals.at_once, self._has_stopped = None, True
        self._writer.wait()
        number, is_first = self._signals.received or 0, collectives.rank() == 0
        if not self.before_stop():
            return
        where = f"It is saved {self.where()}, and goes on from there when you start it again."
        notices.send(stopped_by=number, **({"position": where} if is_first else {}))
        if is_first:
            logger.warning("Stopping. %s", where)
        self.context.finish("interrupted", is_writer=is_first)
        raise stop_error(number)

    def where(self) -> str:
        """The last checkpoint's position, in words. Only rank 0 knows it."""
        epochs, step = self._saved_position
        return f"after step {step} of {self.length} in epoch {epochs + 1}" if step else f"after epoch {epochs}"
