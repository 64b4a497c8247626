"""The process between a supervisor and its workers, which runs torch elastic.

Elastic takes over signal handlers, variables and the error stream, and can block for minutes. In a process of its own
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
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from monai_ddp_ext.diagnose.records import Ending, Outcome
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import processes
from monai_ddp_ext.launch.watch import Order, Watch


class Agent:
    def __init__(self, supervisor: Connection, supervisor_pid: int) -> None:
        self._supervisor, self._supervisor_pid = supervisor, supervisor_pid
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._stop_signal: int | None = None
        self._has_workers = False

    def serve(self, flags: list[str]) -> NoReturn:
        processes.adopt_orphans()
        self._note_signals()
        threading.Thread(target=self._listen, daemon=True).start()
        stderr = _silence_elastic()
        try:
            from monai_ddp_ext.launch.elastic import Elastic

            elastic = Elastic(flags)
            while order := self._orders.get():
                elastic.meet(order.command, len(order.envs), order.attempt)
                self._has_workers = True
                outcome = Watch(elastic, order, stderr, lambda text: self._send("warning", text)).run(self._stopping)
                self._has_workers = False
                self._send("outcome", asdict(outcome))
        except UsageError as failure:
            self._send("refusal", str(failure))
        except Exception:
            self._send("breakdown", traceback.format_exc())
        self._exit()

    def _note_signals(self) -> None:
        """A scheduler signals every process of a job, not only the supervisor."""

        def note(number: int, _: object) -> None:
            self._stop_signal = self._stop_signal or number

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, note)
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "none"

    def _stopping(self) -> int | None:
        return self._stop_signal

    def _listen(self) -> None:
        # A process that the supervisor's host forked can hold the socket open, so the parent is checked too.
        with suppress(EOFError, OSError):
            while os.getppid() == self._supervisor_pid:
                if self._stop_signal and not self._has_workers:
                    self._send("outcome", asdict(Outcome([], [Ending("stopped", signal=self._stop_signal)])))
                    break
                if self._supervisor.poll(0.1):
                    kind, content = self._supervisor.recv()
                    if kind == "stop":
                        self._stop_signal = content
                    else:
                        self._orders.put(Order(**content))
        self._exit()

    def _send(self, kind: str, content: Any) -> None:
        with suppress(OSError):
            self._supervisor.send((kind, content))

    def _exit(self) -> NoReturn:
        processes.kill_all(processes.descendants)
        processes.reap_orphans()
        os._exit(0)


def _silence_elastic() -> int:
    """Our report says what elastic's log and its sockets' C++ warnings would. Returns the real error stream."""
    logging.disable()
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.stderr = os.fdopen(stderr, "w", buffering=1, errors="backslashreplace")
    return stderr


def main() -> None:
    Agent(Connection(int(sys.argv[1])), int(sys.argv[2])).serve(sys.argv[3:])
