"""The collectives that handlers use, which also work without a process group."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from monai_ddp_ext.compat.torch import group_timeout
from monai_ddp_ext.errors import DDPExtError

T = TypeVar("T")

_host_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def broadcast_object(value: T, group: Any = None) -> T:
    """Rank 0's value."""
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box, group=group)
    return box[0]


def all_gather_object(value: T, group: Any = None) -> list[T]:
    """Every rank's value, by rank."""
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group)
    return values


def gather_object(value: T, group: Any = None) -> list[T]:
    """On rank 0, every rank's value."""
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.gather_object(value, values if rank() == 0 else None, group=group)
    return values


def largest(numbers: list[int]) -> list[int]:
    """Each number's maximum over the ranks. It is cheap enough for every step, since no GPU is waited for."""
    if size() == 1:
        return numbers
    group = host_group()
    tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu" if group else _device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def host_group() -> Any:
    """All ranks, over gloo, so that nothing passes through a GPU. The first call is a collective.

    None, which stands for the default group, if gloo cannot connect the nodes.
    """
    if size() > 1 and (world := dist.group.WORLD) not in _host_groups:
        try:
            group = dist.new_group(backend="gloo", timeout=group_timeout(world, _device()))
        except (RuntimeError, ValueError):
            group = None
        _host_groups[world] = group if all(all_gather_object(group is not None)) else None
    return _host_groups[dist.group.WORLD] if size() > 1 else None


def _device() -> torch.device:
    is_nccl = "nccl" in dist.get_backend() and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_nccl else torch.device("cpu")


def on_rank_0(function: Callable[[], T], group: Any = None) -> T:
    """Call `function` on rank 0. Every rank gets its value, or raises its `DDPExtError` or `FloatingPointError`."""
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = function()
        except (DDPExtError, FloatingPointError) as error:
            broadcast_object(error, group)
            raise
    if isinstance(outcome := broadcast_object(outcome, group), Exception):
        raise outcome
    return outcome


def on_every_rank(items: list[T]) -> list[T]:
    """As many of `items` as every rank has. A script may validate on rank 0 alone."""
    return items[: min(all_gather_object(len(items)))]
