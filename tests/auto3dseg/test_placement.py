"""Auto3DSeg's device settings and ours, on described machines."""

import sys

import pytest

from monai_ddp_ext.auto3dseg.memory import usable_memory
from monai_ddp_ext.auto3dseg.placement import merged, place
from monai_ddp_ext.devices import Gpu, Inventory
from monai_ddp_ext.devices.gpus import GIB, MASK
from monai_ddp_ext.errors import UsageError


def machine(mask=None, full=()):
    entries = (mask or "0,1,2,3").split(",")
    sizes = [(24 * GIB, (1 if entry in full else 24) * GIB) for entry in entries]
    return Inventory(tuple(Gpu(at, entry, "", "", *sizes[at]) for at, entry in enumerate(entries)), mask)


def placed(found, devices, gpus=None, workers="auto", **more):
    placement = place(found, merged({}, {MASK: devices, **more}), gpus, workers)
    return [gpu.entry for gpu in placement.gpus] or placement.workers


@pytest.mark.parametrize(
    ("mask", "devices", "expected"),
    [
        (None, "0,1,2,3", "0123"),
        (None, "2,3", "23"),
        (None, [3, 1], "31"),
        (None, " cuda:2; cuda:3", "23"),
        (None, 0, "0"),
        ("2,3", "2,3", "23"),  # AutoRunner's default
        ("2,3", "0,1", "23"),  # an algo's default, which stock takes for the machine's first two
        ("1,2", "0,1", "12"),
        ("2,3", "3", "3"),
        ("2,3", "1", "3"),
        ("GPU-aa,GPU-bb", "GPU-bb", ["GPU-bb"]),
    ],
)
def test_the_device_list_stays_inside_the_inherited_mask(mask, devices, expected):
    assert placed(machine(mask), devices) == list(expected)


def test_our_settings_choose_within_the_device_list():
    assert placed(machine(), "0,1,2,3", gpus="2,3") == ["2", "3"]
    assert placed(machine("4,5,6"), "4,5,6", gpus="1,2", workers=1) == ["5"]
    assert placed(machine(), "1,2,3", gpus="all", workers=2) == ["1", "2"]
    assert placed(machine(), "0,1,2,3", n_devices=2) == ["0", "1"]
    assert placed(machine(), "0,1,2,3", gpus="1,2,3", n_devices=2) == ["1", "2"]


def test_a_full_gpu_is_skipped_unless_it_was_chosen():
    assert placed(machine(full="1"), "0,1,2,3") == ["0", "2", "3"]
    assert placed(machine(full="1"), "0,1") == ["0", "1"]


def test_cpu_workers():
    assert placed(Inventory(), "") == placed(Inventory(), "-1") == 1
    assert placed(Inventory(), "0,1,2") == placed(Inventory(), "", n_devices="3") == 3
    assert placed(Inventory(), "0,1,2", workers=2) == placed(machine(), "0,1,2,3", gpus="cpu", workers=2) == 2
    assert placed(machine(), "-1") == placed(machine(), "", n_devices=1) == placed(machine(), "0,1", gpus="cpu") == 1
    assert placed(machine(), "", n_devices=0) == list("0123"), "generated on a login node, and trained on GPUs"


@pytest.mark.parametrize("prefix", ["", None, "None", "python ", sys.executable, "torchrun --nproc_per_node=2 "])
def test_prefixes_that_the_supervisor_stands_in_for(prefix):
    assert placed(machine(), "0,1", CMD_PREFIX=prefix) == ["0", "1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": "0,7"}, "device setting has CUDA_VISIBLE_DEVICES '0,7'. GPU 7 does not exist"),
        ({"devices": "0,1", "gpus": "1,2"}, "leaves out GPU 2"),
        ({"workers": 3}, "3 workers need 3 GPUs"),
        ({"n_devices": "two"}, "n_devices cannot be 'two'"),
        ({"NUM_NODES": 2}, "NUM_NODES is 2"),
        ({"CMD_PREFIX": "srun python"}, "CMD_PREFIX is 'srun python'"),
        ({"CMD_PREFIX": "/opt/other/bin/python"}, "CMD_PREFIX is '/opt/other"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(UsageError, match=message):
        placed(machine(), **{"devices": "0,1", **arguments})


def test_memory_leaves_room_for_a_context_and_is_never_guessed():
    assert [size.free / GIB for size in usable_memory(machine("0,1", full="1").gpus)] == [23.25, 0.25]
    assert usable_memory([*machine().gpus, Gpu(4, "4")]) == []
