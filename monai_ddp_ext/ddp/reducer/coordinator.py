"""One launch order for all collectives of a backward pass, on every rank, whatever each rank's graph did.

NCCL can deadlock on any other, even across communicators. Ranks whose graphs differ complete a bucket at different
moments, so a bucket that is sent during backward could change places with SyncBatchNorm's collective or another
network's bucket. Hence a synchronised pass always has these parts, in this order:

1. The plan: one network's buckets, chosen beforehand from what all ranks have exchanged. Every rank sends them all.
2. Any other collective inside backward. The first one makes a rank send the rest of the plan, as padding. The passes
   after such a pass have no plan.
3. The end of the pass. Ranks exchange which networks it reached, and what each used. Then each network in turn sends
   whatever is still needed.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist

from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.ddp.backward import NO_TASK, current_task
from monai_ddp_ext.ddp.reducer.buckets import Bucket
from monai_ddp_ext.ddp.reducer.control import ControlGroup
from monai_ddp_ext.ddp.reducer.interception import before_every_collective
from monai_ddp_ext.errors import UsageError

_PASSES_REMEMBERED = 64


@dataclass(frozen=True, eq=False)
class BucketPlan:
    """The buckets that a network expects to need in its next pass. It keeps neither the network nor its group alive."""

    buckets: Sequence[Bucket]
    group: "weakref.ref[dist.ProcessGroup]"


class Network(Protocol):
    plan: BucketPlan | None
    flags_changed: bool  # since its last pass, on this rank

    def join_pass(self) -> None:
        """Take part in a pass that reached this network on other ranks only."""

    def finish_pass(self, flags_changed: bool) -> None:
        """Run the rest of this network's collectives. The argument says whether any rank's usage flags changed."""


class Coordinator:
    """Serves all wrapped networks that have the same ranks."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.key = _key(group, timeout)
        self.control = ControlGroup(group, timeout)
        self.networks: weakref.WeakValueDictionary[int, Network] = weakref.WeakValueDictionary()
        self._ids = itertools.count()
        self._plans: dict[int, BucketPlan] = {}
        self._history: deque[frozenset[int]] = deque(maxlen=_PASSES_REMEMBERED)  # the networks that could overlap
        self._planned_id = -1
        self._exchange: Callable[[], np.ndarray]
        # The current pass. It stays open after an error, since other ranks count on the rest of the plan.
        self.plan: BucketPlan | None = None
        self.sent = 0
        self.is_open = False
        self.reached: list[int] = []
        self._sending = self._padded = self._interrupted = False

    def register(self, network: Network) -> int:
        """Give a network the id that it has on all ranks. Every rank must call this."""
        identifier = next(self._ids)
        self.networks[identifier] = network
        self._history.clear()  # It may replace a network that is gone.
        self._plans.clear()
        if not self.is_open:
            self.plan = None
        return identifier

    def send_next(self, gradients: list[torch.Tensor | None] | None) -> None:
        """Send the plan's next bucket. Without `gradients` it is padding, and no bucket of this plan will count."""
        assert self.plan
        self._sending = True
        try:
            if (group := self.plan.group()) is not None:
                self.plan.buckets[self.sent].send(gradients, group)
        finally:
            self._sending = False
        self.sent += 1
        self._padded |= gradients is None

    def interrupt(self) -> None:
        """Called before any collective. If it is not ours, first send the rest of the plan as padding."""
        if self.is_open and not self._sending:
            self._interrupted = True
            self._pad()

    def _pad(self) -> None:
        while self.plan and self.sent < len(self.plan.buckets):
            self.send_next(None)

    def start_exchange(self) -> None:
        self._pad()
        self.is_open = False
        self.reached.sort()
        changed = any(self.networks[each].flags_changed for each in self.reached)
        # Another coordinator's buckets could interleave with ours in a different order on each rank.
        shares_ranks = any(other is not self and other.networks for other in _coordinators().values())
        summary = hash(tuple(self.reached)), changed, self._padded, self._interrupted or shares_ranks
        self._exchange = self.control.start_all_gather(np.array(summary, np.int64))

    def finish_exchange(self) -> None:
        plan, reached = self.plan, self.reached
        self.plan, self.sent, self.reached, self._padded, self._interrupted = None, 0, [], False, False
        digests, changed, padded, interrupted = self._exchange().T.tolist()
        if differ := len(set(digests)) > 1:
            reached = self._join_others(reached)
        if plan and (any(padded) or self._planned_id not in reached):
            for bucket in plan.buckets:
                bucket.discard()
        for identifier in reached:
            network = self.networks[identifier]
            network.finish_pass(differ or any(changed))
            self._plans.pop(identifier, None)
            if network.plan:
                self._plans[identifier] = network.plan
        self._history.append(frozenset(() if any(interrupted) else reached))
        self._choose_plan()

    def _join_others(self, reached: list[int]) -> list[int]:
        everywhere = self.control.union(reached)
        for identifier in everywhere:
            if identifier not in self.networks:
                raise UsageError(
                    "Another worker's backward pass went through a wrapped network that this worker does not have. "
                    "Every worker must wrap the same networks, in the same order, and keep them."
                )
            if identifier not in reached:
                self.networks[identifier].join_pass()
        return everywhere

    def _choose_plan(self) -> None:
        """Plan for the largest network that has always followed a pass like the last. So a GAN's two alternate."""
        last = self._history[-1]
        after = {later for earlier, later in itertools.pairwise(self._history) if earlier == last}
        sizes = {
            identifier: sum(bucket.length for bucket in self._plans[identifier].buckets)
            for identifier in sorted(frozenset.intersection(*after or [last]))
            if identifier in self._plans
        }
        if sizes:
            self._planned_id = max(sizes, key=sizes.__getitem__)
            self.plan = self._plans[self._planned_id]


_Key = tuple[tuple[int, ...], timedelta]
# Keyed by the default process group, so that coordinators are freed with it.
_by_job: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[_Key, Coordinator]]" = weakref.WeakKeyDictionary()


def _key(group: dist.ProcessGroup, timeout: timedelta) -> _Key:
    return tuple(dist.get_process_group_ranks(group)), timeout


def _coordinators() -> dict[_Key, Coordinator]:
    world = dist.group.WORLD
    return {} if world is None else _by_job.setdefault(world, {})


def _interrupt() -> None:
    # Ignore background threads: their collectives are unordered anyway, and they must not send our buckets.
    if current_task() != NO_TASK or threading.current_thread() is threading.main_thread():
        for coordinator in _coordinators().values():
            coordinator.interrupt()


def watch_other_collectives() -> bool:
    """Hook all collectives of this process. Return False if torch does not allow it; no plan may be made then."""
    return before_every_collective(_interrupt) is not None


class GroupLink:
    """A wrapped network's process group and its id in the coordinator. Creating one runs no collective."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        timeout, known = torch_compat.group_timeout(group, device), _coordinators()
        if (key := _key(group, timeout)) not in known:
            known[key] = Coordinator(group, timeout)
        self.group, self.coordinator, self.control = group, known[key], known[key].control
        self.rank, self.size = self.control.rank, self.control.size
        self.id: int | None = None

    def connect(self, network: Network) -> int:
        """Register `network` under this link's id. The first time, every rank must call this."""
        if self.id is None:
            self.id = self.coordinator.register(network)
        self.coordinator.networks[self.id] = network
        return self.id
