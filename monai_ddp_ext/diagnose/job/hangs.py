"""Tell a hang from a long wait, and name the rank that the others wait for.

A job is hung when no rank has made progress for the whole limit, and no rank has worked either. The work of a rank
that waits for another does not count: waiting on NCCL keeps a core busy. So when a GPU or a link hangs, all ranks
seem to work, and only their unfinished collectives show it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from monai_ddp_ext.diagnose.job.frames import Frame, is_awaiting_helper, is_in_backward, is_in_collective, location
from monai_ddp_ext.diagnose.job.handler_frames import communicating_handlers

# Seconds, where the user set no timeout.
_STOPPED_LIMIT, _LEAST_LIMIT, _SUSPICION = 15.0, 60.0, 300.0
_STEPS_IN_LIMIT = 10
_NCCLS_LIMIT = 570.0  # torch ends a collective after 600, and we look only every few seconds


@dataclass(frozen=True)
class Snapshot:
    """One running worker at one moment. Times are in seconds."""

    rank: int
    without_progress: float = 0.0
    """Since its last heartbeat or collective call."""
    without_work: float = 0.0
    """Since it, or a process under it, last computed or did I/O."""
    without_moving: float = 0.0
    """Since its stack last changed."""
    stopped: float | None = None
    stopped_child: int | None = None
    step: float | None = None
    """The median time between its heartbeats. None while none is expected."""
    collectives: dict[str, int] = field(default_factory=dict)
    """How many collective calls it has started, by process group."""
    in_collective: bool = False
    in_backward: bool = False
    is_unresponsive: bool = False
    """It does not answer: compiled code holds the interpreter lock."""
    location: str | None = None
    unfinished: bool | None = None
    """A collective that it started has not completed, or never can. None if that is not known."""
    on_nccl: bool = False
    awaits_helper: bool = False
    handlers: list[str] = field(default_factory=list)
    """The Ignite handlers inside which it waits for other workers, outermost first."""

    @classmethod
    def at(cls, frames: Sequence[Frame], **facts: Any) -> "Snapshot":
        where: dict[str, Any] = {
            "in_collective": is_in_collective(frames),
            "in_backward": is_in_backward(frames),
            "awaits_helper": is_awaiting_helper(frames),
            "location": location(frames),
            "handlers": communicating_handlers(frames),
        }
        return cls(**{**where, **facts})

    @property
    def may_be_waiting(self) -> bool:
        return self.in_collective or self.in_backward or bool(self.unfinished)

    def is_ahead_of(self, other: "Snapshot") -> bool:
        return any(count > other.collectives.get(group, count) for group, count in self.collectives.items())


@dataclass(frozen=True)
class Stall:
    rank: int | None
    evidence: str
    is_certain: bool = True
    """False for a suspicion, which is only a warning."""


def period(timeout: float | str) -> float:
    """How often to look at the workers."""
    return 2.0 if isinstance(timeout, str) else min(2.0, max(0.1, timeout / 6))


def least_limit(timeout: float | str) -> float:
    """The shortest time without progress or work after which running workers can be called hung."""
    return _LEAST_LIMIT if isinstance(timeout, str) else timeout


def judge(snapshots: Sequence[Snapshot], timeout: float | str) -> Stall | None:
    if not snapshots or timeout == "off":
        return None
    for snapshot in snapshots:
        if snapshot.stopped is not None and snapshot.stopped >= (
            _STOPPED_LIMIT if timeout == "auto" else float(timeout)
        ):
            return Stall(snapshot.rank, f"Worker {snapshot.rank} {_state(snapshot)}.")

    limit, active = _limit(snapshots, timeout), _not_waiting(snapshots)
    quiet = min(snapshot.without_progress for snapshot in snapshots)
    if stall := _on_the_gpus(snapshots, quiet, limit):
        return stall
    arrivals = [snapshot.without_moving for snapshot in snapshots if snapshot.in_collective]
    idle = min([*(snapshot.without_work for snapshot in active), *arrivals], default=quiet)
    if limit is not None and min(quiet, idle) >= limit:
        stall = awaited(snapshots)
        return Stall(stall.rank, f"No progress for {quiet:.0f} s. {stall.evidence}")
    if limit is None and min(quiet, idle) >= _SUSPICION:
        stall = awaited(snapshots)
        advice = "If this is a hang, stop the job; a hang timeout would end it by itself."
        return Stall(stall.rank, f"No progress or work for {quiet:.0f} s. {stall.evidence} {advice}", is_certain=False)
    if quiet >= max(limit or 0, _SUSPICION if timeout == "auto" else _LEAST_LIMIT) and 0 < len(active) < len(snapshots):
        busy = min(active, key=lambda snapshot: snapshot.without_work)
        if busy.without_work < 2 * period(timeout):
            where = f" at {busy.location}" if busy.location else ""
            text = f"The others have waited {quiet:.0f} s for worker {busy.rank}, which is still working{where}."
            return Stall(busy.rank, text, is_certain=False)
    return None


def _on_the_gpus(snapshots: Sequence[Snapshot], quiet: float, limit: float | None) -> Stall | None:
    """Detect a hung GPU or link: no rank's stack changes, though all look busy, and no rank is behind the others."""
    still = min(quiet, *(each.without_moving for each in snapshots))
    if any(each.awaits_helper or each.is_unresponsive for each in snapshots):
        return None
    if all(each.unfinished for each in snapshots) and still >= (limit or _NCCLS_LIMIT):
        fact = "Every worker has started a collective that does not complete"
    elif all(each.on_nccl and each.unfinished is None for each in snapshots) and still >= max(limit or 0, _NCCLS_LIMIT):
        if len(_not_waiting(snapshots)) not in (0, len(snapshots)):
            return None
        fact = "No worker has left its line"
    else:
        return None
    stall = awaited(snapshots)
    advice = "A GPU or a link between two may have hung: run `monai-ddp doctor`."
    return Stall(stall.rank, f"No progress for {quiet:.0f} s. {fact}. {stall.evidence} {advice}")


