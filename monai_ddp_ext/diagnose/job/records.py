"""What is known of each rank, and of each node, when an attempt has ended."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from monai_ddp_ext.diagnose.causes import is_peer_error
from monai_ddp_ext.diagnose.job.frames import Frame, frames_in
from monai_ddp_ext.diagnose.job.hangs import Snapshot, Stall
from monai_ddp_ext.redaction import redact_all

_TRACEBACK = "Traceback (most recent call last):"
_ERROR_LINE = re.compile(r"^[A-Za-z_][\w.<>]*(: |$)", re.MULTILINE)
_FROM_GROUP = re.compile(r"(RuntimeError|torch\.distributed\.\w+): (?!DataLoader worker)")


@dataclass(frozen=True)
class ChainedError:
    """One exception in a chain. `link` says how it is attached to the previous one: as `__cause__` or `__context__`."""

    link: Literal["raised", "cause", "context"]
    text: str
    frames: list[Frame] = field(default_factory=list)

    @property
    def original(self) -> "ChainedError":
        """An error from a data loader or `mp.spawn` only quotes the traceback of the real one."""
        first = self.text.partition("The above exception was the direct cause")[0]
        _, found, quoted = first.rpartition(_TRACEBACK)
        error = _ERROR_LINE.search(quoted.lstrip("\n")) if found else None
        if error is None:
            return self
        return ChainedError(self.link, error.string[error.start() :].strip(), frames_in(quoted) or self.frames)

    @property
    def headline(self) -> str:
        """The real error's type and message, on one line."""
        text = " ".join(self.original.text.partition("\nException raised from ")[0].split())
        return text if len(text) <= 400 else f"{text[:400]} ..."

    @property
    def traceback(self) -> str:
        frames = (f'  File "{at.file}", line {at.line}, in {at.function}\n    {at.source}\n' for at in self.frames)
        return f"{_TRACEBACK}\n{''.join(frames)}{self.text}\n"


@dataclass(frozen=True)
class Raised:
    """A Python error with those behind it, outermost first."""

    time: float
    chain: list[ChainedError]
    traceback: str = ""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Raised":
        data = redact_all(dict(data))
        chain = [
            ChainedError(each["link"], each["text"], [Frame(*frame) for frame in each["frames"]])
            for each in data["chain"]
        ]
        return cls(data["time"], chain, data["traceback"])

    @property
    def own(self) -> list[ChainedError]:
        """The error and what it wraps. A `sys.exit(1)` in an `except` block wraps the error that was caught."""
        links = self.chain[:1]
        for link in self.chain[1:]:
            if link.link == "context" and not links[-1].text.startswith("SystemExit"):
                break
            links.append(link)
        return links

    @property
    def handled(self) -> "Raised | None":
        """The error that was being handled when this one was raised, skipping secondary failures."""
        rest = self.chain[len(self.own) :]
        earlier = Raised(self.time, rest, self.traceback) if rest else None
        return earlier.handled if earlier and is_peer_error(earlier.own[-1].traceback) else earlier

    @cached_property
    def is_secondary(self) -> bool:
        """It only shows that another rank died, or was raised while dealing with that."""
        return any(is_peer_error(link.traceback) for link in self.chain)

    @property
    def is_from_group(self) -> bool:
        """Whether the process group raised it. A broken connection to a loader or a server has the same message."""
        return any(_FROM_GROUP.match(link.text) for link in self.chain)


@dataclass
class WorkerRecord:
    rank: int
    local_rank: int = 0
    node: int = 0
    host: str = ""
    device: str = "CPU"
    pid: int | None = None
    phase: str | None = None
    beats: int = 0
    """How many heartbeats it sent. `report.json` has this name."""
    seconds: float | None = None
    returned: float | None = None
    """When its script returned or raised. Like `ended`, in seconds since 1970."""
    ended: float | None = None
    exit_code: int | None = None
    """Negative for a signal."""
    ended_by_us: bool = False
    lost: bool = False
    """Its node stopped answering."""
    memory_ran_out: bool = False
    """The kernel killed a process for lack of memory just before the attempt ended."""
    error: Raised | None = None
    pending: Raised | None = None
    """An error that it was still handling when last asked."""
    snapshot: Snapshot | None = None
    stderr: str = ""
    notices: list[dict[str, Any]] = field(default_factory=list)
    """What it sent through `monai_ddp_ext.notices`."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "WorkerRecord":
        errors = {name: data[name] and Raised.from_dict(data[name]) for name in ("error", "pending")}
        return cls(**{**data, **errors, "snapshot": data["snapshot"] and Snapshot(**data["snapshot"])})

    def sent(self, key: str) -> list[Any]:
        return [notice[key] for notice in self.notices if key in notice]


@dataclass(frozen=True)
class Ending:
    """Why a node ended an attempt.

    "followed": because of another node. "regrouped": to take in a new one. "broke": the launcher raised `error`, as
    when the rendezvous fails. "vanished": the launcher itself was killed.
    """

    kind: Literal["finished", "failed", "hung", "stopped", "followed", "regrouped", "broke", "vanished"]
    signal: int | None = None
    stall: Stall | None = None
    error: str = ""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Ending":
        return cls(**{**data, "stall": data["stall"] and Stall(**data["stall"])})


@dataclass(frozen=True)
class Outcome:
    """An attempt as `node` saw it, with one ending for each node."""

    records: list[WorkerRecord]
    endings: list[Ending]
    node: int = 0
    lost_nodes: list[int] = field(default_factory=list)
    can_rendezvous_again: bool = True
    """Enough nodes are left for another attempt."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Outcome":
        records, endings = map(WorkerRecord.from_dict, data["records"]), map(Ending.from_dict, data["endings"])
        return cls(**{**data, "records": list(records), "endings": list(endings)})

    @property
    def can_restart(self) -> bool:
        """A job on one node needs no other to come."""
        return self.can_rendezvous_again or len(self.endings) == 1

    def notices(self, key: str) -> list[Any]:
        """What the workers sent under this key."""
        return [value for record in self.records for value in record.sent(key)]

    def record(self, rank: int | None) -> WorkerRecord | None:
        return next((record for record in self.records if record.rank == rank), None)
