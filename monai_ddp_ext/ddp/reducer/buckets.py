"""Averaging gradients over the ranks: dense ones in flat buckets, sparse ones singly."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from operator import is_
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from monai_ddp_ext.ddp.reducer.control import ControlGroup

MIB = 1 << 20
_FIRST_LAYERS = 5 * MIB


def gradient_dtype(parameter: nn.Parameter) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def partition(parameters: Sequence[nn.Parameter], cap: int) -> list[list[int]]:
    """Split parameters into runs of one dtype and about `cap` bytes, from their order and size alone.

    Each run costs a collective, so there are few. The two at the ends are smaller: the last layers' gradients come
    first and can be sent early, and the first layers' come last, when no computation overlaps their transfer.
    """
    sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
    last_layers = len(sizes) - 1 - bisect_left(list(accumulate(reversed(sizes))), min(cap, MIB))
    groups: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, parameter in enumerate(parameters):
        if index == last_layers:
            filling.clear()
        dtype, size = gradient_dtype(parameter), sizes[index]
        group, room = filling.get(dtype, ([], 0))
        if room <= 0 or (len(groups) == 1 and size > room):
            group, room = [], cap if groups else min(cap, _FIRST_LAYERS)
            groups.append(group)
        group.append(index)
        filling[dtype] = group, room - size
    return groups


class Bucket:
    """The gradients of some parameters, copied into one flat tensor. Each rank's own stay whole until `deliver`.

    The tensor has memory only between `send` and `deliver`, so it adds nothing while activations are at their peak. Its
    views are kept, because making them anew costs the training thread more than the copies do.
    """

    def __init__(self, members: Sequence[int], parameters: Sequence[nn.Parameter]) -> None:
        self.members = list(members)
        own = [parameters[index] for index in members]
        *offsets, self.length = accumulate((parameter.numel() for parameter in own), initial=0)
        self._flat = torch.empty(self.length, dtype=gradient_dtype(own[0]), device=own[0].device)
        self._views = [
            self._flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride(), offset)
            for parameter, offset in zip(own, offsets, strict=True)
        ]
        self._resize(0)
        self._work: dist.Work | None = None
        self._gradients: list[Any] = []
        self._versions: list[int] = []  # of those that are dense

    @property
    def in_flight(self) -> bool:
        return self._work is not None

    def send(self, gradients: list[Any] | None, group: dist.ProcessGroup) -> None:
        """Start the all-reduce. Without `gradients`, of zeros."""
        self._gradients = gradients or [None] * len(self.members)
        self._versions = _dense_versions(self._gradients)
        self._resize(self.length)
        if len(self._versions) == len(self.members):
            torch._foreach_copy_(self._views, self._gradients)
        else:
            self._flat.zero_()
            for gradient, view in zip(self._gradients, self._views, strict=True):
                if gradient is not None:
                    view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        self._flat.mul_(1 / group.size())  # before the sum, which could overflow half precision
        self._work = dist.all_reduce(self._flat, group=group, async_op=True)

    def is_stale(self, gradients: list[torch.Tensor | None]) -> bool:
        """Whether a gradient has changed since it was sent."""
        return not all(map(is_, gradients, self._gradients)) or _dense_versions(gradients) != self._versions

    def deliver(self, parameters: Sequence[nn.Parameter], replace: bool) -> None:
        """Put the means in place. `replace` is for gradients that were assigned by hand, and so may share memory."""
        assert self._work is not None
        self._work.wait()
        if len(self._versions) == len(self.members) and not replace:
            torch._foreach_copy_(self._gradients, self._views)
        else:
            for index, mean in zip(self.members, self._views, strict=True):
                _assign(parameters[index], mean, replace)
        self._release()

    def discard(self) -> None:
        if self._work is not None:
            self._work.wait()
            self._release()

    def _release(self) -> None:
        if self._flat.is_cuda:  # It may have been allocated on another stream than the one that reads it now.
            self._flat.record_stream(torch.cuda.current_stream(self._flat.device))
        self._resize(0)
        self._work, self._gradients = None, []

    def _resize(self, length: int) -> None:
        with suppress(NotImplementedError):  # On a third-party device that cannot, the bucket keeps its memory.
            self._flat.untyped_storage().resize_(length * self._flat.element_size())


def _dense_versions(gradients: list[torch.Tensor | None]) -> list[int]:
    return [gradient._version for gradient in gradients if gradient is not None and not gradient.is_sparse]


def _assign(parameter: nn.Parameter, mean: torch.Tensor, replace: bool) -> None:
    own = parameter.grad
    if own is None or own.is_sparse:
        parameter.grad = mean.clone()
    elif replace and (own.requires_grad or not own._is_view()):  # A view may be of someone's flat buffer.
        with torch.enable_grad():  # After create_graph, the value is the mean and the graph stays this rank's.
            parameter.grad = copy = own.clone()
        copy.copy_(mean)
    else:
        own.copy_(mean)


def average_sparse(parameter: nn.Parameter, group: dist.ProcessGroup, control: ControlGroup) -> None:
    """Gather every rank's entries, since NCCL cannot reduce sparse tensors. A rank may have none."""
    own = None if parameter.grad is None else parameter.grad.coalesce()
    sizes = control.all_gather(np.array([0, 0] if own is None else own.indices().shape, np.int64))
    dimensions, longest = sizes.max(axis=0).tolist()
    indices = parameter.new_zeros((longest, dimensions), dtype=torch.int64)
    values = parameter.new_zeros((longest, *parameter.shape[dimensions:]), dtype=gradient_dtype(parameter))
    if own is not None:
        indices[: own._nnz()] = own.indices().T
        values[: own._nnz()] = own.values() / control.size

    def all_gather(padded: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(padded) for _ in range(control.size)]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[:count] for part, count in zip(parts, sizes[:, 1].tolist(), strict=True)])

    entries = all_gather(indices).T, all_gather(values)
    parameter.grad = torch.sparse_coo_tensor(*entries, parameter.shape, check_invariants=False).coalesce()
