"""One attempt of one worker as a plain subprocess, where the agent cannot run.

The agent needs POSIX signals, process groups and inherited sockets. Without them there is one worker, no restart and no
hang detection. The worker leaves its error in a file, so the report still names the cause.
"""

import json
import logging
import os
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from monai_ddp_ext.compat.system import why_unsupervised
from monai_ddp_ext.devices.gpus import MASK
from monai_ddp_ext.diagnose.job.records import Ending, Outcome, Raised, WorkerRecord
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import processes, protocol, streams
from monai_ddp_ext.launch.crash_dump import with_one_stack
from monai_ddp_ext.launch.job import SAVE_TIMEOUT, Job
from monai_ddp_ext.launch.output import Output, Relay
from monai_ddp_ext.launch.ranks import NodeRanks, worker_variables
from monai_ddp_ext.launch.stopping import StopRequests
from monai_ddp_ext.variables import JOB_MARK, MESSAGE_FILE, PARENT

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_WAIT_FOR_OUTPUT = 10.0
_FLAGS_FOR_ONE_NODE = ("--standalone", "--nnodes=1", "--nnodes=1:1")


class Unsupervised:
    """Has the interface of `AgentLink`."""

    is_usable = True

    def __init__(self, job: Job, env: dict[str, str]) -> None:
        if flags := [flag for flag in job.torchrun if flag not in _FLAGS_FOR_ONE_NODE]:
            raise UsageError(
                f"{', '.join(flags)} cannot be used without supervision ({why_unsupervised()}). Leave it out to train "
                "on one worker, or use Linux or WSL 2."
            )
        streams.open_closed_streams()
        self._env, self._job_id = env, uuid.uuid4().hex
        _say_what_is_missing()

    def run(self, job: Job, attempt: int, may_restart: bool, stop: StopRequests) -> Outcome:
        entry = protocol.python_command("monai_ddp_ext.launch.worker.main") if job.python else []
        record = WorkerRecord(0, host=socket.gethostname(), device=job.placement.device_name(0))
        with tempfile.TemporaryDirectory(prefix="monai-ddp-", ignore_cleanup_errors=True) as folder:
            messages, started = Path(folder, "messages"), time.monotonic()
            messages.touch()
            env = self._environment(job, messages, attempt)
            output = Output(logger.warning)
            worker, errors = _start([*entry, *map(str, job.argv)], env, job, output)
            self._wait(worker, job, stop, messages, output)
            output.finish(_WAIT_FOR_OUTPUT, lambda: stop.signal)
            for line in messages.read_bytes().splitlines():
                with suppress(ValueError):  # The worker may have been killed in mid-line.
                    _take(record, json.loads(line))
        record.pid, record.exit_code, record.ended_by_us = worker.pid, worker.returncode, bool(stop.signal)
        record.ended, record.seconds = time.time(), round(time.monotonic() - started, 1)
        record.stderr = with_one_stack(errors.tail())
        ending = Ending("failed" if record.exit_code or record.error else "finished")
        return Outcome(
            [record], [Ending("stopped", stop.signal) if stop.signal else ending], can_rendezvous_again=False
        )

    def close(self) -> None:
        processes.kill_all(lambda: processes.of_job(self._job_id))

    def _environment(self, job: Job, messages: Path, attempt: int) -> dict[str, str]:
        with socket.create_server((_LOOPBACK, 0)) as probe:
            master = probe.getsockname()
        env = {**self._env, **job.env, **job.placement.environment(0, job.show_spare_gpus)}
        env |= worker_variables(NodeRanks(), master, self._job_id, attempt=attempt, max_restarts=0)[0]
        if env.get(MASK) == "":
            env[MASK] = "-1"  # On Windows an empty variable counts as unset.
        return env | {
            JOB_MARK: f"{env.get(JOB_MARK, '')} {self._job_id}".strip(),
            MESSAGE_FILE: str(messages),
            PARENT: str(os.getpid()),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            "USE_LIBUV": "0",  # torch for Windows is built without it.
        }

    def _wait(
        self, worker: "subprocess.Popen[bytes]", job: Job, stop: StopRequests, messages: Path, output: Output
    ) -> None:
        while worker.poll() is None and not stop.signal:
            time.sleep(0.05)
        if worker.poll() is None and stop.signal and os.name == "posix":  # On Windows, Ctrl-C has reached it too.
            worker.send_signal(stop.signal)
        deadline = time.monotonic() + job.stop_timeout + SAVE_TIMEOUT * (b"saves_on_signal" in messages.read_bytes())
        while worker.poll() is None and not stop.is_urgent and time.monotonic() < deadline:
            output.drop_if_unread()
            time.sleep(0.05)
        worker.kill()
        worker.wait()
        self.close()


def _start(argv: list[str], env: dict[str, str], job: Job, output: Output) -> tuple["subprocess.Popen[bytes]", Relay]:
    with open(os.devnull, "wb") as null:
        errors = output.errors_to(2 if streams.is_standard(2) else null.fileno())
    stdin = None if streams.is_standard(0) else subprocess.DEVNULL
    stdout = output.stdout if streams.is_standard(1) else subprocess.DEVNULL
    try:
        return subprocess.Popen(argv, env=env, cwd=job.cwd, stdin=stdin, stdout=stdout, stderr=errors.write_end), errors
    finally:
        output.start()


def _take(record: WorkerRecord, message: protocol.Message) -> None:
    if message["kind"] == "error":
        record.error = Raised.from_dict(message["error"])
    elif message["kind"] == "notice":
        record.notices.append(message["notice"])
    elif message["kind"] == "heartbeat":
        record.phase, record.beats = message["phase"], message["count"]


@cache
def _say_what_is_missing() -> None:
    logger.warning(
        "Training on one worker without supervision, because %s: a crash is not restarted, and a hang is not noticed. "
        "A training with checkpoints resumes when you start it again. For several GPUs, use Linux or WSL 2.",
        why_unsupervised(),
    )


def end_with_parent() -> None:
    """Make this worker exit when its parent does. An orphan would keep writing to a folder that is no longer locked."""
    parent = psutil.Process(int(os.environ.pop(PARENT)))

    def watch() -> None:
        with suppress(psutil.Error):
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        processes.kill_all(processes.descendants)
        os._exit(1)

    threading.Thread(target=watch, name="monai-ddp parent watch", daemon=True).start()
