"""The process groups of one wrapped network.

Collectives pair up by their order within a group. Ranks whose graphs differ start a bucket at different moments, so
buckets cannot share a group with SyncBatchNorm, a distributed loss or another network.
"""

import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist


class Channels:
    """`data` carries tensors on the network's device. `control` carries notes on the CPU, so no GPU is waited for."""

    def __init__(self, parent: dist.ProcessGroup, device: torch.device, with_data: bool) -> None:
        ranks = dist.get_process_group_ranks(parent)
        settings: dict[str, Any] = {
            "timeout": parent._get_backend(device).options._timeout,
            "use_local_synchronization": len(ranks) < dist.get_world_size(),
        }
        self.size = len(ranks)
        self.control = dist.new_group(ranks, backend="gloo", **settings)
        separate = with_data and device.type != "cpu"
        self.data = dist.new_group(ranks, backend=dist.get_backend(parent), **settings) if separate else self.control
        self.mid_step = False
        self._owner: weakref.ref[object] | None = None

    def gather(self, note: np.ndarray) -> "Gathering":
        """Start collecting `note`, which has one shape everywhere, from every rank."""
        return Gathering(torch.from_numpy(note), self)

    @property
    def free(self) -> bool:
        return not self.mid_step and (self._owner is None or self._owner() is None)


class Gathering:
    def __init__(self, note: torch.Tensor, channels: Channels) -> None:
        self._notes = note.new_empty((channels.size, *note.shape))
        self._work = dist.all_gather(list(self._notes), note, group=channels.control, async_op=True)

    def result(self) -> np.ndarray:
        """One row for each rank."""
        self._work.wait()
        return self._notes.numpy()


# torch keeps a group's threads and sockets until the job ends, so those of discarded networks are used again.
_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, bool], list[Channels]]]" = (
    weakref.WeakKeyDictionary()
)


def lease(owner: object, parent: dist.ProcessGroup, device: torch.device, with_data: bool) -> Channels:
    """Channels that are `owner`'s for as long as it lives. Every rank of `parent` must call this."""
    made = _made.setdefault(parent, {}).setdefault((device.type, with_data), [])
    free = torch.tensor([channels.free for channels in made], dtype=torch.int32, device=device)
    if made:
        dist.all_reduce(free, dist.ReduceOp.MIN, group=parent)
    chosen = next((channels for channels, everywhere in zip(made, free.tolist(), strict=True) if everywhere), None)
    if chosen is None:
        chosen = Channels(parent, device, with_data)
        made.append(chosen)
    chosen._owner = weakref.ref(owner)
    return chosen
