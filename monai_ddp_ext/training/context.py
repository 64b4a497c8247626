"""What a worker knows of its training. It also works under torchrun, and in a process that no launcher started."""

import json
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_ddp_ext import notices
from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.compat.ignite import keep_local_rank
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.launch.state_dir import scratch_folder
from monai_ddp_ext.lock import locked
from monai_ddp_ext.options import Options
from monai_ddp_ext.tracking.writer.closing import forget_runs
from monai_ddp_ext.training.fingerprint import Fingerprint, changes
from monai_ddp_ext.training.record import Ending, TrainingRecord
from monai_ddp_ext.variables import SKIPPED, SPEC, STATE_DIR

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_started: Counter[Path] = Counter()  # A script may train several times in one folder, and a restart repeats them all.


@dataclass(frozen=True)
class WorkerContext:
    state_dir: Path
    job_id: str
    """The same in all attempts of a job."""
    attempt: int = 0
    options: Options = field(default_factory=Options)
    seed: int | None = None
    """The same in all attempts, and in a later job that continues this one. None without a supervisor."""
    tracking_uri: str | None = None
    fingerprint: Fingerprint = field(default_factory=dict)
    """What the integration knows of the training. The trainer's own facts are added to it."""
    locked_dir: str | None = None
    """The folder that the parent process holds for this job."""
    extra: Any = None
    """The integration's own values for its workers."""

    @classmethod
    def inherited(cls, state_dir: Path | None = None) -> "WorkerContext":
        """This process's context. `state_dir` is by default the job's."""
        spec = json.loads(os.environ.get(SPEC, "{}"))
        # torchrun's own id may be the same for every job, and its process outlives restarts.
        spec.setdefault("job_id", f"{os.environ.get('TORCHELASTIC_RUN_ID')}@{socket.gethostname()}:{os.getppid()}")
        spec["options"] = Options(**spec.get("options", {}))
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
        return cls((state_dir or Path(os.environ[STATE_DIR])).expanduser().absolute(), attempt=attempt, **spec)

    def as_variable(self) -> dict[str, str]:
        """For the workers' environment. The fingerprint is too long for that."""
        spec = {name: getattr(self, name) for name in ("job_id", "seed", "tracking_uri", "locked_dir", "extra")}
        return {SPEC: json.dumps({**spec, "options": self.options.model_dump()})}

    def init_process_group(self) -> "torch.device":
        """Set this worker's device, and join the others."""
        import ignite.distributed

        from monai_ddp_ext.launch import join_group

        device = join_group()
        keep_local_rank()
        ignite.distributed.set_local_rank(int(os.environ.get("LOCAL_RANK", 0)))
        # Or Ignite would join at its first use, with collectives, and that may be in a saver that only rank 0 builds.
        ignite.distributed.sync()
        return device

    def lock(self) -> AbstractContextManager[None]:
        """On rank 0: keep other jobs out of the state folder, unless the parent does."""
        if self.locked_dir == os.path.realpath(self.state_dir):
            return nullcontext()
        return locked(self.state_dir, "give this one another state folder")

    def resume_or_clear(self, fingerprint: Fingerprint, saved: Callable[[], Fingerprint | None]) -> bool:
        """On rank 0, under the lock: return True to resume, or make room for a new training.

        Args:
            fingerprint: this training's.
            saved: gives the fingerprint of what there is to resume from, if anything.
        """
        _started[self.state_dir] += 1
        job, record = f"{self.job_id}/{_started[self.state_dir]}", TrainingRecord.read(self.state_dir)
        # Also after the last epoch: a worker may die then, and its restart has nothing left to do.
        is_restart = bool(self.attempt and record and record.job == job)
        is_wanted = self.options.resume == "auto" and not (record and record.status == "completed")
        earlier = saved() if is_restart or is_wanted else None
        differences = "; ".join(changes(earlier or {}, fingerprint))
        resumes = earlier is not None and (is_restart or not differences)
        if resumes and differences and os.environ.get(SKIPPED):
            logger.info("Resuming without the cases that were left out.")
        elif resumes and differences:
            logger.warning("Resuming after a restart, although %s. Seed what the script draws at random.", differences)
        elif differences:
            logger.warning("Starting anew, and not resuming the training in %s: %s.", self.state_dir, differences)
        if not (resumes and record):
            forget_runs(self.state_dir, self.options.store)
        if not resumes:
            Checkpoints(self.state_dir).retire(is_complete=bool(record and record.status == "completed"))
        kept = record if resumes and record else TrainingRecord()
        TrainingRecord("running", job, self.seed, fingerprint, kept.saved, kept.run).write(self.state_dir)
        notices.send(continues_earlier_job=resumes and not is_restart, discards=earlier is not None and not resumes)
        return resumes

    def finish(self, ending: Ending, is_writer: bool = True) -> None:
        """Record how the training ended. `is_writer` is for the rank that called `resume_or_clear`."""
        if is_writer:
            record = TrainingRecord.read(self.state_dir) or TrainingRecord()
            record.status = ending
            record.write(self.state_dir)
        # Each node's supervisor has to know, and nodes may share no folder.
        if SPEC in os.environ and os.environ.get("LOCAL_RANK") == "0":
            with endings_file(Path(os.environ[STATE_DIR]), self.job_id).open("a", encoding="utf-8") as file:
                print(json.dumps([str(self.state_dir), ending]), file=file)
        heartbeat("done")  # An export that follows is no hang.


def endings_file(job_folder: Path, job_id: str) -> Path:
    return scratch_folder(job_folder) / f"endings_{job_id}"
