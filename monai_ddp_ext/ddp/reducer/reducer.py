"""The reducer of mode "auto": sends the buckets that it expects while backward runs, and the rest afterwards.

Its plan, and what it reduces again, follow only from usage flags that all ranks have exchanged, so their collectives
always pair up.

A sum's rounding depends on a value's position in its bucket. So a result always comes from a bucket that holds
exactly the parameters of a fixed group that this step used, and a mispredicted bucket is discarded. Earlier steps thus
affect only when a bucket is sent, never the result, and a resumed training matches an uninterrupted one bit for bit.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from monai_ddp_ext.ddp.analysis.usage import Fact, Step, Trait
from monai_ddp_ext.ddp.reducer.buckets import Bucket, average_sparse, partition
from monai_ddp_ext.ddp.reducer.coordinator import BucketPlan, GroupLink, watch_other_collectives

_LONGEST_REQUIRED_STREAK = 64


@dataclass(eq=False)
class _Group:
    members: np.ndarray
    bucket: Bucket | None = None  # those used in the last step
    streak: int = 0  # steps for which they have been the same
    required_streak: int = 1  # to be planned; grows with each wrong guess


class Reducer:
    def __init__(self, parameters: Sequence[nn.Parameter], link: GroupLink, cap: int, may_overlap: bool) -> None:
        self._parameters, self._link = parameters, link
        self._groups = [_Group(np.array(members)) for members in reversed(partition(parameters, cap))]
        self._overlaps = may_overlap and len(self._groups) > 1 and watch_other_collectives()
        self.plan: BucketPlan | None = None
        self.expected = [1] * len(parameters)  # gradients in one pass; re-entrant checkpointing can give several
        self._awaited: dict[Bucket, list[int]] = {}  # each planned bucket's members, the last to arrive first
        self._needed: list[Bucket] = []
        self._sparse: list[int] = []
        self._steady: Step | None = None

    def send_complete(self, counts: list[int], unfinished: int) -> int | None:
        """Send the planned buckets that have all their gradients. Return the parameter that the next one waits for.

        `unfinished` is a parameter whose hooks are still running, and may yet edit its gradient.
        """
        coordinator, expected = self._link.coordinator, self.expected
        for bucket in self._unsent():
            for index in self._awaited[bucket]:
                if counts[index] < expected[index] or index == unfinished:
                    return index
            coordinator.send_next(self._gradients(bucket))
        return None

    def flush(self, counts: list[int]) -> list[int]:
        """Send the rest of the plan. Return the parameters whose gradients changed after their bucket was sent."""
        stale = [
            index
            for bucket in (self.plan.buckets if self.plan else ())
            if bucket.in_flight and bucket.is_stale(self._gradients(bucket))
            for index in bucket.members
        ]
        for index in stale:
            self.expected[index] = max(self.expected[index], counts[index])
        for bucket in self._unsent():
            self._link.coordinator.send_next(self._gradients(bucket))
        return stale

    def complete(self, step: Step) -> None:
        """Leave the mean in every parameter that has a fresh gradient on any rank, and touch no other."""
        if step is not self._steady:
            self._adapt(step)
        for bucket in self._needed:
            if not bucket.in_flight:
                bucket.send(self._gradients(bucket), self._link.group)
        for index in self._sparse:
            average_sparse(self._parameters[index], self._link.group, self._link.control)
        for bucket in self._needed:
            bucket.deliver(self._parameters, replace=bool(step.traits & Trait.LATE))

    def _unsent(self) -> Sequence[Bucket]:
        coordinator = self._link.coordinator
        return self.plan.buckets[coordinator.sent :] if self.plan and coordinator.plan is self.plan else ()

    def _gradients(self, bucket: Bucket) -> list[torch.Tensor | None]:
        parameters = self._parameters
        return [parameters[index].grad for index in bucket.members]

    def _adapt(self, step: Step) -> None:
        """Find the buckets that `step` needs, drop those sent on a wrong guess, and plan the next pass."""
        fresh, dense, stale = (step.where(fact) for fact in (Fact.FRESH, Fact.DENSE, Fact.STALE))
        planned = self.plan.buckets if self.plan else ()
        self._needed, self._sparse = [], np.flatnonzero(fresh & ~dense).tolist()
        if fresh.any():
            self._learn(fresh & dense, planned)
            self._needed = [group.bucket for group in self._groups if group.bucket]
            self._replan(step)
        for bucket in planned:
            if bucket not in self._needed or stale[bucket.members].any():
                bucket.discard()
        all_planned = not self._overlaps or len(self._awaited) == len(self._needed)
        self._steady = step if all_planned and not stale.any() else None

    def _learn(self, used: np.ndarray, planned: Sequence[Bucket]) -> None:
        for group in self._groups:
            members = group.members[used[group.members]].tolist()
            if members != (group.bucket.members if group.bucket else []):
                if group.bucket in planned:
                    group.required_streak = min(4 * group.required_streak, _LONGEST_REQUIRED_STREAK)
                group.bucket = Bucket(members, self._parameters) if members else None
                group.streak = 0
            group.streak += 1

    def _replan(self, step: Step) -> None:
        if self._overlaps:
            trusted = [each.bucket for each in self._groups if each.bucket and each.streak >= each.required_streak]
            position = step.positions.tolist().__getitem__
            self._awaited = {bucket: sorted(bucket.members, key=position, reverse=True) for bucket in trusted}
            trusted.sort(key=lambda bucket: position(self._awaited[bucket][0]))
            self.plan = BucketPlan(trusted, weakref.ref(self._link.group)) if trusted else None
