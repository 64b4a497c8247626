import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_ddp_ext.devices import Gpu, Inventory, choose
from monai_ddp_ext.devices.gpus import GIB
from monai_ddp_ext.devices.ranks import device_index
from monai_ddp_ext.errors import UsageError


def machine(*free, mask=None):
    entries = mask.split(",") if mask else map(str, range(len(free)))
    pairs = enumerate(zip(entries, free, strict=True))
    return Inventory(
        tuple(Gpu(n, entry, f"GPU-ab{n}f", "", 24 * GIB, int(gib * GIB)) for n, (entry, gib) in pairs), mask
    )


def indices(placement):
    return [gpu.index for gpu in placement.gpus]


FREE = machine(24, 24, 24, 24)


@pytest.mark.parametrize(
    "typed",
    [
        "2,3",
        " 2, 3 ",
        "2 3",
        "2;3",
        "2,3,\r\n",
        "2-3",
        [2, 3],
        ("2", "3"),
        "[2, 3]",
        '"2,3"',
        "CUDA:2,cuda:3",
        "gpu-AB2,3",
    ],
)
def test_gpus_as_people_type_them_count_inside_the_outer_mask(typed):
    placement = choose(machine(24, 24, 24, 24, mask="4,5,7,6"), gpus=typed)
    assert placement.workers == 2
    assert placement.environment(1)["CUDA_VISIBLE_DEVICES"] == "7,6"
    assert "CUDA_DEVICE_ORDER" not in placement.environment(1)


@pytest.mark.parametrize("typed", ["all", " ALL ", "", None, []])
def test_all_gpus(typed):
    assert indices(choose(FREE, gpus=typed)) == [0, 1, 2, 3]


def test_gpu_0_is_not_taken_for_nothing():
    assert indices(choose(FREE, gpus=0)) == [0]


def test_workers_count_within_the_gpus():
    assert indices(choose(FREE, gpus="3,1,2", workers=2)) == [3, 1]
    assert indices(choose(FREE, gpus="3,1", workers=2, multi_gpu=False)) == [3]
    assert indices(choose(FREE).limit(3)) == [0, 1, 2]
    assert choose(FREE, workers=2).limit(9).workers == 2


def test_without_gpus_a_number_means_cpu_workers():
    assert [choose(Inventory(), workers=workers).workers for workers in ("auto", 3, " 3 ")] == [1, 3, 3]
    assert choose(Inventory(), workers=3, multi_gpu=False).workers == 1


def test_only_a_choice_of_the_cpu_hides_gpus():
    assert choose(FREE, gpus="cpu").environment(0)["CUDA_VISIBLE_DEVICES"] == ""
    assert "CUDA_VISIBLE_DEVICES" not in choose(Inventory()).environment(0)


def test_a_full_gpu_is_skipped_unless_it_was_named_or_is_needed():
    busy = machine(0.4, 24, 24)
    assert indices(choose(busy)) == indices(choose(busy, workers=2)) == [1, 2]
    assert choose(busy).notes == ("Skipping GPU 0: another job has filled it (0.4 of 24 GiB free).",)
    assert indices(choose(busy, multi_gpu=False)) == [1]
    for placement in (choose(busy, gpus="0,1"), choose(busy, workers=3)):
        assert 0 in indices(placement)
        assert "GPU 0 has only 0.4 of 24 GiB free" in placement.notes[0]
    assert indices(choose(machine(0.4, 1))) == [1]


def test_a_spare_gpu_stands_in_for_one_that_is_left_out():
    placement = choose(machine(24, 24, 1, 24), workers=2)
    assert indices(placement.without(placement.gpus[0])) == [1, 3]
    alone = choose(machine(24))
    assert alone.without(alone.gpus[0]) is None


def test_spare_gpus_can_stay_visible_after_the_chosen_ones():
    variables = choose(machine(1, 24, 24), workers=1).environment(0, show_spare=True)
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["CUDA_DEVICE_ORDER"]) == ("1,2,0", "PCI_BUS_ID")


def test_each_mig_instance_is_shown_to_one_worker():
    placement = choose(Inventory((Gpu(0, "MIG-x"), Gpu(1, "MIG-y"))), gpus="mig-x,MIG-y")
    variables = placement.environment(1)
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["MONAI_DDP_BACKEND"]) == ("MIG-y", "gloo")
    assert device_index({**variables, "LOCAL_RANK": "1"}, visible=1) == 0


@pytest.mark.parametrize(
    ("found", "asked", "words"),
    [
        (FREE, {"gpus": "4"}, "GPU 4 does not exist: this machine has GPUs 0 to 3"),
        (machine(24, 24, mask="2,3"), {"gpus": "2,3"}, "CUDA_VISIBLE_DEVICES is '2,3', and counting within it"),
        (Inventory(), {"gpus": "0"}, "this machine has no GPU"),
        (FREE, {"gpus": "1,GPU-ab1"}, "GPU 1 twice"),
        (FREE, {"gpus": "GPU-ab"}, "fits several"),
        (FREE, {"gpus": "GPU-ff"}, "does not exist"),
        (FREE, {"gpus": "-1"}, "cannot hold '-1'"),
        (FREE, {"gpus": "0.1"}, "cannot hold '0.1'"),
        (FREE, {"gpus": "0-999999"}, "does not exist"),
        (FREE, {"gpus": "2,3", "workers": 3}, "3 workers need 3 GPUs, but gpus names 2"),
        (FREE, {"workers": 5}, "5 workers need 5 GPUs"),
        (Inventory(), {"workers": 0}, "from 1 to 256"),
        (Inventory(), {"workers": 10**9}, "from 1 to 256"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(found, asked, words):
    with pytest.raises(UsageError, match=words):
        choose(found, **asked)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.sampled_from([0.2, 9, 24]), max_size=5), st.text("0123, -al", max_size=5), st.integers(0, 5))
def test_two_workers_never_share_a_gpu(free, typed, workers):
    try:
        placement = choose(machine(*free), gpus=typed, workers=workers or "auto")
    except UsageError:
        return
    used = []
    for rank in range(placement.workers if free else 0):
        variables = placement.environment(rank, show_spare=True)
        mask = variables["CUDA_VISIBLE_DEVICES"].split(",")
        used.append(mask[device_index({**variables, "LOCAL_RANK": str(rank), "RANK": str(rank + 8)}, len(mask))])
    assert used == [gpu.entry for gpu in placement.gpus]
    assert len(set(used)) == len(used)
