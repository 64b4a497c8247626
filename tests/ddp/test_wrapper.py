"""AutoDDP as a DistributedDataParallel: its arguments, its state, its log and its refusals."""

import logging
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor
from monai.networks.nets import UNETR
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.compat.installed import version
from monai_ddp_ext.ddp.analysis.guard import WrongMode
from monai_ddp_ext.ddp.drift import PERIOD, WeightsDiverged
from monai_ddp_ext.diagnose.causes import classify
from monai_ddp_ext.errors import UsageError
from tests.ddp.graphs import gradients, train
from tests.ddp.running import ranks
from tests.ddp.test_loops import batch, layers

pytestmark = pytest.mark.end_to_end


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    torch.testing.assert_close(values[0], values[-1], rtol=0, atol=0)


def small_unetr():
    torch.manual_seed(0)
    return UNETR(1, 2, 32, feature_size=2, hidden_size=12, mlp_dim=12, num_heads=2, spatial_dims=2)


def our_log(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("monai_ddp_ext.ddp")]


@pytest.mark.skipif(version("monai") < (1, 4), reason="UNETR has had unused parameters since MONAI 1.4")
@ranks(2)
def test_unetr_on_meta_tensors_fails_in_stock_ddp_and_trains_here_with_one_line_in_the_log(rank, caplog):
    caplog.set_level(logging.INFO, "monai_ddp_ext")
    image = MetaTensor(torch.randn(1, 1, 32, 32) + rank, meta={"case": rank})
    model = AutoDDP(small_unetr(), static_graph=False, find_unused_parameters=True)
    assert model.decision is None
    for _ in range(3):
        model.zero_grad()
        output = model(image)
        output.square().mean().backward()
    assert isinstance(output, MetaTensor) and output.meta["case"] == rank
    assert_same_on_all_ranks(gradients(model))
    unused = tuple(name for name, gradient in gradients(model.module).items() if gradient is None)
    assert (model.decision.mode, model.decision.unused) == ("static_graph", unused) and unused
    assert len(our_log(caplog)) == (rank == 0)
    for line in our_log(caplog):
        assert all(words in line for words in ("UNETR", "static_graph", model.decision.reason, *unused))

    stock = DistributedDataParallel(small_unetr(), process_group=dist.new_group())
    stock(image).mean().backward()
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        stock(image)


@ranks(2)
def test_the_log_speaks_again_when_the_decision_changes(rank, caplog):
    caplog.set_level(logging.INFO, "monai_ddp_ext")
    network = layers()
    network[0].requires_grad_(False)
    model = AutoDDP(network)
    for step in range(6):
        network[0].requires_grad_(step >= 3)
        model(batch(step, rank)).mean().backward()
        assert model.decision.mode == ("default" if step < 3 else None)
        assert model.decision.unused == (("0.weight", "0.bias") if step < 3 else ())
    if rank == 0:
        frozen, thawed = our_log(caplog)
        assert "No unused parameters. Frozen: 0.weight, 0.bias." in frozen
        assert "None of torch's modes would do that: 0.weight, 0.bias got a gradient after being frozen" in thawed


@ranks(2)
def test_state_and_buffers_are_those_of_stock_ddp(rank):
    ours, stock = (
        wrap(layers(rank, middle=lambda: nn.BatchNorm1d(6))) for wrap in (AutoDDP, DistributedDataParallel)
    )  # fmt: skip
    assert isinstance(ours, DistributedDataParallel)
    for step in range(3):
        for model in (ours, stock):
            model(batch(step, rank)).square().mean().backward()
    assert_same_on_all_ranks(ours.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(batch(9, 0)), stock.eval()(batch(9, 0)))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    torch.testing.assert_close(gradients(ours), gradients(stock))


@ranks(2)
def test_buffers_and_ignored_parameters_can_stay_local(rank):
    network = layers(middle=lambda: nn.BatchNorm1d(6))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, ["4.weight"])
    model = AutoDDP(network, broadcast_buffers=False)
    model(batch(0, rank)).square().mean().backward()
    assert_same_on_all_ranks(network[0].weight.grad)
    for local in (network[3].running_mean, network[4].weight.grad):
        with pytest.raises(AssertionError):
            assert_same_on_all_ranks(local)


@ranks(2)
def test_gradients_keep_their_layout_and_are_not_overwritten_later(rank):
    network = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    # Older torch's own DDP cannot broadcast complex parameters over gloo.
    network.phase = nn.Parameter(torch.ones(3, dtype=torch.complex64 if version("torch") >= (2, 10) else None))
    network.steps = nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)
    network.empty = nn.Parameter(torch.zeros(0))
    model, kept = AutoDDP(network), []
    for step in range(3):
        model.zero_grad()
        loss = model(torch.ones(1, 3, 3, 3) * (step + rank)).sum() + (network.phase * rank).real.sum()
        (loss + network.empty.sum()).backward()
        assert network.weight.grad.stride() == network.weight.stride()
        kept.append(network.weight.grad)
    assert [gradient.unique().item() for gradient in kept] == [0.5, 1.5, 2.5]
    assert network.phase.grad.tolist() == [0.5] * 3


