"""The collectives that handlers use, which also work without a process group."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from monai_ddp_ext.errors import DDPExtError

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


def on_rank_0(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank gets its value, or raises its `DDPExtError` or `FloatingPointError`."""
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = function()
        except (DDPExtError, FloatingPointError) as error:
            broadcast_object(error)
            raise
    if isinstance(outcome := broadcast_object(outcome), Exception):
        raise outcome
    return outcome


def on_every_rank(items: list[T]) -> list[T]:
    """As many of `items` as every rank has. A script may validate on rank 0 alone."""
    return items[: min(all_gather_object(len(items)))]
