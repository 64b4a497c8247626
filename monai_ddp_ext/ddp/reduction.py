"""The reducer of mode "auto": sends what it expects while backward runs, and mends the rest afterwards.

Every rank sends the planned buckets, in the planned order, whatever its own graph did. The plan and the mending
follow only from what all ranks have swapped, so their collectives always pair up.

A sum's rounding depends on where a number lies in its bucket. So the bucket that counts is always a fixed group's
parameters that are used in this very step, and one sent on a wrong guess is thrown away. What has been learned then
decides when a bucket leaves, never a bit of the result, and a resumed training repeats an unbroken one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import Node

from monai_ddp_ext.ddp.buckets import Bucket, Transfer, average_sparse, partition
from monai_ddp_ext.ddp.channels import Link
from monai_ddp_ext.ddp.observation import Fact, Step

_MOST_PATIENCE = 64
_ONE = torch.ones(1, device="cpu")


def _ease_heap() -> None:
    """Allocate and free a few tiny tensors, as torch's reducer happens to do for each gradient.

    glibc caches the slivers that it cuts off an aligned block. They keep the freed block from merging, and alone it is
    too short for the same request. So each convolution's buffer extends the heap, at a fault for each page. Once tiny
    blocks fill that cache, the slivers merge.
    """
    _ONE.mul(0.5)


def _has_other_hooks(parameter: nn.Parameter, accumulator: Node) -> bool:
    """Whether anyone else's hook runs when this parameter has its gradient."""
    # Only a hook's handle leads to a node's table of hooks.
    with accumulator.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1 or len(parameter._post_accumulate_grad_hooks) > 1


@dataclass(eq=False)
class _Group:
    members: np.ndarray
    bucket: Bucket | None = None  # those used in the last step
    streak: int = 0  # steps for which they have been the same
    patience: int = 1  # the streak that it takes to be planned; grows with each wrong guess


class Reducer:
    def __init__(self, parameters: Sequence[nn.Parameter], link: Link, cap: int) -> None:
        self._parameters, self._link = parameters, link
        self._on_cpu = all(parameter.is_cpu for parameter in parameters)
        self._groups = [_Group(np.array(members)) for members in reversed(partition(parameters, cap))]
        self._plan: list[Bucket] = []
        self._position = [-1] * len(parameters)
        self._expected = [1] * len(parameters)
        self._missing: list[int] = []
        self._uncounted = -1  # the position of a gradient that has arrived, and is still counted as missing
        self._sent: list[Transfer] = []
        self._steady: Step | None = None
        self._replaced: list[torch.Tensor] = []

    def make_room(self) -> None:
        """Free the gradients that the means replaced, now that a pass can take their memory.

        Freed any sooner, it goes to the system or to other work, and the pass pays a fault for each page.
        """
        self._replaced.clear()

    def start(self) -> None:
        """Begin a pass. Buckets sent by one that raised stay sent, as other ranks count on them, and prove stale."""
        self.make_room()
        self._missing, self._uncounted = [len(bucket.members) for bucket in self._plan], -1

    def arrived(self, index: int, count: int, accumulator: Node) -> bool:
        """Note a parameter's `count`th gradient in this pass. Return whether the next bucket is complete."""
        if self._on_cpu:
            _ease_heap()
        if count != self._expected[index]:
            self._expected[index] = max(count, self._expected[index])
            return False
        self._count_in()
        self._uncounted = position = self._position[index]
        completes = position >= 0 and self._missing[position] == 1
        # Another hook may yet edit the gradient through .data, which `stale` cannot see. By the next arrival it has.
        if completes and not _has_other_hooks(self._parameters[index], accumulator):
            self._count_in()
        return len(self._sent) < len(self._plan) and not self._missing[len(self._sent)]

    def _count_in(self) -> None:
        if self._uncounted >= 0:
            self._missing[self._uncounted] -= 1
        self._uncounted = -1

    def send(self, *, everything: bool = False) -> None:
        for position in range(len(self._sent), len(self._plan)):
            if not everything and self._missing[position]:
                break
            self._link.channels.mid_step = True
            self._sent.append(Transfer(self._plan[position], self._link))

    def flush(self) -> list[int]:
        """Send the rest of the plan. Return the parameters whose bucket left too early."""
        stale = [index for transfer in self._sent if transfer.stale() for index in transfer.bucket.members]
        self.send(everything=True)
        return stale

    def complete(self, step: Step) -> None:
        """Leave the mean in every parameter that has a fresh gradient on any rank, and touch no other."""
        transfers, self._sent = self._sent, []
        if step is not self._steady:
            transfers = self._mend(step, transfers)
        while transfers:
            self._replaced += transfers.pop(0).deliver()
        self._link.channels.mid_step = False

    def _mend(self, step: Step, sent: list[Transfer]) -> list[Transfer]:
        fresh, dense, stale = (step.where(fact) for fact in (Fact.FRESH, Fact.DENSE, Fact.STALE))
        if fresh.any():
            self._learn(fresh & dense)
        needed = [group.bucket for group in self._groups if group.bucket and fresh.any()]
        good = {}
        while sent:
            transfer = sent.pop()
            if transfer.bucket in needed and not stale[transfer.bucket.members].any():
                good[transfer.bucket] = transfer
            else:
                transfer.wait()
        transfers = [good.get(bucket) or Transfer(bucket, self._link) for bucket in needed]
        sparse = np.flatnonzero(fresh & ~dense).tolist()
        for index in sparse:
            average_sparse(self._parameters[index], self._link)
        if needed or sparse:
            self._replan(step)
        self._steady = step if needed and len(self._plan) == len(needed) and not (stale.any() or sparse) else None
        return transfers

    def _learn(self, used: np.ndarray) -> None:
        for group in self._groups:
            members = group.members[used[group.members]].tolist()
            if members != (group.bucket.members if group.bucket else []):
                if group.bucket in self._plan:
                    group.patience = min(4 * group.patience, _MOST_PATIENCE)
                at_an_end = group in (self._groups[0], self._groups[-1])
                group.bucket = Bucket(members, self._parameters, at_an_end) if members else None
                group.streak = 0
            group.streak += 1

    def _replan(self, step: Step) -> None:
        trusted = [group.bucket for group in self._groups if group.bucket and group.streak >= group.patience]
        self._plan = sorted(trusted, key=lambda bucket: step.places[bucket.members].max())
        self._position = [-1] * len(self._parameters)
        for position, bucket in enumerate(self._plan):
            for index in bucket.members:
                self._position[index] = position
