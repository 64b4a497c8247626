"""The one MLflow run that a training's handlers share: when it begins, which run it continues, and how it ends."""

import json
import logging
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from monai_ddp_ext import notices
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers.mlflow.folds import Folds
from monai_ddp_ext.handlers.mlflow.system import SystemSampler
from monai_ddp_ext.handlers.mlflow.values import MAX_ELEMENTS, Number, metric_key, numbers, whole_step
from monai_ddp_ext.launch import attempt
from monai_ddp_ext.redaction import redact_known
from monai_ddp_ext.tracking.writer.spool import Batch, Header, Point, Status, find_spools, job_home, now, user_home
from monai_ddp_ext.tracking.writer.store import store_path, usable_uri
from monai_ddp_ext.tracking.writer.writer import Entry, Writer
from monai_ddp_ext.variables import JOB_MARK, SKIPPED_NAMES, STATE_DIR, STORE_POLICY

logger = logging.getLogger(__name__)

FORMAT = 1


class Destination(NamedTuple):
    uri: str
    experiment: str
    name: str | None


_open: dict[Destination, "SharedRun"] = {}
_made: Counter[Destination] = Counter()
_writers: list[Writer] = []  # those that may still be delivering


def _forget_parent() -> None:
    _open.clear()
    _made.clear()
    _writers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


def shared_run(destination: Destination, artifact_location: str | None, is_trainer: bool = False) -> "SharedRun":
    """This process's open run for `destination`, or a new one.

    As in MONAI, no name means any run of the experiment: the one that is training, or else the latest. A trainer
    does not take a named run that has had its own.
    """
    if destination.name is None:
        known = [run for run in reversed(_open.values()) if run.destination[:2] == destination[:2]]
        free = [run for run in known if not (is_trainer and run.destination.name and run.folds.has_trained)]
        destination = next((run.destination for run in [*(run for run in known if run.depth), *free]), destination)
    if destination not in _open:
        _open[destination] = SharedRun(destination, artifact_location)
    return _open[destination]


