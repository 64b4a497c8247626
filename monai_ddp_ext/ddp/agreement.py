"""The end of a synchronised backward pass: ranks swap notes, and so all come to one decision."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch.distributed as dist

from monai_ddp_ext.ddp.channels import Link
from monai_ddp_ext.ddp.contents import Contents
from monai_ddp_ext.ddp.drift import DriftCheck
from monai_ddp_ext.ddp.observation import Fact, History, Step, Trait
from monai_ddp_ext.ddp.observer import Observer
from monai_ddp_ext.ddp.policy import Decision, decide, describe

logger = logging.getLogger(__name__)

_BROADCAST_BYTES = 250 << 20


@dataclass
class Record:
    """What is known of one network. It holds plain values only, so it is copied and pickled with the network."""

    network: str
    pinned: str | None
    trainable: frozenset[str]  # when it was wrapped
    history: History = field(default_factory=History)
    decision: Decision | None = None

    def add(self, step: Step, names: list[str]) -> bool:
        """Take in a step. Return whether that changed the mode or the unused parameters."""
        before, history = self.decision, self.history.after(step, names)
        if history == self.history:
            return False
        self.history, self.decision = history, decide(history)
        return before is None or (before.mode, before.unused) != (self.decision.mode, self.decision.unused)


class Agreement(Observer):
    """An observer that shares what it saw."""

    def __init__(self, contents: Contents, record: Record, link: Link) -> None:
        super().__init__(contents.parameters, record.trainable)
        self.contents, self.record, self.link = contents, record, link
        self.drift = DriftCheck(self.names, self.parameters, link) if link.size > 1 else None
        self.shares_buffers = False
        self._notes: Callable[[], np.ndarray]
        self._last: tuple[np.ndarray, Step] | None = None

    def ended(self) -> bool:
        if not (self.synchronised and (self.arrivals or self.reached)):
            self.pass_over()
            return False
        self._notes = self.link.gather(self.report(self.flush()))
        return True

    def settle(self) -> None:
        notes, news = self._notes(), False
        if self._last is None or not np.array_equal(notes, self._last[0]):
            self._last = notes, Step.from_notes(notes)
            news = self._last[1].any(Fact.USED | Fact.FRESH) and self.record.add(self._last[1], self.names)
        step, record = self._last[1], self.record
        if news and record.decision and self.link.rank == 0:
            logger.info("%s", describe(record.decision, record.history, record.network, record.pinned))
        self.complete(step)
        if self.drift:
            self.drift.step(suspect=bool(step.traits & (Trait.SUSPECT | Trait.LATE)) and step.any(Fact.FRESH))

    def flush(self) -> list[int]:
        """Start what need not wait for the notes. Return the parameters to mark as stale."""
        return []

    @abstractmethod
    def complete(self, step: Step) -> None:
        """Act on what all ranks did."""

    def share_buffers(self, group: dist.ProcessGroup) -> None:
        """Take rank 0's buffers. Done here, not before a forward pass, ranks may run any number of those."""
        # Through .data, since a retained graph may have saved a buffer and would refuse a new version of it.
        if self.shares_buffers and (buffers := [buffer.data for buffer in self.contents.buffers()]):
            dist._broadcast_coalesced(group, buffers, _BROADCAST_BYTES, 0)
