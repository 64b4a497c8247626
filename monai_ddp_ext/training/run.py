"""Running one training to its end, in the parent process. It imports no torch."""

import json
import os
import pickle
import random
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from monai_ddp_ext.atomic import PARTIAL_SUFFIX
from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.data.failing import hooks
from monai_ddp_ext.devices import Placement
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import Job, Report, supervise
from monai_ddp_ext.launch.state_dir import scratch_folder
from monai_ddp_ext.launch.supervisor import RestartPolicy
from monai_ddp_ext.lock import locked
from monai_ddp_ext.memory import worker as memory_worker
from monai_ddp_ext.memory.policy import LessMemory
from monai_ddp_ext.memory.remedies import Facts
from monai_ddp_ext.options import Options
from monai_ddp_ext.tracking.prepare import prepare_store
from monai_ddp_ext.training import worker
from monai_ddp_ext.training.context import WorkerContext, endings_file
from monai_ddp_ext.training.fingerprint import Fingerprint
from monai_ddp_ext.training.record import TrainingRecord, unfinished_seed
from monai_ddp_ext.training.script_record import ScriptRecord
from monai_ddp_ext.training.skipped import BadCases
from monai_ddp_ext.variables import SEED, STORE_POLICY

_INTERRUPTED = Verdict(
    cause="killed",
    summary="stopped on request",
    rank=None,
    evidence="Its trainer was terminated before the last epoch, and not by early stopping. Start it again to go on.",
    remedy="Start it again to go on.",
    status="stopped",
)


class UnpicklableError(UsageError):
    """`Training.main` cannot be sent to a worker."""


@dataclass(frozen=True)
class OwnCheckpoints:
    """For a script that has no trainer, and saves and loads checkpoints itself. The parent then keeps the record."""

    on_start: Callable[[bool], None]
    """Called with whether the training is resumed, before the first worker starts."""
    on_end: Callable[[], bool]
    """Called when the last worker has ended. Returns whether they trained."""


@dataclass(frozen=True)
class Training:
    main: Callable[[WorkerContext], Any] | Sequence[str]
    """A function to call in each worker, which must run a trainer; or what follows `python`."""
    state_dir: Path | None
    options: Options
    placement: Placement
    fingerprint: Fingerprint = field(default_factory=dict)
    tracking_uri: str | None = None
    """A store to prepare before any worker starts. Workers find the URI to log to in their context."""
    experiment: str | None = None
    name: str = "the script"
    """For messages, as is `elsewhere`: what to do when the state folder is in use."""
    elsewhere: str = "give another --state-dir"
    own_checkpoints: OwnCheckpoints | None = None
    extra: Any = None
    """Plain values for the workers' context."""
    model_dir: Path | None = None
    """For what all trainings of this model share, if that is not the state folder."""
    pipeline: Sequence[str] = ()
    """The files that define the training. When one changes, cases that were left out are tried again."""
    shares_state_dir: bool = False
    """Other nodes of this job may use the folder too, so only rank 0 can lock it."""
    resumes_script: bool = False
    """Keep a `ScriptRecord` in the state folder, so that a later job continues the script as a whole."""
    job: Mapping[str, Any] = field(default_factory=dict)
    """More of `Job`'s fields."""


@dataclass(frozen=True)
class Result:
    report: Report
    value: Any = None
    """What `main` returned on rank 0."""


