"""What is sent, and when."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.ddp.reducer.buckets import MIB, partition
from tests.ddp.launch_order import Collective
from tests.ddp.running import ranks

pytestmark = pytest.mark.end_to_end

WIDTH = 512  # a layer is one mebibyte


class Stack(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))

    def forward(self, x, order):
        for index in order:
            x = self.layers[index](x)
        return x


def record_sending():
    """A list that gets the layers' worth of each later reduction."""
    sent, real = [], dist.all_reduce
    dist.all_reduce = lambda tensor, **kwargs: sent.append(tensor.numel() / WIDTH**2) or real(tensor, **kwargs)
    return sent


def traffic(orders):
    """For each step: the layers' worth of gradients sent before the input's gradient was ready, and in all."""
    model, sent, steps = AutoDDP(Stack(), bucket_cap_mb=1), record_sending(), []
    for order in orders:
        sent.clear()
        model.zero_grad()
        x, early = torch.ones(1, WIDTH, requires_grad=True), []
        inner = x * 1
        inner.register_hook(lambda _, early=early: early.append(sum(sent)))
        model(inner, order).sum().backward()
        steps.append((early[0], sum(sent)))
    return steps


@ranks(2)
def test_buckets_leave_during_backward_in_the_order_of_use_without_dead_parameters(rank):
    assert traffic([[4, 0, 5, 2]] * 3) == [(0, 4), (4, 4), (4, 4)]


@ranks(2)
def test_the_steady_part_of_a_varying_graph_still_overlaps(rank):
    steps = traffic([[0, 1, 2, 3 + step % 2] for step in range(8)])
    assert steps[4:] == [(3, 4)] * 4


@ranks(2)
def test_a_graph_that_is_stable_again_overlaps_again(rank):
    steps = traffic([[0, 1]] * 2 + [[0]] + [[0, 1]] * 6)
    assert steps[-1] == (2, 2)


@ranks(2)
def test_buckets_leave_during_backward_under_reentrant_checkpointing(rank):
    model, sent, early = AutoDDP(Stack(), bucket_cap_mb=1), record_sending(), []
    for _ in range(4):
        sent.clear()
        x = torch.ones(1, WIDTH, requires_grad=True) * 1
        x.register_hook(lambda _: early.append(sum(sent)))
        for order in ([0, 1], [1, 2]):
            x = checkpoint(model, x, order, use_reentrant=True)
        model(x, [3]).sum().backward()
    assert (early[-1], sum(sent)) == (4, 4)


@ranks(2)
def test_two_networks_that_take_turns_both_overlap(rank):
    models, sent, early = [AutoDDP(Stack(3), bucket_cap_mb=1) for _ in range(2)], record_sending(), []
    for model in models * 4:
        sent.clear()
        x = torch.ones(1, WIDTH, requires_grad=True) * 1
        x.register_hook(lambda _: early.append(sum(sent)))
        model(x, range(3)).sum().backward()
        early.append(sum(sent))
    assert early[-8:] == [3] * 8


@ranks(2)
def test_a_collective_in_the_loss_or_between_steps_leaves_the_overlap(rank):
    model, sent, early = AutoDDP(Stack(3), bucket_cap_mb=1), record_sending(), []
    for _ in range(3):
        sent.clear()
        x = torch.ones(1, WIDTH, requires_grad=True) * 1
        x.register_hook(lambda _: early.append(int(sum(sent))))
        Collective.apply(model(x, range(3)).sum(), None).backward()
        dist.barrier()
    assert early == [0, 3, 3]


@ranks(2)
def test_between_steps_no_bucket_has_memory_and_the_means_are_in_the_gradients_that_backward_made(rank):
    network, made, buckets, real = Stack(), {}, [], dist.all_reduce
    for weight in network.parameters():
        weight.register_post_accumulate_grad_hook(lambda each: made.update({each: (each.grad, each.grad.clone())}))
    model = AutoDDP(network, bucket_cap_mb=2)
    dist.all_reduce = lambda tensor, **kwargs: buckets.append(tensor) or real(tensor, **kwargs)
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, WIDTH), rank + 1.0), range(6)).sum().backward()
        assert {bucket.untyped_storage().nbytes() for bucket in buckets} == {0}
        for weight, (gradient, own) in made.items():
            real(own)
            assert weight.grad is gradient
            torch.testing.assert_close(gradient, own / 2)


@ranks(2)
def test_a_discarded_network_is_freed(rank):
    model = AutoDDP(Stack(), bucket_cap_mb=1)
    for _ in range(3):
        model(torch.ones(1, WIDTH), range(6)).sum().backward()
    weight, gradient = weakref.ref(model.module.layers[0].weight), weakref.ref(model.module.layers[0].weight.grad)
    del model
    gc.collect()
    assert weight() is gradient() is None


def test_a_network_under_a_mebibyte_is_one_bucket():
    assert partition([nn.Parameter(torch.empty(100)) for _ in range(3)], cap=25 * MIB) == [[0, 1, 2]]


def test_the_first_and_last_layers_get_small_buckets_and_dtypes_are_kept_apart():
    parameters = [nn.Parameter(torch.empty(MIB // 4, device="meta")) for _ in range(40)]
    parameters.insert(6, nn.Parameter(torch.empty(1, dtype=torch.float16)))
    groups = partition(parameters, cap=16 * MIB)
    assert [len(group) for group in groups] == [5, 16, 1, 16, 2, 1]
    assert groups[2] == [6] and sorted(index for group in groups for index in group) == list(range(41))
