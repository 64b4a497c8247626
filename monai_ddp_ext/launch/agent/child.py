"""One worker, as its agent sees it."""

import json
import math
import os
import signal
import socket
import statistics
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO

from monai_ddp_ext.diagnose.job.frames import Frame, frames_in, is_in_collective
from monai_ddp_ext.diagnose.job.hangs import Snapshot, least_limit
from monai_ddp_ext.diagnose.job.records import Raised, WorkerRecord
from monai_ddp_ext.launch import processes, protocol
from monai_ddp_ext.launch.agent.activity import Activity
from monai_ddp_ext.launch.crash_dump import with_one_stack
from monai_ddp_ext.launch.output import Relay
from monai_ddp_ext.launch.worker import stack_reporter
from monai_ddp_ext.launch.worker.heartbeat import DONE
from monai_ddp_ext.launch.worker.waiting import Waiting
from monai_ddp_ext.variables import BACKEND, CHANNEL

_BULK_BYTES = 2**20


class Child:
    def __init__(
        self,
        argv: Sequence[str],
        env: dict[str, str],
        record: WorkerRecord,
        stdout: IO[str] | int | None,
        stderr: Relay,
        kill_pipe: int,
        hang_timeout: float | str,
    ) -> None:
        self._end, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 * protocol.LARGEST_MESSAGE)
        kill_pipe = processes.reopen_read_end(kill_pipe)
        try:
            self.process = subprocess.Popen(
                argv,
                env={**env, CHANNEL: protocol.address(theirs)},
                stdout=stdout,
                stderr=stderr.write_end,
                pass_fds=(theirs.fileno(), kill_pipe),
                start_new_session=True,
            )
            processes.kill_group_on_close(kill_pipe, self.process.pid)
        finally:
            theirs.close()
            os.close(kill_pipe)
            stderr.start()
        self._on_nccl = env.get(BACKEND) == "nccl"
        self._stderr, self._activity = stderr, Activity(self.process.pid, least_limit(hang_timeout))
        self.record = replace(record, pid=self.process.pid)
        self._started = self._progressed = self._worked = self._moved = self._ran = self._answered = time.monotonic()
        self._could_not_print = -math.inf
        self._last_heartbeat: float | None = None
        self._steps: deque[float] = deque(maxlen=50)
        self._frames: list[Frame] = []
        self._collectives: dict[str, int] = {}
        self._unfinished: bool | None = None
        self._waiting: Waiting | None = None
        self.last_collectives: dict[str, int] = {}  # how many it had started when its script ended
        self._ready = self._dumped = False
        self._sent: set[int] = set()
        self.has_answered, self.is_examining = True, False
        self._exit_time: float | None = None
        threading.Thread(target=self._await_exit, daemon=True).start()

    def _await_exit(self) -> None:
        """Wait in a thread to get an exact exit time, which tells which worker died first."""
        self.process.wait()
        self._exit_time = time.time()

    @property
    def is_running(self) -> bool:
        return self.record.ended is None

    @property
    def has_failed(self) -> bool:
        return self.record.error is not None or bool(self.record.exit_code)

    def update(self) -> None:
        exit_time = self._exit_time  # read first: once it is set, all the worker's messages are in the socket
        with suppress(OSError, json.JSONDecodeError):
            while data := self._end.recv(2 * protocol.LARGEST_MESSAGE, socket.MSG_DONTWAIT):
                self._take(json.loads(data))
        if exit_time and self.is_running:
            self.record.ended, self.record.exit_code = exit_time, self.process.returncode
            self.record.ended_by_us = self._was_ended_by_us(self.process.returncode)
            self.record.seconds = round(time.monotonic() - self._started, 1)

    def _was_ended_by_us(self, exit_code: int) -> bool:
        if -exit_code in (signal.SIGKILL, signal.SIGBUS):
            return -exit_code in self._sent  # it may have been dying already: freeing a GPU takes seconds
        return bool(self._sent) or -exit_code == stack_reporter.stack_signal()

    def _take(self, message: protocol.Message) -> None:
        now, record = time.monotonic(), self.record
        match message["kind"]:
            case "ready":
                self._ready = True
            case "heartbeat":
                if self._last_heartbeat is not None:
                    self._steps.append((now - self._last_heartbeat) / max(1, message["count"] - record.beats))
                record.phase, record.beats = message["phase"], message["count"]
                self._progressed, self._last_heartbeat = now, None if record.phase == DONE else now
                self._frames, self._waiting, record.pending = [], None, None
            case "stack":
                frames = [Frame(*frame) for frame in message["frames"]]
                if message["collectives"] != self._collectives:
                    self._progressed = now
                if frames != self._frames:
                    self._moved = now
                self._frames, self._collectives = frames, message["collectives"]
                self._unfinished = message["unfinished"]
                self._waiting = message["waiting"] and Waiting(**message["waiting"])
                self.has_answered, self._answered, self._dumped = True, now, False
                if not record.ended_by_us:
                    record.pending = message["pending"] and Raised.from_dict(message["pending"])
            case "error" if not record.ended_by_us:
                record.error = Raised.from_dict(message["error"])
            case "examining":
                self.is_examining = message["is_on"]
            case "notice":
                record.notices.append(message["notice"])
            case "returned":
                record.returned, self.last_collectives = time.time(), message["collectives"]

    def has_progressed_within(self, seconds: float) -> bool:
        return time.monotonic() - self._progressed < seconds

    def ask(self) -> None:
        """Ask the worker's stack reporter for its stack. The answer comes with a later `update`."""
        if self._ready and self.is_running and self.has_answered:
            self.has_answered, self._answered = False, time.monotonic()
            protocol.post(self._end)

    def examine(self) -> None:
        now = time.monotonic()
        if not self._activity.is_stopped():
            self._ran = now
        is_asleep = bool(self._frames) and "sleep(" in self._frames[-1].source
        if self._activity.has_worked(self._waiting, is_asleep):
            self._worked = now
        if is_in_collective(self._frames) and self._activity.bytes_moved >= _BULK_BYTES:
            self._progressed = now  # one long transfer

    def dump_stack(self) -> None:
        """Get an unresponsive worker's stack from faulthandler. That prints to stderr, so use it only for a hang."""
        if not (self.has_answered or self._dumped) and self.is_running and not self._activity.is_stopped():
            self._dumped = True
            self.process.send_signal(stack_reporter.stack_signal())
            time.sleep(0.3)
            _, found, dump = self._stderr.tail().rpartition("(most recent call first):")
            self._frames = frames_in(dump)[::-1] if found else []

    def reset_timers(self) -> None:
        """Restart the hang timers, after the agent itself was suspended."""
        self._progressed = self._worked = self._ran = time.monotonic()

    def note_blocked_output(self) -> None:
        """Time in which the job's output is not being read does not count towards a hang."""
        self._could_not_print = time.monotonic()

    def snapshot(self, left: Sequence[dict[str, int]] = ()) -> Snapshot:
        """`left` holds the `last_collectives` of other workers."""
        now = time.monotonic()
        outran = any(count > last.get(group, count) for last in left for group, count in self._collectives.items())
        is_unresponsive = not self.has_answered and now - self._answered > 0.4
        return Snapshot.at(
            self._frames if self._dumped or not is_unresponsive else [],
            rank=self.record.rank,
            without_progress=now - max(self._progressed, self._could_not_print),
            without_work=now - max(self._worked, self._moved, self._progressed),
            without_moving=now - self._moved,
            stopped=now - max(self._ran, self._progressed) if self._activity.is_stopped() else None,
            stopped_child=self._activity.stopped_child,
            step=(statistics.median(self._steps) if self._steps else 0.0) if self._last_heartbeat else None,
            collectives=self._collectives if self.has_answered else {},
            is_unresponsive=is_unresponsive,
            unfinished=(outran or None) if self._unfinished is None else self._unfinished,
            on_nccl=self._on_nccl and bool(self._collectives),
        )

    @property
    def signal_handling(self) -> protocol.Message:
        """What it last said of that: whether it `saves_on_signal`, and whether its script `has_handler`."""
        return next((notice for notice in reversed(self.record.notices) if "saves_on_signal" in notice), {})

    def send_signal(self, number: int, whole_group: bool = True) -> None:
        """Signal the worker. Its exit then no longer counts as a failure of its own."""
        self.update()
        if self.is_running:
            self.record.ended_by_us = True
            self._sent.add(number)
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if whole_group else os.kill)(self.process.pid, number)
                os.killpg(self.process.pid, signal.SIGCONT)

    def close(self) -> WorkerRecord:
        self.update()
        self.record.stderr = with_one_stack(self._stderr.tail())
        self._end.close()
        return self.record
