"""The collectives that handlers use, which also work without a process group."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def broadcast_object(value: T) -> T:
    """Rank 0's value."""
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def all_gather_object(value: T) -> list[T]:
    """Every rank's value, by rank."""
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values
