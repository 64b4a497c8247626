"""Training loops that do more than one forward and one backward pass a step."""

import copy
import logging
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.ddp.drift import WeightsDiverged
from tests.ddp.graphs import TINY_BUCKETS, gradients
from tests.ddp.launch_order import same_launch_order
from tests.ddp.running import ranks

pytestmark = pytest.mark.end_to_end


def layers(seed=0, middle=nn.Tanh):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), middle(), nn.Linear(6, 6))


def batch(step, rank):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * step + rank))


def assert_like_one_process(networks, passes, steps=4, blocking=False):
    """`passes(models, step, rank)` runs one rank's passes of a step, on wrapped and on plain networks."""
    references = nn.ModuleList(copy.deepcopy(networks))
    models = [AutoDDP(network, bucket_cap_mb=TINY_BUCKETS) for network in networks]
    networks = nn.ModuleList(networks)
    optimizer = torch.optim.SGD(networks.parameters(), lr=0.1)
    for step in range(steps):
        references.load_state_dict(networks.state_dict())
        each = []
        for rank in range(dist.get_world_size()):
            references.zero_grad()
            passes(list(references), step, rank)
            each.append(gradients(references))
        optimizer.zero_grad()
        with same_launch_order(blocking):
            passes(models, step, dist.get_rank())
            optimizer.step()
        for name, actual in gradients(networks).items():
            held = [own[name] for own in each if own[name] is not None]
            torch.testing.assert_close(actual, sum(held) / len(each) if held else None, msg=f"step {step}, {name}")
    return models


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
@ranks(2)
def test_two_networks_reached_in_opposite_orders(rank, debug):
    torch.distributed.set_debug_level(getattr(torch.distributed.DebugLevel, debug))

    def passes(models, step, rank):
        first, second = models[:: 1 if (step // 2 + rank) % 2 else -1]
        second(first(batch(step, rank))).square().mean().backward()

    assert_like_one_process([layers(0), layers(1)], passes)


@ranks(2)
def test_a_gan_with_a_gradient_penalty_and_a_frozen_critic(rank):
    def passes(models, step, rank):
        generator, critic = models
        fake, real = generator(batch(step, rank)), batch(-step, rank).requires_grad_()
        for _ in range(1 + rank):
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        (critic(fake.detach()).mean() + slope.square().mean()).backward()
        critic.requires_grad_(False)
        critic(fake).mean().backward()
        critic.requires_grad_(True)

    models = assert_like_one_process([layers(0), layers(1)], passes)
    assert models[0].decision.mode == "default"


@ranks(2)
def test_two_networks_that_share_a_layer(rank):
    first, second = layers(0), layers(1)
    second[0] = first[0]
    assert_like_one_process([first, second], lambda m, s, r: (m[0](batch(s, r)) * m[1](batch(s, r))).mean().backward())


@pytest.mark.parametrize("reentrant", [True, False])
@ranks(2)
def test_the_wrapper_itself_inside_nested_checkpoints(rank, reentrant):
    def passes(models, step, rank):
        def twice(x):
            return checkpoint(models[0], checkpoint(models[0], x, use_reentrant=reentrant), use_reentrant=reentrant)

        checkpoint(twice, batch(step, rank).requires_grad_(), use_reentrant=reentrant).square().mean().backward()

    assert_like_one_process([layers()], passes)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@ranks(2)
def test_backward_with_create_graph_or_chosen_inputs(rank):
    def passes(models, step, rank):
        loss, weight = models[0](batch(step, rank)).square().mean(), next(models[0].parameters())
        if step == 2:
            loss.backward(inputs=[weight])
        else:
            loss.backward(create_graph=True)
            assert weight.grad.requires_grad

    assert_like_one_process([layers()], passes)


@ranks(2)
def test_gradients_assigned_by_hand_are_averaged_at_the_step(rank):
    def passes(models, step, rank):
        parameters = list(models[0].parameters())
        found = torch.autograd.grad(models[0](batch(step, rank)).square().mean(), parameters)
        for parameter, gradient in zip(parameters, found, strict=True):
            parameter.grad = gradient

    assert_like_one_process([layers()], passes)


@ranks(2)
def test_a_constant_loss_on_one_rank(rank, caplog):
    def passes(models, step, rank):
        loss = models[0](batch(step, rank)).square().mean()
        (torch.zeros((), requires_grad=True) if (step, rank) in ((0, 1), (3, 0)) else loss).backward()

    (model,) = assert_like_one_process([layers()], passes, steps=6)
    assert model.decision.mode is None
    assert caplog.text.count("averaged only at the optimizer's step") == (rank == 0)


@ranks(2)
def test_clipping_before_a_late_average_stops_the_run(rank):
    model = AutoDDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(WeightsDiverged):
        for step in range(25):
            optimizer.zero_grad()
            loss = model(batch(step, rank)).square().mean()
            (torch.zeros((), requires_grad=True) if (step, rank) == (21, 1) else loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.001)
            optimizer.step()
    assert step == 23


@ranks(2)
def test_a_second_loss_that_bypasses_the_wrapper(rank):
    def passes(models, step, rank):
        models[0](batch(step, rank)).square().mean().backward()
        getattr(models[0], "module", models[0])[0](batch(step, rank)).mean().backward()

    assert_like_one_process([layers()], passes)


@ranks(2)
def test_the_plain_network_stays_local(rank, caplog):
    model = AutoDDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(3):
        optimizer.zero_grad()
        model(batch(step, rank)).mean().backward()
        optimizer.step()
        if rank == 0:  # a saliency map, say
            model.module(batch(step, rank)).mean().backward()
    assert model.decision.mode == "default"
    optimizer.step()
    assert caplog.text.count("not its .module") == (rank == 0)


class Trap(nn.Module):
    set = False

    def forward(self, x):
        x = x.tanh()
        x.register_hook(self.spring)
        return x

    def spring(self, _):
        if self.set:
            self.set = False
            raise MemoryError


@pytest.mark.parametrize("failing", [(1,), (0, 1)], ids=["one rank", "all ranks"])
@pytest.mark.parametrize("then", ["new batch", "same graph"])
@ranks(2)
def test_a_backward_pass_that_raises_after_buckets_have_left(rank, failing, then):
    def passes(models, step, rank):
        loss = models[0](batch(step, rank)).square().mean()
        if step == 2 and rank in failing:
            getattr(models[0], "module", models[0])[3].set = True
            with pytest.raises(MemoryError):
                (100 * loss).backward(retain_graph=True)
            models[0].zero_grad()
            if then == "new batch":
                loss = models[0](batch(-step, rank)).square().mean()
        loss.backward()

    (model,) = assert_like_one_process([layers(middle=Trap)], passes, steps=5)
    assert model.decision.mode == "default"


@ranks(1)
def test_a_failed_pass_does_not_keep_its_activations(rank):
    model, x = AutoDDP(layers(middle=Trap)), batch(0, 0)
    model.module[3].set, saved = True, weakref.ref(x)
    try:  # noqa: SIM105 (a kept traceback would hold the graph)
        model(x).mean().backward()
    except MemoryError:
        pass
    del x
    assert saved() is None


@pytest.mark.parametrize("mode", ["auto", "default", "find_unused", "static_graph"])
@ranks(2)
def test_extra_forward_passes_on_one_rank_run_no_collective(rank, mode):
    model = AutoDDP(layers(middle=lambda: nn.BatchNorm1d(6)), mode=mode)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        with torch.no_grad():
            for _ in range(rank * step):
                model.train()(batch(step, rank))
        model.train()(batch(step, rank)).square().mean().backward()
        optimizer.step()
        for _ in range(2 * rank):
            with torch.inference_mode():
                model.eval()(batch(step, rank))
            model(batch(step, rank))
        states = [None, None]
        dist.all_gather_object(states, model.state_dict())
        torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)


@ranks(2)
def test_a_grad_scaler_skips_the_step_everywhere_when_one_rank_overflows(rank):
    model = AutoDDP(layers())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=4)
    for step in range(4):
        before = model.module[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = model(batch(step, rank)).square().mean()
        scaler.scale(loss * (torch.inf if (step, rank) == (2, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before, model.module[0].weight) == (step == 2)
    assert scaler.get_scale() == 2


@ranks(2)
def test_an_optimizer_with_a_closure(rank):
    model = AutoDDP(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        if rank == 0:
            model(batch(step, rank))
        optimizer.zero_grad()
        optimizer.step(lambda step=step: model(batch(step, rank)).mean().backward())
    assert model.decision.mode == "default"


@pytest.mark.parametrize("mode", ["auto", "default"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids="cp")
@ranks(2)
def test_a_copy_trains_and_one_rank_alone_may_make_one(rank, mode, duplicate, caplog):
    caplog.set_level(logging.INFO)
    model = AutoDDP(layers(), mode=mode)
    model(batch(0, rank)).mean().backward()
    if rank == 0:
        duplicate(model).eval()(batch(0, rank))
    twin = duplicate(model)
    assert twin.decision == model.decision
    for step in range(3):
        for each in (model, twin):
            each.zero_grad()
            each(batch(step, rank)).square().mean().backward()
        torch.testing.assert_close(gradients(twin), gradients(model), rtol=0, atol=0)
    assert caplog.text.count("AutoDDP:") == (rank == 0)


@pytest.mark.parametrize("edit", ["in place", "through .data", "by replacing it"])
@pytest.mark.parametrize("on", ["the parameter", "its accumulator"])
@ranks(2)
def test_a_hook_that_edits_a_gradient_acts_before_the_mean_is_taken(rank, edit, on):
    def hook_up(parameter):
        if on == "the parameter":
            return parameter.register_post_accumulate_grad_hook(clip)
        nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)  # a hook lasts as long as its node
        return nodes[-1].register_hook(lambda *_: clip(parameter))

    def clip(parameter):
        if edit == "by replacing it":
            parameter.grad = parameter.grad.clamp(-0.01, 0.01)
        else:
            (parameter.grad if edit == "in place" else parameter.grad.data).clamp_(-0.01, 0.01)

    def passes(models, step, rank):
        hooks = [hook_up(parameter) for parameter in models[0].parameters()]
        models[0](batch(step, rank)).square().mean().backward()
        for hook in hooks:
            hook.remove()

    nodes = []
    assert_like_one_process([layers()], passes)