def awaited(snapshots: Sequence[Snapshot]) -> Stall:
    """Given that the job has stalled, find the rank that the others wait for."""
    candidates = list(snapshots)
    clues: list[Callable[[Snapshot], object]] = [
        lambda each: each.stopped is not None or each.stopped_child,
        lambda each: not each.may_be_waiting,
        lambda each: not any(map(each.is_ahead_of, candidates)),
        lambda each: each.is_unresponsive,
        lambda each: 2 * sum(other.location == each.location for other in candidates) < len(candidates),
    ]
    for clue in clues:
        candidates = list(filter(clue, candidates)) or candidates

    waiting = [each for each in snapshots if each not in candidates]
    if len(candidates) > 1 and not waiting and len({each.location for each in candidates}) == 1:
        return Stall(None, f"Every worker {_state(candidates[0])}.")
    text = "\n".join(f"Worker {each.rank} {_state(each)}." for each in candidates[:3])
    if not waiting:
        return Stall(candidates[0].rank if len(candidates) == 1 else None, text)
    who = f"Worker {waiting[0].rank} waits" if len(waiting) == 1 else f"{len(waiting)} workers wait"
    return Stall(candidates[0].rank, f"{text}\n{who} for {'it' if len(candidates) == 1 else 'them'}.")


def _limit(snapshots: Sequence[Snapshot], timeout: float | str) -> float | None:
    if timeout != "auto":
        return float(timeout)
    if any(snapshot.stopped_child for snapshot in snapshots):
        return _STOPPED_LIMIT
    steps = [snapshot.step for snapshot in snapshots if snapshot.step is not None]
    return max(_LEAST_LIMIT, _STEPS_IN_LIMIT * max(steps)) if steps else None


def _not_waiting(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """The ranks that are neither inside a collective nor ahead of another: on a GPU the call returns at once."""
    outside = [snapshot for snapshot in snapshots if not snapshot.in_collective]
    return [snapshot for snapshot in outside if not any(map(snapshot.is_ahead_of, outside))]


def _state(snapshot: Snapshot) -> str:
    if snapshot.stopped is not None:
        return "is stopped (SIGSTOP), and nothing continued it"
    where = f"stands at {snapshot.location}" if snapshot.location else "does not say where it stands"
    return f"{where}, and its child process {snapshot.stopped_child} is stopped" if snapshot.stopped_child else where
