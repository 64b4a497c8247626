"""Collectives that share a backward pass with AutoDDP's. `test_any_graph.py` has the generated cases."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.errors import UsageError
from tests.ddp.graphs import TINY_BUCKETS, gradients
from tests.ddp.launch_order import Collective, same_launch_order
from tests.ddp.running import ranks
from tests.ddp.test_loops import Trap, assert_like_one_process, batch, layers
from tests.ddp.test_wrapper import assert_same_on_all_ranks

pytestmark = pytest.mark.end_to_end

either_way = pytest.mark.parametrize("blocking", [False, True], ids=["async", "blocking"])


class SideHeads(nn.Module):
    def __init__(self, group=None):
        super().__init__()
        self.trunk, self.before, self.head, self.after = map(layers, range(4))
        self.group = group

    def forward(self, x, sides, collective):
        x = self.trunk(x)
        loss = self.before(x).sum() if sides else 0
        x = Collective.apply(x, self.group) if collective else x
        return loss + self.head(x).sum() + (self.after(x).sum() if sides else 0)


def skip_a_head(model, rank, first_collective, blocking=False):
    """Rank 1 leaves the side heads out of step 3, as for a partly labelled case."""
    for step in range(5):
        model.zero_grad()
        with same_launch_order(blocking):
            model(batch(step, rank), (step, rank) != (3, 1), step >= first_collective).backward()
        assert_same_on_all_ranks(gradients(model))


@ranks(2)
def test_stock_ddp_changes_the_order_when_a_skipped_head_lies_before_the_collective(rank):
    stock = DistributedDataParallel(
        SideHeads(dist.new_group()), bucket_cap_mb=TINY_BUCKETS, find_unused_parameters=True
    )
    stock.register_comm_hook(None, allreduce_hook)  # so that its buckets are recorded
    with pytest.raises(AssertionError, match="different orders"):
        skip_a_head(stock, rank, 0)


@either_way
@pytest.mark.parametrize("first_collective", [0, 3], ids=["always", "new in that step"])
@ranks(2)
def test_a_head_that_one_rank_skips_beside_a_layer_with_a_collective(rank, first_collective, blocking):
    for group in (None, dist.new_group()):
        skip_a_head(AutoDDP(SideHeads(group), bucket_cap_mb=TINY_BUCKETS), rank, first_collective, blocking)


@either_way
@pytest.mark.parametrize("skipped", [0, 1], ids=["the first", "the second"])
@ranks(2)
def test_a_whole_network_that_one_rank_leaves_out_of_its_loss(rank, skipped, blocking):
    def passes(models, step, rank):
        losses = [model(batch(step, rank)).square().mean() for model in models]
        (losses[1 - skipped] if (step, rank) == (3, 1) else sum(losses)).backward()

    assert_like_one_process([layers(0), layers(1)], passes, 6, blocking)


@either_way
@ranks(2)
def test_networks_that_take_turns_irregularly(rank, blocking):
    def passes(models, step, rank):
        models[int("0101010011"[step])](batch(step, rank)).square().mean().backward()

    assert_like_one_process([layers(0), layers(1)], passes, 10, blocking)


@ranks(3)
def test_networks_on_different_ranks_reached_in_opposite_orders(rank):
    pair = dist.new_group([0, 1])
    models = [AutoDDP(layers(0), bucket_cap_mb=TINY_BUCKETS)]
    models += [AutoDDP(layers(1), bucket_cap_mb=TINY_BUCKETS, process_group=pair)] if rank < 2 else []
    real = dist.all_reduce
    dist.all_reduce = lambda *args, **kwargs: (work := real(*args, **kwargs), work.wait())[0]  # Another order hangs.
    for step in range(4):
        nn.Sequential(*models[:: -1 if rank else 1])(batch(step, rank)).square().mean().backward()
        assert_same_on_all_ranks(gradients(models[0]))


@ranks(2)
def test_a_collective_after_a_backward_pass_that_raised_at_a_different_layer_on_each_rank(rank):
    network = nn.Sequential(layers(0, Trap), layers(1, Trap))
    model = AutoDDP(network, bucket_cap_mb=TINY_BUCKETS)
    with same_launch_order():
        for step in range(5):
            model.zero_grad()
            network[rank][3].set = step == 2
            try:
                model(batch(step, rank)).square().mean().backward()
            except MemoryError:
                dist.all_reduce(failures := torch.ones(1))
    assert failures.item() == 2
    assert_same_on_all_ranks(gradients(model))


@ranks(2)
def test_a_collective_between_a_constant_loss_and_the_step_stops_the_run_before_a_wrong_gradient(rank):
    model = AutoDDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(UsageError, match=r"called a collective before optimizer\.step.*output\.sum\(\) \* 0"):
        loss = model(batch(0, rank)).mean()
        (torch.zeros((), requires_grad=True) if rank else loss).backward()
        dist.all_reduce(loss.detach(), async_op=True)  # as on NCCL, where the CPU never waits
        optimizer.step()
    if rank == 0:
        dist.all_reduce(loss.detach())


@pytest.mark.parametrize("mode", ["auto", "default"])
@ranks(2)
def test_gradients_travel_on_the_wrapped_group_and_no_other_is_made(rank, mode):
    before = dist.get_pg_count()
    model = AutoDDP(layers(), bucket_cap_mb=TINY_BUCKETS, mode=mode)
    with same_launch_order() as launches:
        model(batch(0, rank)).mean().backward()
    assert dist.get_pg_count() == before
    assert {group for _, group, _ in launches} == ({dist.group.WORLD.group_name} if mode == "auto" else set())
