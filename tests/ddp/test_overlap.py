"""What is sent, and when."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.compat.torch import BUCKET_REUSE
from monai_ddp_ext.ddp.buckets import MIB, partition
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
def test_a_graph_that_settles_again_overlaps_again(rank):
    steps = traffic([[0, 1]] * 2 + [[0]] + [[0, 1]] * 6)
    assert steps[-1] == (2, 2)


@ranks(2)
def test_by_default_much_of_a_small_network_has_left_when_backward_reaches_its_first_layers(rank):
    models = AutoDDP(Stack(24), bucket_cap_mb=25), AutoDDP(Stack(24))
    sent, early = record_sending(), []
    for model in models:
        model.module.layers[5].weight.register_hook(lambda _: early.append(sum(sent)))
        for _ in range(2):
            sent.clear()
            model(torch.ones(1, WIDTH), range(24)).sum().backward()
    assert early == [0, 1, 0, 11]


@pytest.mark.parametrize(("own", "gloos"), [(os.SCHED_OTHER, os.SCHED_BATCH), (os.SCHED_IDLE, os.SCHED_IDLE)])
@ranks(2)
def test_only_the_threads_that_carry_buckets_give_way_to_backward(rank, own, gloos):
    def policies():
        return {thread: os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}

    network = Stack()
    os.sched_setscheduler(0, own, os.sched_param(0))
    before = policies()
    AutoDDP(network)
    after = policies()
    assert {after[thread] for thread in after.keys() - before.keys()} == {gloos}
    assert before.items() <= after.items()


@pytest.mark.skipif(bool(BUCKET_REUSE.missing()), reason="older CPU builds of torch cannot count a storage's users")
@ranks(2)
def test_a_steady_step_uses_the_same_memory_again(rank):
    model, addresses, decoys = AutoDDP(Stack(7)), set(), []
    for _ in range(4):
        model.zero_grad()
        decoys.append(torch.empty(WIDTH, WIDTH))  # would take a bucket's place if that were freed
        model(torch.ones(1, WIDTH), [5]).sum().backward()
        addresses.add(model.module.layers[5].weight.grad.data_ptr())
    assert len(addresses) == 1


@ranks(2)
def test_a_forward_pass_starts_with_no_old_gradient_and_without_the_small_buckets(rank):
    model, old = AutoDDP(Stack(7)), []
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda each: old.append(weakref.ref(each.grad.untyped_storage())))
    for _ in range(3):
        model(torch.ones(1, WIDTH), range(7)).sum().backward()
        old += [weakref.ref(model.module.layers[end].weight.grad.untyped_storage()) for end in (0, -1)]
        model.zero_grad()
    with torch.no_grad():
        model(torch.ones(1, WIDTH), range(7))
    assert [storage() for storage in old] == [None] * 27


@ranks(2)
def test_the_small_buckets_leave_the_means_in_the_gradients_that_backward_made(rank):
    network, made = Stack(), {}
    ends = [network.layers[end].weight for end in (0, -1)]
    for weight in ends:
        weight.register_post_accumulate_grad_hook(lambda each: made.update({each: (each.grad, each.grad.clone())}))
    model = AutoDDP(network)
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, WIDTH), rank + 1.0), range(6)).sum().backward()
        for weight in ends:
            gradient, own = made[weight]
            dist.all_reduce(own)
            assert weight.grad is gradient
            torch.testing.assert_close(gradient, own / 2)


def test_a_network_under_a_mebibyte_is_one_bucket():
    assert partition([nn.Parameter(torch.empty(100)) for _ in range(3)], cap=25 * MIB) == [[0, 1, 2]]


def test_the_first_and_last_layers_get_small_buckets_and_dtypes_are_kept_apart():
    parameters = [nn.Parameter(torch.empty(MIB // 4, device="meta")) for _ in range(40)]
    parameters.insert(6, nn.Parameter(torch.empty(1, dtype=torch.float16)))
    groups = partition(parameters, cap=16 * MIB)
    assert [len(group) for group in groups] == [5, 16, 1, 16, 2, 1]
    assert groups[2] == [6] and sorted(index for group in groups for index in group) == list(range(41))
