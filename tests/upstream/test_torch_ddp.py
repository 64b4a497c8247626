"""What AutoDDP relies on in torch's autograd engine and DistributedDataParallel."""

import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _get_process_group_store
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors
from torch.utils.checkpoint import checkpoint

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.ddp.analysis.policy import MODES, objections
from monai_ddp_ext.ddp.reducer.interception import before_every_collective
from tests.ddp.graphs import Attributes, Fields, train
from tests.ddp.running import ranks
from tests.handlers.ranks import on_ranks

queue_callback = torch.autograd.Variable._execution_engine.queue_callback


def test_callbacks_run_in_order_after_all_gradients_and_may_queue_more():
    x, events = torch.ones(1, requires_grad=True), []

    def first():
        events.append(x.grad.item())
        queue_callback(lambda: events.append("queued last"))

    y = x * 2
    y.register_hook(lambda _: queue_callback(first) or queue_callback(lambda: events.append("second")))
    y.backward()
    assert events == [2, "second", "queued last"]


def test_a_nested_pass_is_another_task_and_ends_inside_a_node():
    layer, x, seen = nn.Linear(1, 1), torch.ones(1, requires_grad=True), []

    def record(_):
        task = torch._C._current_graph_task_id()
        queue_callback(lambda: seen.append((task, torch._C._current_autograd_node() is not None)))

    layer.weight.register_post_accumulate_grad_hook(record)
    x.register_post_accumulate_grad_hook(record)
    checkpoint(layer, x, use_reentrant=True).backward()
    (inner, inner_in_node), (outer, outer_in_node) = seen
    assert inner != outer and inner_in_node and not outer_in_node
    assert torch._C._current_graph_task_id() == -1


def test_a_pass_that_raises_drops_its_callbacks_uncalled():
    queued = []

    def fail(_):
        def callback():
            queued.clear()

        queue_callback(callback)
        queued.append(weakref.ref(callback))
        del callback
        raise KeyError

    y = torch.ones(1, requires_grad=True) * 2
    y.register_hook(fail)
    with pytest.raises(KeyError):
        y.backward()
    assert queued[0]() is None


def test_backward_can_be_told_from_autograd_grad():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: seen.append(torch.autograd._is_checkpoint_valid()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [False, True]


def test_a_hook_outlives_freezing_and_accumulation_shows_in_the_version():
    layer, versions = nn.Linear(2, 2), []
    layer.weight.register_post_accumulate_grad_hook(lambda weight: versions.append(weight.grad._version))
    layer.requires_grad_(False).requires_grad_(True)
    for _ in range(2):
        layer(torch.ones(2, 2)).sum().backward()
    assert versions[0] < versions[1] and not layer.weight.grad._is_view()


def test_views_outlive_their_storage_being_emptied_and_are_filled_in_one_call():
    flat = torch.empty(4)
    views = list(flat.split(2))
    flat.untyped_storage().resize_(0)
    flat.untyped_storage().resize_(16)
    torch._foreach_copy_(views, [torch.zeros(2), torch.ones(2)])
    assert flat.tolist() == [0, 0, 1, 1]


@ranks(2)
def test_a_group_has_a_store_of_its_own(rank):
    stores = _get_process_group_store(dist.new_group()), _get_process_group_store(dist.group.WORLD)
    for store in stores:
        store.add("key", 1)
    dist.barrier()
    assert [store.add("key", 0) for store in stores] == [2, 2]


@ranks(2)
def test_every_collective_goes_through_the_dispatcher_and_still_works_behind_our_kernel(rank):
    """`_dispatch_get_all_op_names` finds the operators, and `_dispatch_keyset_full_after` skips our own key."""
    calls, group, stock = [], dist.new_group(), DistributedDataParallel(nn.Linear(1, 1))
    assert before_every_collective(lambda: calls.append(1))

    def changed(launch, inference=False):
        with torch.inference_mode(inference):
            x, before = torch.tensor([rank + 1.0]), len(calls)
            result = launch(x)
        assert len(calls) > before
        return (result if isinstance(result, torch.Tensor) else x).tolist()

    def gathered(x):
        parts = [None, None]
        dist.all_gather_object(parts, x)
        return torch.cat(parts)

    def stock_step(x):
        stock(x).backward()
        return stock.module.weight.grad[0]

    assert changed(dist.all_reduce) == changed(dist.all_reduce, inference=True) == [3]
    assert changed(lambda x: dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True).get_future().wait()) == [2]
    assert (
        changed(lambda x: dist.broadcast(x, 0)) == changed(lambda x: [dist.send, dist.recv][rank](x, 1 - rank)) == [1]
    )
    assert changed(lambda x: dist.barrier()) == changed(lambda x: dist.monitored_barrier()) == [rank + 1]
    assert changed(gathered) == [1, 2] and changed(stock_step) == [1.5]
    assert changed(torch.compile(lambda x: (dist.all_reduce(x), x * 2)[1], backend="aot_eager")) == [6]


def test_ddp_looks_inside_dataclasses_but_no_other_objects():
    x = torch.ones(1)
    assert list(_find_tensors(Fields(x, None))) == [x] and not list(_find_tensors(Attributes(x, None)))


@ranks(1)
def test_the_steps_of_ddp_that_are_overridden(rank):
    calls = []

    def recording(name):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(DistributedDataParallel, name)(self, *args, **kwargs)

        return method

    names = ["_ddp_init_helper", "_pre_forward", "will_sync_module_buffers", "_post_forward"]
    model = type("Spy", (DistributedDataParallel,), {name: recording(name) for name in names})(nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    assert list(dict.fromkeys(calls)) == names
    assert model.reducer._rebuild_buckets() and not model.reducer._rebuild_buckets()
    assert model.process_group._get_backend(torch.device("cpu")).options._timeout.total_seconds() > 0
    overridden = [name for name, value in vars(AutoDDP).items() if callable(value)]
    assert {name for name in overridden if not hasattr(DistributedDataParallel, name)} == {
        "_place",
        "_watch",
        "_require_pinned",
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("features", "right"),
    [
        ([], "default static_graph find_unused"),
        (["dead"], "static_graph find_unused"),
        (["changing"], "find_unused"),
        (["reentrant"], "default static_graph"),
        (["reentrant", "repeated"], "static_graph"),
        (["loss_only"], "default static_graph"),
        (["side_output"], "find_unused"),
        (["no_sync"], "default find_unused"),
        (["object_output"], "default"),
        (["freezing"], ""),
        (["two_backwards"], ""),
    ],
    ids=str,
)
def test_the_policy_knows_which_of_torchs_modes_are_right(features, right):
    def stock(mode):
        flags = {"static_graph": mode == "static_graph", "find_unused_parameters": mode == "find_unused"}
        train(3, partial(DistributedDataParallel, **flags), features)
        dist.barrier()
        return True

    def predicted():
        history = train(3, AutoDDP, features)[0]._record.history
        return [mode for mode in MODES if not objections(history, mode)]

    assert [mode for mode in MODES if on_ranks(2, stock, mode) == [True, True]] == right.split()
    assert on_ranks(1, predicted) == [right.split()]
