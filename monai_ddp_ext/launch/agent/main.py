"""The process between a supervisor and its workers, which runs torch elastic.

Elastic reads variables, writes to the error stream, and can block for minutes. In a process of its own
it disturbs no server that supervises a job, and each of the two cleans up if the other is killed.
"""

import logging
import os
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.compat.private import version_remedy
from monai_ddp_ext.diagnose.job.records import Ending, Outcome
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import processes, streams
from monai_ddp_ext.launch.agent.watch import AttemptSpec, Watch, tolerated


class Agent:
    def __init__(self, supervisor: Connection, supervisor_pid: int, kill_pipe: int) -> None:
        self._supervisor, self._supervisor_pid, self._kill_pipe = supervisor, supervisor_pid, kill_pipe
        self._specs: queue.SimpleQueue[AttemptSpec] = queue.SimpleQueue()
        self._stop_signal: int | None = None
        self._has_workers = False
        self._watch: Watch | None = None

    def serve(self, flags: list[str]) -> NoReturn:
        """Elastic gets a thread of its own, where it may block."""
        processes.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._request_stop)  # a scheduler signals every process of a job
        threading.Thread(target=self._run_attempts, args=(flags, _silence_elastic()), daemon=True).start()
        # A process that the supervisor's host forked can hold the socket open, so the parent is checked too.
        with suppress(EOFError, OSError):
            while os.getppid() == self._supervisor_pid:
                if self._stop_signal and not self._has_workers:
                    self._send("outcome", asdict(Outcome([], [Ending("stopped", signal=self._stop_signal)])))
                    break
                if self._supervisor.poll(0.5):
                    kind, content = self._supervisor.recv()
                    if kind == "stop":
                        self._request_stop(content)
                    else:
                        self._specs.put(AttemptSpec(**content))
        if self._has_workers and self._watch:
            self._watch.abandon()
        processes.kill_all(processes.descendants)
        processes.reap_orphans()
        os._exit(0)

    def _request_stop(self, number: int, _: object = None) -> None:
        self._stop_signal = self._stop_signal or number

    def _run_attempts(self, flags: list[str], stderr: int) -> None:
        try:
            from monai_ddp_ext.launch.agent.elastic import Elastic

            elastic, warn = Elastic(flags), partial(self._send, "warning")
            torch_compat.COLLECTIVE_COUNTS.available(warn=warn)
            while True:
                spec = self._specs.get()
                os.environ.update(spec.envs[0])
                if elastic.endpoint:
                    self._send("rendezvous", elastic.endpoint)
                elastic.rendezvous(len(spec.envs), spec.attempt)
                self._has_workers = True
                self._watch = Watch(elastic, spec, stderr, self._kill_pipe, warn)
                outcome = self._watch.run(lambda: self._stop_signal)
                if all(ending.kind == "finished" for ending in outcome.endings):
                    with tolerated("tell waiting nodes that the job is done", warn):
                        elastic.close()
                self._send("outcome", asdict(outcome))
                self._has_workers = False
        except UsageError as failure:
            self._send("refusal", str(failure))
        except (AttributeError, ImportError, NotImplementedError) as failure:
            if self._has_workers:
                self._send("breakdown", traceback.format_exc())
            else:
                self._send("refusal", f"The workers cannot be started ({failure}). {version_remedy('torch')}")
        except BaseException:
            self._send("breakdown", traceback.format_exc())

    def _send(self, kind: str, content: Any) -> None:
        with suppress(OSError):
            self._supervisor.send((kind, content))


def _silence_elastic() -> int:
    """Our report says what elastic's log and its sockets' C++ warnings would. Returns the real error stream."""
    logging.disable()
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.stderr = os.fdopen(stderr, "w", buffering=1, errors="backslashreplace")
    return stderr


def main() -> None:
    streams.open_closed_streams()
    end, supervisor_pid, kill_pipe = map(int, sys.argv[1:4])
    Agent(Connection(end), supervisor_pid, kill_pipe).serve(sys.argv[4:])
