"""AutoDDP against one process, on generated graphs."""

import random
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.ddp.analysis.guard import WrongMode
from tests.ddp.graphs import FEATURES, TINY_BUCKETS, train
from tests.ddp.running import ranks, succeed

pytestmark = [pytest.mark.end_to_end, pytest.mark.filterwarnings("ignore::UserWarning")]

auto = partial(AutoDDP, bucket_cap_mb=TINY_BUCKETS)
STOCK = {
    "default": DistributedDataParallel,
    "find_unused": partial(DistributedDataParallel, find_unused_parameters=True),
    "static_graph": partial(DistributedDataParallel, static_graph=True),
}


def decisions(seeds):
    return [train(seed, auto)[0].decision for seed in seeds]


@pytest.mark.parametrize(
    ("world", "seeds"),
    [
        (1, range(5)),
        (2, range(40)),
        (3, range(60, 75)),
        pytest.param(2, range(100, 500), marks=pytest.mark.extended),
        pytest.param(4, range(500, 650), marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_gradients_are_those_of_one_process_and_ranks_agree(world, seeds):
    first, *others = succeed(world, decisions, seeds)
    assert all(other == first for other in others)


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 300), marks=pytest.mark.extended)], ids=str)
@ranks(2)
def test_one_launch_order_when_backward_has_collectives_of_its_own_from_any_step_on(rank, seeds):
    groups = None, torch.distributed.new_group()
    for seed in seeds:

        def wrap(network, seed=seed):
            network.collectives = (0, 3, 4, 7)[seed % 4], groups[seed // 4 % 2]
            return auto(network)

        features = ["by_rank", "changing", *random.Random(seed).sample(FEATURES, seed % 3)]
        train(seed, wrap, features, blocking=seed // 8 % 2)


@ranks(2)
def test_each_trouble_alone(rank):
    for seed, feature in enumerate(FEATURES):
        train(seed, auto, [feature])


@pytest.mark.parametrize("also", [[], ["no_sync"], ["two_backwards"], ["reentrant"]], ids=str)
@ranks(2)
def test_a_rank_that_uses_no_parameter_whatever_holds_the_output(rank, also):
    outputs = {train(seed, auto, ["idle", "object_output", *also])[0].module.output for seed in range(6)}
    assert outputs == {"dataclass", "attributes", "opaque"}


@pytest.mark.extended
@ranks(3)
def test_a_new_wrapper_in_every_step_gives_the_same_bits(rank):
    for seed in range(12):
        features = [("dead", "changing", "by_rank")[seed % 3], *["reentrant", "repeated", "no_sync"][: seed // 3]]
        (_, unbroken), (_, resumed) = train(seed, auto, features), train(seed, auto, features, rewrap=True)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def simple_features(seed):
    """Few enough that some torch mode is often right. torch leaves zeros for None in some cases of the last three."""
    pool = [feature for feature in FEATURES if feature not in ("sparse", "keep_zeros", "dtypes")]
    return [pool[seed % len(pool)], pool[seed * 7 // 4 % len(pool)]]


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 240), marks=pytest.mark.extended)], ids=str)
@ranks(2)
def test_the_decided_mode_is_right_in_stock_ddp(rank, seeds):
    modes = set()
    for seed in seeds:
        mode = train(seed, auto, simple_features(seed))[0].decision.mode
        modes.add(mode)
        if mode:
            train(seed, STOCK[mode], simple_features(seed))
    assert modes == {None, *STOCK}


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 240), marks=pytest.mark.extended)], ids=str)
@pytest.mark.parametrize("mode", STOCK)
@ranks(2)
def test_a_pinned_mode_is_right_or_stops_before_a_wrong_gradient_is_used(rank, mode, seeds):
    outcomes = set()
    for seed in seeds:
        features = simple_features(seed)
        if {"freezing", "by_rank"} <= set(features):  # torch refuses this when it wraps
            continue
        # A mode that failed may have left its collectives unpaired.
        group = torch.distributed.new_group()
        try:
            train(seed, partial(AutoDDP, mode=mode, process_group=group), features)
            outcomes.add("right")
        except WrongMode:
            outcomes.add("stopped")
            assert train(seed, auto, features)[0].decision.mode != mode, (seed, features)
    assert outcomes == {"right", "stopped"}
