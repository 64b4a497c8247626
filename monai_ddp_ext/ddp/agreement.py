"""The end of a synchronised backward pass: ranks exchange usage flags, and so all come to one decision."""

import itertools
import logging
from abc import abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch.distributed as dist

from monai_ddp_ext.ddp.analysis.observer import Observer
from monai_ddp_ext.ddp.analysis.policy import Decision, decide, describe
from monai_ddp_ext.ddp.analysis.usage import Fact, History, Step, Trait
from monai_ddp_ext.ddp.contents import Contents
from monai_ddp_ext.ddp.drift import DriftCheck
from monai_ddp_ext.ddp.reducer.coordinator import BucketPlan, Coordinator, GroupLink

logger = logging.getLogger(__name__)

_BROADCAST_BYTES = 250 << 20
clock = itertools.count()  # orders the passes of all wrappers in this process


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
    """An observer that exchanges its usage flags with the other ranks after each synchronised pass."""

    def __init__(self, contents: Contents, record: Record, link: GroupLink) -> None:
        super().__init__(contents.parameters, record.trainable)
        self.contents, self.record, self.link = contents, record, link
        self.drift = DriftCheck(self.names, self.parameters, link.control) if link.size > 1 else None
        self.shares_buffers = False
        self.plan: BucketPlan | None = None
        self.flags_changed = True
        self.averaged_at = -1  # by `clock`
        self._flags = np.empty(0, np.int32)
        self._step: Step
        if link.id is not None:
            link.connect(self)

    def opened(self) -> None:
        self.link.coordinator.is_open = True

    def ended(self) -> Coordinator | None:
        if not (self.synchronised and (self.arrivals or self.reached)):
            self.pass_over()
            return None
        self.opened()
        self._report(self.flush())
        self.link.coordinator.reached.append(self.link.connect(self))
        return self.link.coordinator

    def join_pass(self) -> None:
        self.forget_failed_pass()
        self._report([])

    def _report(self, stale: list[int]) -> None:
        flags = self.report(stale)
        self.flags_changed = flags is not self._flags and not np.array_equal(flags, self._flags)
        self._flags = flags

    def finish_pass(self, flags_changed: bool) -> None:
        record, news = self.record, False
        if flags_changed:
            self._step = Step.from_flags(self.link.control.all_gather(self._flags))
            news = self._step.any(Fact.USED | Fact.FRESH) and record.add(self._step, self.names)
        step = self._step
        if news and record.decision and self.link.rank == 0:
            logger.info("%s", describe(record.decision, record.history, record.network, record.pinned))
        self.averaged_at = next(clock)
        self.complete(step)
        if self.drift:
            self.drift.step(suspect=bool(step.traits & (Trait.SUSPECT | Trait.LATE)) and step.any(Fact.FRESH))

    def flush(self) -> list[int]:
        """Start the reductions that do not depend on other ranks' flags. Return the parameters to mark as stale."""
        return []

    @abstractmethod
    def complete(self, step: Step) -> None:
        """Finish the pass, given the combined usage flags of all ranks."""

    def share_buffers(self) -> None:
        """Broadcast rank 0's buffers. Doing so after backward lets ranks run unequal numbers of forward passes."""
        # Through .data, since a retained graph may have saved a buffer and would refuse a new version of it.
        if self.shares_buffers and (buffers := [buffer.data for buffer in self.contents.buffers()]):
            dist._broadcast_coalesced(self.link.group, buffers, _BROADCAST_BYTES, 0)
