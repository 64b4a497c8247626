"""The supervisor's hold on its agent process."""

import logging
import os
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from monai_ddp_ext.devices import Placement
from monai_ddp_ext.diagnose.records import Ending, Outcome
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import channel, processes
from monai_ddp_ext.launch.job import Job
from monai_ddp_ext.launch.stopping import StopRequests

logger = logging.getLogger(__name__)


class AgentLink:
    """Starts the agent at once, so that it imports torch while the supervisor checks the machine."""

    def __init__(self, job: Job, env: dict[str, str]) -> None:
        self._job, self._mark = job, uuid.uuid4().hex
        marks = f"{os.environ.get(channel.JOB_MARK, '')} {self._mark}".strip()  # a worker may supervise a job itself
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        theirs.settimeout(None)
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), f"--max-restarts={job.max_restarts}", *job.torchrun]
            self._process = subprocess.Popen(
                [*channel.python_command("monai_ddp_ext.launch.agent"), *arguments],
                env={**env, channel.JOB_MARK: marks},
                cwd=job.cwd,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._agent = Connection(ours.detach())
        self.is_usable = True

    def run(self, attempt: int, placement: Placement, stop: StopRequests) -> Outcome:
        job, ranks = self._job, range(placement.workers)
        interpreter = os.environ.get("PYTHON_EXEC")
        entry = channel.python_command("monai_ddp_ext.launch.worker", *filter(None, [interpreter]))
        order = {
            "attempt": attempt,
            "command": [*(entry if job.python else ()), *map(str, job.argv)],
            "envs": [placement.environment(rank, job.show_spare_gpus) for rank in ranks],
            "devices": [placement.device_name(rank) for rank in ranks],
            "hang_timeout": job.hang_timeout,
            "stop_timeout": job.stop_timeout,
        }
        self._send("run", order)
        kind, content = self._await(stop)
        if kind == "outcome":
            return Outcome.from_dict(content)
        self.close()
        if kind == "refusal":
            raise UsageError(content)
        if kind == "breakdown":
            return Outcome([], [Ending("broke", error=content)])
        return Outcome([], [Ending("vanished", signal=max(0, -self._process.returncode) or None)])

    def _await(self, stop: StopRequests) -> tuple[str, Any]:
        deadline = None
        with suppress(EOFError, OSError):
            while not stop.is_urgent and (deadline is None or time.monotonic() < deadline):
                if stop.signal and deadline is None:
                    self._send("stop", stop.signal)
                    deadline = time.monotonic() + self._job.stop_timeout + 10
                if self._agent.poll(0.05):
                    kind, content = self._agent.recv()
                    if kind != "warning":
                        return kind, content
                    logger.warning(content)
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
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=4)
            if self._process.returncode != 0:
                self._process.kill()
                self._process.wait()
                processes.kill_all(lambda: processes.marked(self._mark))
