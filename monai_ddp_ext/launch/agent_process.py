"""The supervisor's connection to its agent process."""

import logging
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from monai_ddp_ext.diagnose.job.records import Ending, Outcome
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import processes, protocol, streams
from monai_ddp_ext.launch.job import SAVE_TIMEOUT, Job
from monai_ddp_ext.launch.stopping import StopRequests
from monai_ddp_ext.variables import JOB_MARK

logger = logging.getLogger(__name__)

# MONAI Label's Stop kills the agent, each worker and only then the supervisor, and gives up if one is gone already.
PAUSE_AFTER_SIGNAL = 1.0
_SIGKILL = 9  # Windows' `signal` lacks it.


def pause_after_kill(outcome: Outcome, has_restarts_left: bool) -> float:
    """Seconds to wait, since whoever killed a worker may be about to end the supervisor too.

    A restart after a worker's SIGKILL need not wait. Its agent has reported it, so this is not MONAI Label's Stop. And
    if the supervisor is killed next, the new workers end with it.
    """
    was_sigkill = any(record.exit_code == -_SIGKILL and not record.ended_by_us for record in outcome.records)
    return 0.0 if was_sigkill and has_restarts_left and outcome.can_rendezvous_again else PAUSE_AFTER_SIGNAL


class AgentLink:
    """Starts the agent at once, so that it imports torch while the supervisor checks the machine."""

    def __init__(self, job: Job, env: dict[str, str]) -> None:
        streams.open_closed_streams()
        self._job_id = uuid.uuid4().hex
        job_ids = f"{os.environ.get(JOB_MARK, '')} {self._job_id}".strip()  # a worker may supervise a job itself
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        theirs.settimeout(None)
        # Both we and the agent hold the writing end. The workers are killed when neither does.
        read_end, self._kill_pipe = os.pipe()
        arguments = [theirs.fileno(), os.getpid(), read_end, f"--max-restarts={job.max_restarts}", *job.torchrun]
        with theirs, open(read_end, "rb"):
            self._process = subprocess.Popen(
                [*protocol.python_command("monai_ddp_ext.launch.agent.main"), *map(str, arguments)],
                env={**env, JOB_MARK: job_ids},
                cwd=job.cwd,
                pass_fds=[theirs.fileno(), read_end, self._kill_pipe],
                start_new_session=True,
            )
        self._agent, self._env = Connection(ours.detach()), env
        self.is_usable, self._is_alone, self._has_cleaned_up = True, True, True

    def run(self, job: Job, attempt: int, may_restart: bool, stop: StopRequests) -> Outcome:
        placement, interpreter = job.placement, os.environ.get("PYTHON_EXEC") or sys.executable
        entry = protocol.python_command("monai_ddp_ext.launch.worker.main", interpreter) if job.python else []
        changed = {name: value for name, value in job.env.items() if self._env.get(name) != value}
        spec = {
            "attempt": attempt,
            "command": [*entry, *map(str, job.argv)],
            "envs": [changed | placement.environment(rank, job.show_spare_gpus) for rank in range(placement.workers)],
            "devices": [placement.device_name(rank) for rank in range(placement.workers)],
            "hang_timeout": job.hang_timeout,
            "stop_timeout": job.stop_timeout,
            "may_restart": may_restart,
            "log_dir": job.log_dir and str(job.log_dir),
        }
        self._has_cleaned_up = False
        self._send("run", spec)
        kind, content = self._await(stop, job.stop_timeout + SAVE_TIMEOUT + 10)
        if kind == "outcome":
            self._has_cleaned_up = bool(content["records"])
            return Outcome.from_dict(content)
        if kind == "silence":
            stop.sleep(PAUSE_AFTER_SIGNAL)
        self.close()
        if kind == "refusal":
            raise UsageError(content)
        if kind == "breakdown":
            return Outcome([], [Ending("broke", error=content)])
        ending = Ending("vanished", signal=max(0, -self._process.returncode) or None)
        return Outcome([], [ending], can_rendezvous_again=self._is_alone)

    def _await(self, stop: StopRequests, time_to_stop: float) -> tuple[str, Any]:
        deadline = None
        with suppress(EOFError, OSError):
            while not stop.is_urgent and (deadline is None or time.monotonic() < deadline):
                if stop.signal and deadline is None:
                    self._send("stop", stop.signal)
                    deadline = time.monotonic() + time_to_stop
                if self._agent.poll(0.2):
                    kind, content = self._agent.recv()
                    if kind == "warning":
                        logger.warning(content)
                    elif kind == "rendezvous":
                        self._is_alone = False
                        logger.info("Waiting for the other nodes at %s.", content)
                    else:
                        return kind, content
        return "silence", None

    def _send(self, kind: str, content: Any) -> None:
        with suppress(OSError):
            self._agent.send((kind, content))

    def close(self) -> None:
        """End the agent and everything under it."""
        if self.is_usable:
            self.is_usable = False
            with suppress(OSError), socket.socket(fileno=os.dup(self._agent.fileno())) as end:
                end.shutdown(socket.SHUT_RDWR)  # unlike closing, this also ends a forked process's copy
            self._agent.close()
            os.close(self._kill_pipe)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=4)
            self._process.kill()
            self._process.wait()
            if not self._has_cleaned_up:
                processes.kill_all(lambda: processes.of_job(self._job_id))
