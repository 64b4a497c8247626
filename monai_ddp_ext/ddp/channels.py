"""The process groups of one wrapped network.

Collectives pair up by their order within a group. Ranks whose graphs differ start a bucket at different moments, so
buckets cannot share a group with SyncBatchNorm, a distributed loss or another network.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from monai_ddp_ext.compat import torch as torch_compat


@dataclass
class Channels:
    data: dist.ProcessGroup  # carries tensors on the network's device
    control: dist.ProcessGroup  # carries notes on the CPU, so no GPU is waited for
    owner: "weakref.ref[Link]"
    mid_step: bool = False  # buckets are on their way


# torch keeps a group's threads and sockets until the job ends, so those of discarded networks are used again.
_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, bool], list[Channels]]]" = (
    weakref.WeakKeyDictionary()
)


class Link:
    """A network's way to the other ranks of `parent`. Without `carries_data`, it needs only a CPU group."""

    def __init__(self, parent: dist.ProcessGroup, device: torch.device, carries_data: bool) -> None:
        self.parent, self._device = parent, device
        self._own_data = carries_data and device.type != "cpu"
        self.rank, self.size = dist.get_rank(parent), dist.get_world_size(parent)

    def gather(self, note: np.ndarray) -> Callable[[], np.ndarray]:
        """Start collecting `note`, which has one shape everywhere. The result waits, and gives a row for each rank."""
        if self.size == 1:
            return lambda: note[None]
        notes = np.empty((self.size, *note.shape), note.dtype)
        rows = [torch.from_numpy(row) for row in notes]
        work = dist.all_gather(rows, torch.from_numpy(note), group=self.channels.control, async_op=True)

        def result() -> np.ndarray:
            work.wait()
            return notes

        return result

    def connect(self) -> None:
        """Get the channels now, not at their first use. Either way, every rank must take part."""
        if self.size > 1:
            _ = self.channels

    @cached_property
    def channels(self) -> Channels:
        made = _made.setdefault(self.parent, {}).setdefault((self._device.type, self._own_data), [])
        if made:
            here = [not channels.mid_step and channels.owner() is None for channels in made]
            free = torch.tensor(here, dtype=torch.int32, device=self._device)
            dist.all_reduce(free, dist.ReduceOp.MIN, group=self.parent)
            for channels, everywhere in zip(made, free.tolist(), strict=True):
                if everywhere:
                    channels.owner = weakref.ref(self)
                    return channels
        ranks = dist.get_process_group_ranks(self.parent)
        settings: dict[str, Any] = {
            "timeout": torch_compat.group_timeout(self.parent, self._device),
            "use_local_synchronization": len(ranks) < dist.get_world_size(),
        }
        with _batch_threads() if self._device.type == "cpu" else nullcontext():
            control: Any = dist.new_group(ranks, backend="gloo", **settings)
        # Rank 0 may host the store, so it must not go on, fail and exit while another rank is still connecting.
        dist.all_reduce(torch.zeros(1, device="cpu"), group=control)
        # With no back end named, a group gets the job's own.
        data: Any = dist.new_group(ranks, **settings) if self._own_data else control
        made.append(Channels(data, control, weakref.ref(self)))
        return made[-1]


@contextmanager
def _batch_threads() -> Iterator[None]:
    """Threads started here get their usual share of the CPU, but on waking do not preempt one that is running.

    gloo's wake for each piece of a bucket, and would keep interrupting the backward pass and each other. A policy
    that the user chose is left alone, and so is a sandbox that refuses the change.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
