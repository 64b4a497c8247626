"""One attempt on one node: start the workers, watch them until something ends it, and leave nothing behind."""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from monai_ddp_ext.diagnose.job import hangs
from monai_ddp_ext.diagnose.job.hangs import Snapshot
from monai_ddp_ext.diagnose.job.records import Ending, Outcome, WorkerRecord
from monai_ddp_ext.launch import processes, streams
from monai_ddp_ext.launch.agent.child import Child
from monai_ddp_ext.launch.agent.nodes import SILENCE_AFTER_FAILURE, SILENCE_WHILE_HEALTHY, Nodes
from monai_ddp_ext.launch.agent.outcome import with_other_nodes
from monai_ddp_ext.launch.agent.usage import out_of_memory_kills
from monai_ddp_ext.launch.job import SAVE_TIMEOUT
from monai_ddp_ext.launch.output import Output, Relay
from monai_ddp_ext.launch.worker_log import WorkerLog

if TYPE_CHECKING:
    from monai_ddp_ext.launch.agent.elastic import Elastic

_POLL = 0.1
# Seconds. A failure is to be reported within ten.
_WAIT_FOR_REAL_ERROR = 3.0  # after a worker has only lost its connection
_WAIT_FOR_ANSWERS = 0.5
_WAIT_FOR_EXIT = 3.0  # between SIGTERM and SIGKILL
_WAIT_FOR_HELPERS = 0.5
_WAIT_FOR_EXAMINATION = 60.0  # while a failed worker loads cases again, to find the one at fault
_WAIT_FOR_OUTPUT = 30.0  # to be passed on, after the workers have ended
_MEMORY_KILL_TAKES = 20.0  # from the kernel's decision to the end of a large process
_WAIT_FOR_SIMULTANEOUS = 0.2  # for other failures of the same moment to arrive


@dataclass
class AttemptSpec:
    """What the supervisor tells its agent to run."""

    attempt: int
    command: list[str]
    envs: list[dict[str, str]]
    devices: list[str]
    hang_timeout: float | str
    stop_timeout: float
    may_restart: bool
    log_dir: str | None = None


@contextmanager
def tolerated(task: str, warn: Callable[[str], None]) -> Iterator[None]:
    """For cleaning up after the workers have ended, which must not change their result."""
    try:
        yield
    except Exception as failure:
        warn(f"Could not {task}: {type(failure).__name__}: {failure}")