def run_training(training: Training) -> Result:
    """A training that fails or is stopped is returned. One that cannot be started raises `UsageError`."""
    folder, options = training.state_dir and training.state_dir.expanduser().absolute(), training.options
    with ExitStack() as stack:
        is_locked = folder and not training.shares_state_dir
        if folder and is_locked:
            stack.enter_context(locked(folder, training.elsewhere))
            for cut_short in folder.glob(f".*{PARTIAL_SUFFIX}"):
                cut_short.unlink()
        seed = unfinished_seed(folder) if folder and options.resume == "auto" else None
        if folder and training.resumes_script:
            seed = _script_seed(folder, training, seed)
        uri = training.tracking_uri
        context = WorkerContext(
            state_dir=folder or Path(),
            job_id=uuid.uuid4().hex,
            options=options,
            seed=random.SystemRandom().getrandbits(31) if seed is None else seed,
            tracking_uri=uri and prepare_store(uri, options.store, training.experiment),
            locked_dir=os.path.realpath(folder) if folder and is_locked else None,
            extra=training.extra,
        )
        env = {**training.job.get("env", {}), **context.as_variable(), STORE_POLICY: options.store}
        argv, value = training.main, None
        if callable(argv):
            value = stack.enter_context(_pickled(training, context.state_dir))
            argv = ["-m", worker.__name__, str(value.with_suffix(""))]
        elif options.max_restarts or training.resumes_script:
            env[SEED] = str(context.seed)
        if training.resumes_script:  # A split may be cut from a set of file names.
            env["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or str(context.seed)
        settings: dict[str, Any] = {**options.model_dump(include={"max_restarts", "hang_timeout"}), "env": env}
        if folder and (callable(training.main) or training.own_checkpoints):  # A user's script keeps its output.
            settings["log_dir"] = folder / "logs"
        policies: list[RestartPolicy] = []
        if options.cases != "off":
            policies.append(bad_cases := BadCases(options.cases, folder, training.pipeline))
            env |= bad_cases.variables()
            settings["examiner"] = f"{hooks.__name__}:install"
        if options.memory != "off":
            policies.append(less_memory := _memory_policy(training, folder))
            env |= less_memory.variables(env)
            settings["preload"] = f"{memory_worker.__name__}:install"
        job = Job(argv, training.placement, folder, **{**training.job, **settings})
        if own := training.own_checkpoints:
            record = TrainingRecord.read(context.state_dir)
            own.on_start(context.resume_or_clear(training.fingerprint, lambda: _saved_by_script(record)))

        endings: dict[str, str] = {}
        report = supervise(job, partial(_judge, training, context, endings), policies)
        if folder and training.resumes_script and report.status == "finished":
            ScriptRecord.remove(folder)
        if report.status != "finished" or value is None:
            return Result(report)
        for name in endings:  # The checkpoints have served. A script's are the user's to keep.
            Checkpoints(Path(name)).retire(is_complete=True)
        return Result(report, pickle.loads(value.read_bytes()) if value.exists() else None)


def _memory_policy(training: Training, folder: Path | None) -> LessMemory:
    is_saved = callable(training.main) or training.resumes_script or training.own_checkpoints is not None
    assumed = Facts(loader_workers=2 if training.own_checkpoints else 0)
    return LessMemory(training.options.memory, training.placement, training.model_dir or folder, is_saved, assumed)


def _script_seed(folder: Path, training: Training, seed: int | None) -> int:
    """That of the unfinished script in this folder. Otherwise a new one, which is recorded."""
    if training.options.resume == "auto" and (record := ScriptRecord.read(folder)):
        return record.seed
    if seed is None:  # Nodes may share no folder, and may have other ranks in the next job, so all need one seed.
        is_alone = not training.shares_state_dir
        seed = random.SystemRandom().getrandbits(31) if is_alone else zlib.crc32(os.fsencode(folder)) >> 1
    try:
        ScriptRecord(seed).write(folder)
    except OSError as failure:
        raise UsageError(f"Cannot train in {folder}: {failure.strerror}. Make it writable, with free space.") from None
    return seed


def _saved_by_script(record: TrainingRecord | None) -> Fingerprint | None:
    return record.fingerprint if record and record.saved else None


@contextmanager
def _pickled(training: Training, folder: Path) -> Iterator[Path]:
    """Put `main` in a file for the workers. Yields the file that will hold its value."""
    path = scratch_folder(folder) / "main"
    value = path.with_suffix(worker.RESULT)
    try:
        # Not torch's pickler, which would share a network's tensors between the workers. cloudpickle, since classes
        # in an app's main.py cannot be imported by name.
        content = cloudpickle.dumps((training.main, training.fingerprint))
    except (TypeError, pickle.PicklingError) as failure:
        raise UnpicklableError(f"{training.name} cannot be sent to a worker process ({failure}).") from None
    try:
        try:
            path.parent.mkdir(exist_ok=True)
            value.unlink(missing_ok=True)
            path.touch(mode=0o600)  # A request may hold a password.
            path.write_bytes(content)
        except OSError as failure:
            raise UsageError(f"Cannot train in {folder}: {failure.strerror}. Free some space there.") from None
        yield value
    finally:
        with suppress(OSError):
            path.unlink(missing_ok=True)
            value.unlink(missing_ok=True)
            path.parent.rmdir()


def _judge(
    training: Training, context: WorkerContext, endings: dict[str, str], job_folder: Path, exited_cleanly: bool
) -> Verdict | None:
    """Workers can exit with 0 without having trained to the end. Fills `endings`, by each trainer's state folder."""
    with suppress(OSError, ValueError):
        path = endings_file(job_folder, context.job_id)
        endings.update(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
        path.unlink()
    own = training.own_checkpoints
    has_trained = own.on_end() if own else bool(endings) or not callable(training.main)
    if not exited_cleanly:
        return None
    if not has_trained:
        evidence = "Its workers ended without an error, but no training ran to its end."
        remedy = "Check that it trains for at least one epoch, and that nothing exits before."
        return Verdict("exception", f"{training.name} did not train", None, evidence, remedy)
    if own:
        replace(TrainingRecord.read(context.state_dir) or TrainingRecord(), status="completed").write(context.state_dir)
    return _INTERRUPTED if "interrupted" in endings.values() else None


def same_import_path() -> dict[str, str]:
    """The variable that lets a worker import what this process can."""
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path)))}