@ranks(2)
def test_layers_added_or_cast_after_wrapping(rank):
    network = layers()
    model = AutoDDP(network)
    for step in range(6):
        if step == 2:
            network.append(layers(1))
        if (step, rank) == (1, 1):
            network[1] = nn.Tanh()
        if step == 4:
            network.double()
        model.zero_grad()
        model(batch(step, rank).to(network[0].weight.dtype)).square().mean().backward()
        assert_same_on_all_ranks(gradients(model))


@pytest.mark.parametrize("inside", [False, True], ids=["compiled wrapper", "compiled network"])
@ranks(2)
def test_torch_compile(rank, inside):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = layers()

        def forward(self, x):
            return self.body(x).relu()

    plain, network, compiled = AutoDDP(Network()), Network(), partial(torch.compile, backend="aot_eager")
    model = AutoDDP(compiled(network)) if inside else compiled(AutoDDP(network))
    for step in range(3):
        for each in (plain, model):
            each.zero_grad()
            each(batch(step, rank)).square().mean().backward()
        torch.testing.assert_close(gradients(network), gradients(plain.module))
    assert model.decision.mode == "default"
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@ranks(2)
def test_compiled_autograd_is_refused_and_the_remedy_works(rank):
    def gradient(mode):
        model = AutoDDP(nn.Linear(1, 1), mode=mode)
        torch.compile(lambda x: model(x).sum().backward(), backend="eager")(torch.tensor([rank + 1.0]))
        return model.module.weight.grad.item()

    torch._dynamo.config.compiled_autograd = True
    with pytest.raises(UsageError, match=r'compiled autograd.*mode="default".*python_reducer'):
        gradient("auto")
    torch._dynamo.config.optimize_ddp = "python_reducer"
    if version("torch") >= (2, 7):
        assert gradient("default") == 1.5
    else:
        with pytest.raises(UsageError, match="in any mode"):
            gradient("default")


@pytest.mark.skipif(torch.cuda.is_available(), reason="device_ids=[0] then names a real GPU")
@ranks(1)
def test_device_arguments_as_configs_pass_them(rank):
    for device in (torch.device("cpu"), "cpu", None, 0, "cuda:0"):
        model = AutoDDP(layers(), [device], output_device=device)
        model(batch(0, 0)).mean().backward()
        assert model.device_ids is None and model.decision.mode == "default"


@ranks(1)
def test_refusals_name_the_cause_and_the_remedy(rank):
    model = AutoDDP(layers(), mode=" Auto")
    split = layers()
    split[4].to("meta")
    for action, words in [
        (lambda: model.register_comm_hook(None, allreduce_hook), "register_comm_hook.*Pin a mode"),
        (model.join, "join.*Pin a mode"),
        (lambda: Join([model]), "join.*Pin a mode"),
        (lambda: AutoDDP(layers(), mixed_precision=object()), "mixed_precision.*Pin a mode"),
        (lambda: AutoDDP(layers(), mode="find_unsued"), "Did you mean 'find_unused'"),
        (lambda: AutoDDP(nn.ReLU()), "no parameters"),
        (lambda: AutoDDP(split), "'0.weight' is on cpu, '4.weight' is on meta"),
    ]:
        with pytest.raises(UsageError, match=words):
            action()
    with pytest.raises(ValueError, match="SyncBatchNorm layers only work with GPU"):
        AutoDDP(nn.SyncBatchNorm(3))
    with pytest.raises(RuntimeError, match="uninitialized parameters"):
        AutoDDP(nn.LazyLinear(3))


def test_a_missing_process_group_is_explained():
    with pytest.raises(UsageError, match="init_process_group"):
        AutoDDP(layers())


@ranks(3)
def test_wrapping_on_a_subgroup_needs_no_other_rank(rank):
    group = dist.new_group([1, 2])
    if rank:
        model = AutoDDP(nn.Linear(1, 1), process_group=group)
        for _ in range(2):
            model.zero_grad()
            model(torch.tensor([float(rank)])).backward()
            assert model.module.weight.grad.item() == 1.5
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group())  # torch names a group by how many this rank has made
    assert total.item() == 3


@ranks(2)
def test_discarded_wrappers_leave_no_sockets_or_hooks(rank):
    network, counts = layers(), []
    for step in range(12):
        AutoDDP(network).train()
        model = AutoDDP(network)
        model(batch(step, rank)).mean().backward()
        del model
        counts.append(psutil.Process().num_fds())
    assert counts[-1] == counts[1]
    assert not network[0].weight._post_accumulate_grad_hooks