class Watch:
    def __init__(
        self, elastic: "Elastic", spec: AttemptSpec, stderr: int, kill_pipe: int, warn: Callable[[str], None]
    ) -> None:
        self._elastic, self._spec, self._stderr, self._kill_pipe, self._warn = elastic, spec, stderr, kill_pipe, warn
        self._children: list[Child] = []
        self._output = Output(warn)
        self._is_stopping = self._told_unread = False
        self._warned: set[int | None] = set()
        self._period = hangs.period(spec.hang_timeout)
        self._memory_kills, self._last_memory_kill = out_of_memory_kills(), -math.inf

    def run(self, stop_signal: Callable[[], int | None]) -> Outcome:
        elastic = self._elastic
        elastic.start_workers(self._spec.command, self._start)
        self._output.start()
        state = {"workers": [asdict(child.record) for child in self._children], "may_restart": self._spec.may_restart}
        self._nodes = Nodes(elastic.store, elastic.node, elastic.nodes, state, elastic.nodes_waiting)
        ending = self._watch(stop_signal)
        self._nodes.publish(ending=asdict(ending), knows_cause=ending.kind in ("stopped", "hung", "regrouped"))
        saves = any(child.signal_handling.get("saves_on_signal") for child in self._children)
        follows_stop = ending.kind in ("followed", "failed") and self._another_node_was_stopped()
        self._is_stopping = follows_stop or ending.kind == "stopped"
        if saves and follows_stop:
            # Its workers tell ours at the step's end, and all of them save.
            self._wait(lambda: bool(stop_signal()) or not self._running(), self._spec.stop_timeout + SAVE_TIMEOUT)
            if number := stop_signal():  # A scheduler signals the nodes one after another. Ours may still be saving.
                ending = Ending("stopped", signal=number)
                self._nodes.publish(ending=asdict(ending))
        if ending.kind == "stopped":
            self._end_workers(ending.signal or signal.SIGTERM, self._spec.stop_timeout + SAVE_TIMEOUT * saves)
        elif ending.kind != "finished":
            self._collect_errors_and_stacks(ending)
            self._wait(
                lambda: bool(stop_signal()) or not any(child.is_examining for child in self._running()),
                _WAIT_FOR_EXAMINATION,
            )
            for child in self._running():  # It would put SIGTERM off to the end of a step that cannot end.
                handling = child.signal_handling
                if handling.get("saves_on_signal") and not (handling["has_handler"] or child.has_failed):
                    child.send_signal(signal.SIGKILL, whole_group=False)
            self._end_workers(signal.SIGTERM, _WAIT_FOR_EXIT)
        records = self._clean_up(stop_signal)
        self._nodes.publish(records=[asdict(record) for record in records])
        if saves and ending.kind == "stopped":  # Only rank 0's record says what was saved.
            self._wait(lambda: self._nodes.has_all_records(SILENCE_AFTER_FAILURE), SILENCE_AFTER_FAILURE)
        return with_other_nodes(elastic, self._nodes, ending, records, stop_signal)

    def _another_node_was_stopped(self) -> bool:
        return any(state.get("ending", {}).get("kind") == "stopped" for state in self._nodes.others.values())

    def abandon(self) -> None:
        """From another thread, when the supervisor has died: the other nodes need not wait to notice."""
        if nodes := getattr(self, "_nodes", None):
            nodes.leave()

    def _start(
        self, local_rank: int, env: dict[str, str], out: IO[str] | None, err: IO[str] | None, argv: Sequence[str]
    ) -> None:
        # What all workers share is in our own environment, where elastic's flags can act on it.
        own = dict(self._spec.envs[local_rank].items() - self._spec.envs[0].items())
        record = WorkerRecord(
            int(env["RANK"]), local_rank, self._elastic.node, socket.gethostname(), self._spec.devices[local_rank]
        )
        outputs: tuple[IO[str] | int | None, Relay]
        if folder := self._spec.log_dir:
            outputs = self._output.through(WorkerLog(Path(folder), record.rank, self._spec.attempt), self._stderr)
        else:
            outputs = out or self._output.stdout, self._output.errors_to(err.fileno() if err else self._stderr)
        self._children.append(Child(argv, {**env, **own}, record, *outputs, self._kill_pipe, self._spec.hang_timeout))

    def _watch(self, stop_signal: Callable[[], int | None]) -> Ending:
        timeout, nodes = self._spec.hang_timeout, self._nodes
        silence = SILENCE_WHILE_HEALTHY if isinstance(timeout, str) else min(SILENCE_WHILE_HEALTHY, max(timeout, 10))
        last_turn = last_check = time.monotonic()
        while True:
            self._update()
            if number := stop_signal():
                return Ending("stopped", signal=number)
            if any(child.has_failed for child in self._children):
                return Ending("failed")
            if not self._running():
                return Ending("finished")

            now = time.monotonic()
            if now - last_turn > 5:  # the whole job was suspended
                nodes.reset_timers()
                for child in self._children:
                    child.reset_timers()
            last_turn = now
            self._allow_for_unread_output()
            if any(state.get("ending", {}).get("kind") not in (None, "finished") for state in nodes.others.values()):
                return Ending("followed")
            if nodes.silent(silence):
                return Ending("followed")
            if nodes.newcomers and not any("ending" in state for state in nodes.others.values()):
                return Ending("regrouped")
            if now - last_check >= self._period:
                last_check = now
                self._memory_ran_out()
                processes.reap_orphans(keep=[child.process.pid for child in self._children])
                if timeout != "off" and (stall := self._check_for_hang()):
                    return Ending("hung", stall=stall)
            time.sleep(_POLL)

    def _allow_for_unread_output(self) -> None:
        if seconds := self._output.unread_for:
            for child in self._children:
                child.note_blocked_output()
            is_long = seconds > hangs.least_limit(self._spec.hang_timeout)
            if is_long and not self._told_unread and streams.is_writable(self._stderr):
                self._told_unread = True
                self._warn(f"The job's output has not been read for {seconds:.0f} s. Workers that print wait for that.")

    def _check_for_hang(self) -> hangs.Stall | None:
        """Only workers without recent progress are asked for their stack."""
        for child in self._running():
            if not child.has_progressed_within(self._period):
                child.ask()
        self._wait(lambda: all(child.has_answered for child in self._running()), 0.1)
        for child in self._running():
            if not child.has_progressed_within(self._period):
                child.examine()
        stall = self._judge()
        if stall and stall.is_certain:
            for child in self._running():
                child.dump_stack()
            return self._judge() or stall
        if stall and stall.rank not in self._warned:
            self._warned.add(stall.rank)
            self._warn(stall.evidence)
        return None

    def _judge(self) -> hangs.Stall | None:
        own = [self._snapshot(child) for child in self._running()]
        self._nodes.publish(snapshots=[asdict(snapshot) for snapshot in own])
        for state in self._nodes.others.values():
            if "ending" not in state:
                if "snapshots" not in state:
                    return None
                own += [Snapshot(**snapshot) for snapshot in state["snapshots"]]
        return hangs.judge(own, self._spec.hang_timeout)

    def _snapshot(self, child: Child) -> Snapshot:
        return child.snapshot([other.last_collectives for other in self._children if other is not child])

    def _collect_errors_and_stacks(self, ending: Ending) -> None:
        """Wait up to 3 s for the original error (peers only see "connection closed"), then record each stack."""
        if ending.kind in ("failed", "followed"):
            self._wait(lambda: not self._running(), _WAIT_FOR_SIMULTANEOUS)
            self._wait(self._knows_cause, _WAIT_FOR_REAL_ERROR)
        if ending.kind != "hung":
            for child in self._running():
                child.ask()
            self._wait(lambda: all(child.has_answered for child in self._running()), _WAIT_FOR_ANSWERS)
        memory_ran_out = self._memory_ran_out()
        for child in self._children:
            child.record.memory_ran_out = memory_ran_out
            if child.is_running and not child.has_failed:
                child.record.snapshot = self._snapshot(child)

    def _memory_ran_out(self) -> bool:
        """Whether the kernel recently killed a process for memory. It gives only a count, so poll this regularly."""
        if (kills := out_of_memory_kills()) > self._memory_kills:
            self._memory_kills, self._last_memory_kill = kills, time.monotonic()
        return time.monotonic() - self._last_memory_kill < _MEMORY_KILL_TAKES

    def _knows_cause(self) -> bool:
        errors = [child.record.error for child in self._children if child.has_failed]
        if any(error is None or not error.is_secondary for error in errors):
            self._nodes.publish(knows_cause=True)
            return True
        all_have_reported = all(child.has_failed for child in self._running())
        return all_have_reported or any(state.get("knows_cause") for state in self._nodes.others.values())

    def _end_workers(self, number: int, timeout: float) -> None:
        """Send the signal, then SIGKILL. A worker that has failed gets no first signal: it is printing its error."""
        for child in self._running():
            if not child.has_failed:
                child.send_signal(number)
        self._wait(lambda: not self._running(), timeout)
        for child in self._running():
            child.send_signal(signal.SIGKILL)
        self._wait(lambda: not self._running(), 1)

    def _clean_up(self, stop_signal: Callable[[], int | None]) -> list[WorkerRecord]:
        # End the loader workers first: the helpers that free shared memory exit by themselves after them.
        groups = {child.process.pid for child in self._children}
        for process in processes.descendants():
            with suppress(OSError):
                if os.getpgid(process.pid) in groups:
                    os.kill(process.pid, signal.SIGTERM)
        self._wait(lambda: not processes.descendants(), _WAIT_FOR_HELPERS)
        if stuck := processes.kill_all(processes.descendants, timeout=1.5):
            self._warn(f"Processes {stuck} are stuck in the kernel and cannot be killed. Check the GPUs and mounts.")
        self._output.finish(0.5 if stuck else _WAIT_FOR_OUTPUT, lambda: self._is_stopping or stop_signal())
        records = [child.close() for child in self._children]
        processes.reap_orphans()
        with tolerated("close the workers' log files", self._warn):
            self._elastic.workers.finish()
        return records

    def _running(self) -> list[Child]:
        return [child for child in self._children if child.is_running]

    def _update(self) -> None:
        if self._is_stopping:
            self._output.drop_if_unread()
        for child in self._children:
            child.update()

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._update()
        while not done() and time.monotonic() < deadline:
            time.sleep(0.01)
            self._update()
