"""The supervisor's threads that keep `status.json` and `progress.html` up to date. No trouble in them reaches a job."""

import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from monai_ddp_ext.status import files
from monai_ddp_ext.status.advice import advice
from monai_ddp_ext.status.page import render
from monai_ddp_ext.status.state import Message, TrainingState, Worker
from monai_ddp_ext.variables import STATUS

logger = logging.getLogger(__name__)

_PERIOD = 2.0  # seconds
_WAIT_AT_END = 5.0  # for a disk that hangs
_FAILURE = ("cause", "summary", "rank", "evidence", "remedy")


class Keeper:
    """For one job on one node. The node with rank 0 writes the files, and the others leave their workers in `scratch`.

    Args:
        details: gives what an integration adds to the status, such as a model's versions.
    """

    def __init__(self, folder: Path, scratch: Path, details: Callable[[], Mapping[str, Any]] = dict) -> None:
        self._folder, self._scratch, self._details = folder, scratch, details
        self._token, self._process, self._started = secrets.token_hex(8), files.this_process(), time.time()
        self._node_file = scratch / f"workers_{self._token}.json"
        self._training = TrainingState({})
        with suppress(Exception):
            self._training = TrainingState(files.read_status(folder) or {})
        self._workers: dict[int, Worker] = {}
        self._devices: Sequence[str] = ()
        self._report: Mapping[str, Any] = {}
        self._advice: dict[str, str] = {}
        self._is_first_node, self._has_warned = True, False
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        self._socket: socket.socket | None = None
        with suppress(OSError):  # Without loopback, the status shows no progress.
            (end := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 0))
            end.settimeout(0.1)
            self._socket = end
        self._receiver = threading.Thread(target=self._receive, name="status receiver", daemon=True)
        self._writer = threading.Thread(target=self._keep_writing, name="status writer", daemon=True)
        self._receiver.start()
        self._writer.start()

    def variables(self) -> dict[str, str]:
        return {STATUS: f"{self._socket.getsockname()[1]} {self._token}"} if self._socket else {}

    def start_attempt(self, devices: Sequence[str], report: Mapping[str, Any]) -> None:
        """`report` has the attempts so far."""
        with self._lock:
            self._devices, self._workers, self._report = devices, {}, {**report, "status": "running"}

    def close(self, report: Mapping[str, Any] | None = None) -> None:
        """Without a report, the job has failed to start."""
        if not self._has_ended.is_set():
            self._report = report or {"status": "failed", "summary": "it could not be started"}
            self._has_ended.set()
            self._writer.join(_WAIT_AT_END)

    def _receive(self) -> None:
        while self._socket:
            try:
                data = self._socket.recv(2**16)
            except OSError:
                if self._has_ended.is_set():
                    return self._socket.close()
                continue
            with suppress(Exception), self._lock:
                if (message := json.loads(data))["token"] == self._token:
                    self._add(message)

    def _add(self, message: Message) -> None:
        worker, kind = self._workers.setdefault(message["rank"], Worker(message["rank"])), message["kind"]
        if kind == "worker":
            worker.pid, worker.device = message["pid"], self._devices[message["local_rank"]]
            self._is_first_node = message["rank"] == message["local_rank"]
        elif kind == "phase":
            worker.phase = message["phase"]
        elif kind == "steps":
            worker.add(message)
        if worker.rank == 0:
            self._training.add(message, time.time())

    def _keep_writing(self) -> None:
        while True:
            if is_last := self._has_ended.is_set():
                self._receiver.join(1)
            try:
                self._write(is_last)
            except Exception as failure:
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("The status in %s cannot be kept up to date: %s", self._folder, failure)
            if is_last:
                return
            self._has_ended.wait(_PERIOD)

    def _write(self, is_last: bool) -> None:
        with self._lock:
            own = [worker.to_dict() for _, worker in sorted(self._workers.items())]
            training, report = self._training.to_dict(), self._report
            left = self._training.seconds_left(own[0]["step_seconds"] if own else None)
            epoch_seconds = [seconds for _, seconds in self._training.epoch_seconds.points()]
        own = [{**worker, "host": socket.gethostname(), "memory": _memory(worker["pid"])} for worker in own]
        if not self._is_first_node:
            if is_last:
                self._node_file.unlink(missing_ok=True)
            else:
                files.write_text(self._node_file, json.dumps({"generator": files.GENERATOR, "workers": own}))
            if (files.read_status(self._folder) or {}).get("supervisor") != self._process:  # a folder of its own
                return
        workers = own + self._other_nodes() if self._is_first_node else own
        status = {
            "format": files.FORMAT,
            "generator": files.GENERATOR,
            "status": report.get("status", "running"),
            "phase": None if is_last else workers[0]["phase"] if workers else "start",
            **training,
            "seconds_left": None if is_last else left,
            "workers": workers,
            **_from_report(report),
            "started": self._started,
            "updated": time.time(),
            "supervisor": self._process,
            **self._details(),
        }
        for name, text in advice(status, epoch_seconds):
            if name not in self._advice and self._is_first_node:
                self._advice[name] = text
                logger.warning("Advice: %s", text)
        status["advice"] = list(self._advice.values())
        files.write_text(self._folder / files.STATUS_FILE, json.dumps(status))
        files.write_text(self._folder / files.PAGE_FILE, render({**status, "folder": str(self._folder)}))

    def _other_nodes(self) -> list[dict[str, Any]]:
        workers = []
        for path in self._scratch.glob("workers_*.json"):
            with suppress(OSError, ValueError):
                if time.time() - path.stat().st_mtime < files.LOST_AFTER:
                    workers += json.loads(path.read_bytes())["workers"]
        return sorted(workers, key=lambda worker: worker["rank"])


def _from_report(report: Mapping[str, Any]) -> dict[str, Any]:
    attempts, status = report.get("attempts", []), report.get("status", "running")
    restarts = attempts if status == "running" else attempts[:-1]
    return {
        "restarts": [{name: each[name] for name in ("cause", "summary", "rank")} for each in restarts],
        "failure": {name: report.get(name) for name in _FAILURE} if status in ("failed", "stopped") else None,
        **{name: report.get(name, []) for name in ("skipped", "warnings", "memory")},
    }


def _memory(pid: int | None) -> int | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss or None if pid else None
    return None