@pytest.mark.parametrize(
    ("mode", "features", "names", "needed", "cause"),
    [
        ("default", ["side_output"], "side.weight, side.bias", "find_unused", "unused_parameters"),
        ("default", ["reentrant", "repeated"], "layers.", "static_graph", "ready_twice"),
        ("find_unused", ["reentrant"], "layers.", "default", "ready_twice"),
        ("find_unused", ["loss_only"], "penalty", "default", "ready_twice"),
        ("static_graph", ["changing"], "layers.", "find_unused", "graph_changed"),
        ("static_graph", ["no_sync"], "no_sync", "find_unused", "wrong_mode"),
        ("default", ["freezing"], "layers.", None, "unused_parameters"),
    ],
)
@ranks(2)
def test_a_pinned_mode_that_fails_names_the_parameters_and_the_mode_to_use(rank, mode, features, names, needed, cause):
    with pytest.raises(WrongMode) as caught:
        train(3, lambda network: AutoDDP(network, mode=mode), features)
    message = str(caught.value)
    assert caught.value.needed == needed
    assert f'mode "{mode}"' in message and names in message and f'Use mode "{needed or "auto"}"' in message
    assert classify(f"WrongMode: {message}").name == cause


@ranks(2)
def test_a_pinned_mode_is_torchs_own_with_its_hooks_and_join(rank):
    model = AutoDDP(layers(middle=lambda: nn.BatchNorm1d(6)), mode="find-unused", static_graph=True)
    assert (model.find_unused_parameters, model.static_graph) == (True, False)
    calls = []

    def hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def steps(count):
        for step in range(count):
            optimizer.zero_grad()
            model(batch(step, rank)).square().mean().backward()
            optimizer.step()

    with model.join():
        steps(2 + 2 * rank)
    steps(4)
    assert len(calls) == 8 and model.decision.mode == "default"
    assert_same_on_all_ranks(model.state_dict())


@ranks(2)
def test_pinned_default_accepts_a_parameter_that_autograd_visits_without_a_gradient(rank):
    class Ignore(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, parameter: x.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    network = layers()
    network.idle = nn.Parameter(torch.ones(1))
    model = AutoDDP(network, mode="default")
    for step in range(3):
        Ignore.apply(model(batch(step, rank)), network.idle).mean().backward()
    assert_same_on_all_ranks(gradients(model))


@pytest.mark.parametrize("mode", ["auto", "default"])
@ranks(3)
def test_drifting_weights_stop_every_rank(rank, mode):
    model = AutoDDP(layers(), mode=mode)
    with torch.no_grad():
        model.module[0].bias[0] = torch.nan  # the same everywhere, so no drift
    with pytest.raises(WeightsDiverged, match=r"worker 2 differs from worker 0 in 2\.weight\.") as caught:
        for step in range(PERIOD + 2):
            model(batch(step, rank)).mean().backward()
            if (step, rank) == (25, 2):
                model.module[2].weight.data[0, 0] += 1e-3
    assert step == PERIOD and caught.value.parameters == ("2.weight",)


@ranks(2)
def test_a_skipped_backward_pass_is_noticed_within_steps(rank):
    model = AutoDDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(WeightsDiverged):
        for step in range(20):
            optimizer.zero_grad()
            for _ in range(1 if (step, rank) == (12, 1) else 2):
                model(batch(step, rank)).square().mean().backward()
            optimizer.step()
    assert step <= 13


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@ranks(2)
def test_wrapping_again_gives_the_mean_and_no_warning(rank, caplog):
    for again, turns in [
        (AutoDDP, [0, 1, 1, 1]),
        (AutoDDP, [1, 0, 1, 0]),
        (partial(AutoDDP, mode="default"), [0, 1, 1, 1]),
        (lambda network: AutoDDP(nn.Sequential(network, nn.Identity())), [0, 1, 1, 1]),
        (lambda network: AutoDDP(network[0]), [0, 1, 1, 1]),
    ]:
        network = nn.Sequential(nn.Linear(1, 1), nn.PReLU(init=1.0))
        optimizer, wrappers = torch.optim.SGD(network.parameters(), lr=0), [AutoDDP(network)]
        for turn in turns:
            if turn == len(wrappers):
                wrappers.append(again(network))
            optimizer.zero_grad()
            wrappers[turn](torch.tensor([float(rank)])).sum().backward()
            optimizer.step()
            assert network[0].weight.grad.item() == 0.5
    assert warnings_in(caplog) == []


@ranks(2)
def test_a_second_wrapper_does_not_hide_gradients_that_stay_local(rank, caplog):
    network = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    optimizer, whole, part = torch.optim.SGD(network.parameters(), lr=0), AutoDDP(network), AutoDDP(network[0])
    whole.module[1](part(torch.tensor([float(rank)]))).sum().backward()
    optimizer.step()
    assert warnings_in(caplog) == [
        "AutoDDP: in Sequential, this step's gradients are not averaged. Call the wrapped network, not its .module."
    ]