class SharedRun:
    """Until `begin`, nothing is written, because a checkpoint may yet say that an earlier run goes on."""

    def __init__(self, destination: Destination, artifact_location: str | None) -> None:
        self.destination = destination
        self.engines: list[object] = []  # those now running, outermost first, once for each handler
        self.folds = Folds()
        self.close_asked = False
        self.datasets: dict[str, str] = {}  # digest: name
        self._artifact_location = artifact_location
        self._slot = json.dumps([destination.experiment, destination.name, _made[destination]])
        _made[destination] += 1
        self._writer: Writer | None = None
        self._saved: Mapping[str, Any] | None = None
        self._early: list[Entry] = []
        self._early_points: list[Entry] = []
        self._params: set[str] = set()
        self._tags: dict[str, str] = {}
        self._repeats: Counter[tuple[str, int]] = Counter()
        self._warned: set[str] = set()
        self._sampling: tuple[float, int] | None = None
        self._sampler: SystemSampler | None = None
        # Unlike atexit, this also runs at the end of a multiprocessing child, and never in a fork of ours.
        self._at_exit = Finalize(None, self._exit, exitpriority=10)

    @property
    def is_open(self) -> bool:
        return _open.get(self.destination) is self

    @property
    def has_begun(self) -> bool:
        return self._writer is not None

    @property
    def depth(self) -> int:
        return len(set(map(id, self.engines)))

    def begin(self) -> Writer:
        if self._writer is None:
            with suppress(Exception):  # the writer tries again, and reports
                usable_uri(self.destination.uri)
            header = self._header()
            _writers[:] = [writer for writer in _writers if not writer.done]
            for writer in _writers:
                if writer.header.token == header.token:
                    writer.hand_over()
            self._writer = Writer(header, self._homes(), self._saved["lost"] if self._saved else 0)
            _writers.append(self._writer)
            # A continued training did its opening validation the first time.
            for entry in self._early if self._saved else self._early + self._early_points:
                self._writer.put(entry)
            self._early, self._early_points = [], []
            if skipped := os.environ.get(SKIPPED_NAMES):
                self.log(Batch(tags={"ddp.skipped": skipped}))
            if self._saved:
                self._repeats = Counter({(key, step): count for key, step, count in self._saved["repeats"]})
        if self._sampling and not self._sampler:
            period = self._sampling[0] * self._sampling[1]
            self._sampler = SystemSampler(partial(_log_system, self._writer, period), *self._sampling)
        return self._writer

    def sample_system(self, interval: float, samples: int) -> None:
        self._sampling = self._sampling or (interval, samples)

    def log_metrics(self, metrics: Mapping[Any, Any], step: Any) -> None:
        # A validation inside a training can give one step many values, as can a caller that gives no step.
        repeatable = self.depth != 1 or step is None
        step = whole_step(step)
        found: list[tuple[str, Number, int]] = []
        for name, value in metrics.items():
            for path, number in numbers(str(name), value):
                if number is None:
                    self.warn_once(f"'{path}' is not logged: it is neither a number nor up to {MAX_ELEMENTS} of them.")
                    continue
                key, repeat = metric_key(path), 0
                if key != path:
                    self.warn_once(f"MLflow does not allow the name '{path}'. It is logged as '{key}'.")
                if repeatable:
                    repeat = self._repeats[key, step]
                    self._repeats[key, step] += 1
                found.append((key, number, repeat))
        if notices.tags != self._tags:
            self._tags = dict(notices.tags)
            self.log(Batch(tags=self._tags))
        entry = partial(_add_points, found, now(), step)
        if self._writer:
            self._writer.put(entry)
        else:
            self._early_points.append(entry)

    def log_params(self, params: Mapping[Any, Any]) -> None:
        """A parameter keeps its first value, since MLflow allows no other."""
        named = {metric_key(str(key)): str(value) for key, value in params.items()}
        if new := {key: value for key, value in named.items() if key not in self._params}:
            self._params.update(new)
            self.log(Batch(params=new))

    def log_opening_params(self, params: Mapping[str, Any]) -> None:
        """An engine's own. A continued run has them already, and its `epoch_length` may since have changed."""
        new = {key: str(value) for key, value in params.items() if key not in self._params}
        self._params.update(new)
        if new and not self._saved:
            entry = partial(Batch.extend, later=Batch(params=new))
            self._writer.put(entry) if self._writer else self._early_points.append(entry)

    def log(self, batch: Batch) -> None:
        # Everyone who can open the run sees these, and a script may log its whole config.
        params, tags = ({key: redact_known(text) for key, text in part.items()} for part in (batch.params, batch.tags))
        entry = partial(Batch.extend, later=replace(batch, params=params, tags=tags))
        if self._writer:
            self._writer.put(entry)
        else:
            self._early.append(entry)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            logger.warning(message)

    def state_dict(self) -> dict[str, Any]:
        writer = self.begin()
        if self.is_open:
            writer.secure()
        return {
            "format": FORMAT,
            "token": writer.header.token,
            "run_id": writer.header.run_id,
            "name": writer.header.name,
            "started": writer.header.started,
            "lost": writer.lost,
            "repeats": [[key, step, count] for (key, step), count in self._repeats.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise UsageError(
                f"The saved MLflow state has format {state['format']}, and this version reads {FORMAT}. "
                "Upgrade monai-ddp-ext."
            )
        if self._saved == state:  # A resume within an epoch loads twice.
            return
        if self._writer:
            # Too late to go unseen: the run has begun, so it is left, or handed to a writer that checks each step.
            same = self._writer.header.token == state["token"]
            self._stop_sampling()
            self._writer.close(None if same else "KILLED")
            self._writer = None
        self._saved = state

    def is_other_than(self, state: Mapping[str, Any]) -> bool:
        return self._writer is not None and self._writer.header.token != state.get("token")

    def engine_ended(self, status: Status) -> None:
        """The outermost engine has returned or raised."""
        if not self.is_open:  # in a fork of the training process
            return
        if status == "FINISHED" and not self.close_asked:
            self._stop_sampling()
            self.begin().flush()
        elif status != "FINISHED" and _state_dir():
            self._end(None, wait=False)  # the supervisor may restart this worker, and is waiting for its error
        else:
            self._end(status)

    def close(self) -> None:
        if self.depth:
            self.close_asked = True
        else:
            self._end("FINISHED")

    def _end(self, status: Status | None, wait: bool = True) -> None:
        if self.is_open:
            del _open[self.destination]
            self._at_exit.cancel()
            self._sampling = None
            self._stop_sampling()
            if self._writer or self._early or self._early_points:
                writer = self.begin()
                writer.close(status, wait)
                if wait and not writer.done:
                    Finalize(None, _last_try, (writer, status), exitpriority=10)

    def _exit(self) -> None:
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self._end(None if _state_dir() else "KILLED" if self.depth else "FAILED" if crashed else "FINISHED")

    def _stop_sampling(self) -> None:
        if self._sampler:
            self._sampler.stop()
            self._sampler = None

    def _homes(self) -> list[Path]:
        """Where the spool may lie, best first. The user's folder may be on another disk when the first is full."""
        if state_dir := _state_dir():
            return [job_home(state_dir), user_home()]
        if store := store_path(self.destination.uri):
            return [store.with_name(f"{store.name}.spool"), user_home()]
        return [user_home()]

    def _header(self) -> Header:
        uri, experiment, name = self.destination
        name = name or f"run_{time.strftime('%Y%m%d_%H%M%S')}"
        header = Header(uri, experiment, name, uuid.uuid4().hex, now(), artifact_location=self._artifact_location)
        if state_dir := _state_dir():
            job = os.environ.get(JOB_MARK)
            header = replace(header, state_dir=str(state_dir), job=job, attempt=attempt(), slot=self._slot)
            if (policy := os.environ.get(STORE_POLICY, "repair")) != "repair":
                header = replace(header, policy=policy)
        earlier = self._saved or self._left_by_last_attempt(header)
        if earlier is None:
            return header
        return replace(header, continued=True, **{key: earlier[key] for key in ("token", "run_id", "name", "started")})

    def _left_by_last_attempt(self, ours: Header) -> Mapping[str, Any] | None:
        if ours.attempt:
            for _, header in reversed(find_spools(self._homes())):
                same = (header.job, header.uri, header.slot) == (ours.job, ours.uri, ours.slot)
                if same and header.status is None and header.attempt < ours.attempt:
                    return vars(header)
        return None


def _state_dir() -> Path | None:
    folder = os.environ.get(STATE_DIR)
    return Path(folder) if folder else None


def _add_points(found: list[tuple[str, Number, int]], timestamp: int, step: int, batch: Batch) -> None:
    for key, number, repeat in found:
        batch.points.append(Point(key, number() if callable(number) else number, timestamp, step, repeat))


def _log_system(writer: Writer, period: float, metrics: dict[str, float]) -> None:
    """Steps count periods since the run began, so they go on rising after a restart."""
    timestamp = now()
    step = max(int((timestamp - writer.header.started) / 1000 / period) - 1, 0)
    writer.put(partial(_add_points, [(key, float(value), 0) for key, value in metrics.items()], timestamp, step))


def _last_try(writer: Writer, status: Status | None) -> None:
    if not writer.done:
        writer.close(status)
