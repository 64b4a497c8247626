"""Checking NCCL's rule on gloo, which does not mind: all ranks launch collectives in one order, over all groups."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist


class Collective(torch.autograd.Function):
    """Like SyncBatchNorm, it launches a collective in the middle of backward."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = torch.ones(1, device=gradient.device)
        dist.all_reduce(total, group=ctx.group)
        return gradient * (total / dist.get_world_size(ctx.group)), None


@contextmanager
def same_launch_order(blocking=False):
    """Yields the launches so far. With `blocking`, each waits for all ranks, as under CUDA_LAUNCH_BLOCKING=1."""
    launches = []

    def recording(name):
        real = getattr(dist, name)

        def call(first, *args, group=None, **kwargs):
            work = real(first, *args, **kwargs, **({"group": group} if group else {}))
            # After the call, since AutoDDP may launch its own from inside it.
            launches.append((name, getattr(group, "group_name", None), getattr(first, "shape", None)))
            if blocking and work is not None:
                work.wait()
            return work

        return patch.object(dist, name, call)

    with ExitStack() as stack:
        for name in ("all_reduce", "all_gather", "_broadcast_coalesced"):
            stack.enter_context(recording(name))
        yield launches
    orders = [None] * dist.get_world_size()
    dist.all_gather_object(orders, launches)
    assert all(order == launches for order in orders), "the ranks launched collectives in different orders"
