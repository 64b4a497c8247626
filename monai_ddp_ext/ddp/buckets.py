"""Averaging gradients over the ranks: dense ones in flat buckets, sparse ones singly."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.ddp.channels import Link

MIB = 1 << 20
_ALIGNMENT = 64  # bytes; kernels take their vectorised path on aligned tensors only
# This bucket is made only as backward ends, which leaves room at the peak for gloo's scratch space.
_FIRST_LAYERS = 5 * MIB


def gradient_dtype(parameter: nn.Parameter) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def partition(parameters: Sequence[nn.Parameter], cap: int) -> list[list[int]]:
    """Split parameters into runs of one dtype and about `cap` bytes, from their order and size alone.

    Each run costs a collective, so there are few. Those at the ends are shorter. The last layers' gradients come first,
    and should not wait with the link idle. The first layers' come last, when no work is left to hide their transfer.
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
    """Where the gradients of some parameters lie in one flat tensor."""

    def __init__(self, members: Sequence[int], parameters: Sequence[nn.Parameter], at_an_end: bool) -> None:
        self.members = list(members)
        self.parameters = [parameters[index] for index in members]
        self.dtype = gradient_dtype(self.parameters[0])
        self.slots: list[tuple[torch.Size, tuple[int, ...], int]] = []
        self.length = 0
        gaps: list[int] = []
        for parameter in self.parameters:
            self.slots.append((parameter.shape, torch.empty_like(parameter, device="meta").stride(), self.length))
            end = self.length + parameter.numel()
            self.length = end + -end % (_ALIGNMENT // self.dtype.itemsize)
            gaps += range(end, self.length)
        self._gaps = torch.tensor(gaps, dtype=torch.int64).to(self.parameters[0].device, non_blocking=True)
        self.keeps_memory = self._gaps.is_cpu and not at_an_end
        # A large block that outlived the step would move about in glibc's heap, and often hold up its top. Freeing it
        # then trims the heap, and the next pass faults all its convolution buffers in again.
        self.copies_back = self._gaps.is_cpu and at_an_end
        self._kept: torch.Tensor | None = None
        self._users_when_idle = 0

    def memory(self) -> torch.Tensor:
        """A flat tensor that nobody else refers to.

        A GPU's allocator is quick, so there none is held while activations are at their peak. On the CPU new memory
        costs a fault for each page, so the same is used again once `zero_grad` has let go of it. The buckets at the
        network's two ends are small enough to do without, which keeps the peak below torch's.
        """
        if self._kept is not None and _users(self._kept) == self._users_when_idle:
            return self._kept
        flat = torch.empty(self.length, dtype=self.dtype, device=self._gaps.device).index_fill_(0, self._gaps, 0)
        if self.keeps_memory and torch_compat.BUCKET_REUSE.available():
            self._kept, self._users_when_idle = flat, _users(flat)
        return flat


def _users(tensor: torch.Tensor) -> int:
    """A count that rises with each tensor that shares this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


class Transfer:
    """One bucket on its way. It carries copies, so each rank's own gradients stay whole until `deliver`.

    As a rule its memory then becomes the gradients, which saves copying them back.
    """

    def __init__(self, bucket: Bucket, link: Link) -> None:
        self.bucket = bucket
        flat = bucket.memory()
        self._views = [flat.as_strided(*slot) for slot in bucket.slots]
        self._sent = [parameter.grad for parameter in bucket.parameters]
        self._versions = [None if gradient is None else gradient._version for gradient in self._sent]
        share = 1 / link.size  # taken before the sum, which could overflow half precision
        for gradient, view in zip(self._sent, self._views, strict=True):
            if gradient is None:
                view.zero_()
            else:
                torch.mul(gradient.to_dense() if gradient.is_sparse else gradient, share, out=view)
        self._work = dist.all_reduce(flat, group=link.channels.data, async_op=True)

    def stale(self) -> bool:
        """Whether a gradient has changed since it was copied."""
        return any(
            parameter.grad is not sent or (sent is not None and sent._version != version)
            for parameter, sent, version in zip(self.bucket.parameters, self._sent, self._versions, strict=True)
        )

    def wait(self) -> None:
        self._work.wait()

    def deliver(self) -> list[torch.Tensor]:
        """Put the means in place. Return the gradients that they replaced, where `zero_grad` will free nothing."""
        self.wait()
        replaced = []
        for parameter, mean in zip(self.bucket.parameters, self._views, strict=True):
            own = parameter.grad
            if own is None or own.is_sparse:
                parameter.grad = mean
            elif own.requires_grad:  # create_graph: the value is the mean, the graph stays this rank's
                with torch.enable_grad():
                    parameter.grad = kept = own.clone()
                kept.data.copy_(mean)
            elif self.bucket.copies_back or own._is_view():  # a view may be of someone's flat buffer: keep its address
                own.copy_(mean)
            else:
                parameter.grad = mean
                replaced.append(own)
        return replaced if self.bucket.keeps_memory else []


def average_sparse(parameter: nn.Parameter, link: Link) -> None:
    """Gather every rank's entries, since NCCL cannot reduce sparse tensors. A rank may have none."""
    own = None if parameter.grad is None else parameter.grad.coalesce()
    sizes = link.gather(np.array([0, 0] if own is None else own.indices().shape, np.int64))()
    dimensions, longest = sizes.max(axis=0).tolist()
    indices = parameter.new_zeros((longest, dimensions), dtype=torch.int64)
    values = parameter.new_zeros((longest, *parameter.shape[dimensions:]), dtype=gradient_dtype(parameter))
    if own is not None:
        indices[: own._nnz()] = own.indices().T
        values[: own._nnz()] = own.values() / link.size

    def from_all(padded: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(padded) for _ in range(link.size)]
        dist.all_gather(parts, padded, group=link.channels.data)
        return torch.cat([part[:count] for part, count in zip(parts, sizes[:, 1].tolist(), strict=True)])

    entries = from_all(indices).T, from_all(values)
    parameter.grad = torch.sparse_coo_tensor(*entries, parameter.shape, check_invariants=False).coalesce()
