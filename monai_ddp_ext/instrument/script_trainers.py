"""Checkpoints for the MONAI trainers of an unedited script, which may run several in turn."""

import logging
import os
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from monai.transforms import Randomizable
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import collectives, notices
from monai_ddp_ext.checkpoint.state import held_by, named
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.events import attached
from monai_ddp_ext.handlers import ResilienceHandler
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.fingerprint import Fingerprint
from monai_ddp_ext.training.record import Ending, TrainingRecord
from monai_ddp_ext.training.script_record import ScriptRecord

logger = logging.getLogger(__name__)

_added: "weakref.WeakSet[ResilienceHandler]" = weakref.WeakSet()  # as opposed to the script's own


@dataclass(frozen=True)
class _PartOfScript(WorkerContext):
    """While the script is unfinished, a training that it has completed is loaded at its end and not run again."""

    script_dir: Path = Path()
    number: int = 0

    def resume_or_clear(self, fingerprint: Fingerprint, saved: Callable[[], Fingerprint | None]) -> bool:
        script, record = ScriptRecord.read(self.script_dir), TrainingRecord.read(self.state_dir)
        if script and record and self.number in script.completed and record.status == "completed":
            record.status = "interrupted"
            record.write(self.state_dir)
        return super().resume_or_clear(fingerprint, saved)

    def finish(self, ending: Ending, is_writer: bool = True) -> None:
        if is_writer and ending == "completed" and (script := ScriptRecord.read(self.script_dir)):
            script.completed = sorted({*script.completed, self.number})
            script.write(self.script_dir)
        super().finish(ending, is_writer)


@contextmanager
def saved(trainer: Engine, number: int) -> Iterator[None]:
    """For the script's call of `run` with this number. Its loaders, networks and handlers stay as they are."""
    job = WorkerContext.inherited()
    folder = job.state_dir / f"trainer_{number}" if number else job.state_dir
    if not attached([trainer], ResilienceHandler):
        _check_one_training(trainer)
        _added.add(handler := ResilienceHandler(folder))
        handler.attach(trainer)
    handler = attached([trainer], ResilienceHandler)[0]
    fields: dict[str, Any] = vars(handler._context) | {"script_dir": job.state_dir, "number": number}
    if handler in _added:  # Each run has a folder, or a trainer's second would take the checkpoints of its first.
        fields["state_dir"] = folder
    handler._context = _PartOfScript(**fields)
    _show_resumes()
    with _generators_kept(), handler._running:  # `run` has begun, too early for the handler to wrap it.
        yield


def _show_resumes() -> None:
    """Most scripts set up no logging, and their user must still learn where the training goes on."""
    ours = logging.getLogger("monai_ddp_ext.training")
    if not ours.isEnabledFor(logging.INFO):
        ours.setLevel(logging.INFO)
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())


def _check_one_training(trainer: Engine) -> None:
    """Only rank 0's networks are saved."""
    if (workers := int(os.environ["WORLD_SIZE"])) > 1 and not torch.distributed.is_initialized():
        raise UsageError(
            f"The script has joined no process group, so its {workers} workers are {workers} separate trainings, and "
            "--resume cannot save them in one folder. Use --nproc-per-node 1, or call init_process_group() first."
        )
    parts = (part for module in named(held_by(trainer), torch.nn.Module).values() for part in module.modules())
    is_wrapped = any(isinstance(part, DistributedDataParallel) for part in parts)
    if collectives.size() > 1 and collectives.rank() == 0 and not is_wrapped:
        text = "The trainer's network is in no DistributedDataParallel. A resume gives all workers worker 0's weights."
        notices.warn(logger, text)


@contextmanager
def _generators_kept() -> Iterator[None]:
    """The next fold's split and weights must not depend on the rank, or on how much of this one ran in this job."""
    states = random.getstate(), np.random.get_state(), Randomizable.R.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])
    Randomizable.R.set_state(states[2])
