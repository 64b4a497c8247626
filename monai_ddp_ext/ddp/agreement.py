"""The end of a synchronised backward pass: ranks swap notes, and so all come to one decision."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch.distributed as dist

from monai_ddp_ext.ddp.channels import Channels
from monai_ddp_ext.ddp.contents import Contents
from monai_ddp_ext.ddp.drift import DriftCheck
from monai_ddp_ext.ddp.observation import Fact, History, Step, Trait
from monai_ddp_ext.ddp.observer import Observer
from monai_ddp_ext.ddp.policy import Decision, decide, describe

logger = logging.getLogger(__name__)


@dataclass
class Record:
    """What is known of one network. It holds plain values only, so it is copied and pickled with the network."""

    network: str
    pinned: str | None
    trainable: frozenset[str]  # when it was wrapped
    logs: bool
    history: History = field(default_factory=History)
    decision: Decision | None = None

    def add(self, step: Step, names: list[str]) -> None:
        history = self.history.after(step, names)
        if history != self.history:
            self.history, self.decision = history, decide(history)

    def announce(self, before: Decision | None) -> None:
        now = self.decision
        if self.logs and now and (before is None or (before.mode, before.unused) != (now.mode, now.unused)):
            logger.info("%s", describe(now, self.history, self.network, self.pinned))


class Agreement(Observer):
    """An observer that shares what it saw. `channels` is None when there is one rank."""

    def __init__(self, contents: Contents, record: Record, channels: Channels | None) -> None:
        super().__init__(contents.parameters, record.trainable)
        self.contents, self.record, self.channels = contents, record, channels
        self.drift = DriftCheck(self.names, self.parameters, channels) if channels else None
        self.shares_buffers = False
        self._notes: Callable[[], np.ndarray] | None = None
        self._last: tuple[np.ndarray, Step] | None = None

    def ended(self) -> bool:
        if not (self.synchronised and (self.arrivals or self.reached)):
            self.pass_over()
            return False
        note = self.report(self.flush())
        self._notes = self.channels.gather(note).result if self.channels else lambda: note[None]
        return True

    def settle(self) -> None:
        assert self._notes is not None
        notes, before = self._notes(), self.record.decision
        if self._last is None or not np.array_equal(notes, self._last[0]):
            self._last = notes, Step.from_notes(notes)
            if before is None or self._last[1].where(Fact.USED | Fact.FRESH).any():
                self.record.add(self._last[1], self.names)
        step = self._last[1]
        self.complete(step)
        self.record.announce(before)
        if self.drift:
            self.drift.step(suspect=bool(step.traits & (Trait.SUSPECT | Trait.LATE)))

    def flush(self) -> list[int]:
        """Start what need not wait for the notes. Return the parameters to mark as stale."""
        return []

    def complete(self, step: Step) -> None:
        """Act on what all ranks did."""

    def share_buffers(self, group: dist.ProcessGroup) -> None:
        """Take rank 0's buffers. Done here, not before a forward pass, ranks may run any number of those."""
        # Through .data, since a retained graph may have saved a buffer and would refuse a new version of it.
        if self.shares_buffers and (buffers := [buffer.data for buffer in self.contents.buffers()]):
            dist._broadcast_coalesced(group, buffers, 250 << 20, 0)
