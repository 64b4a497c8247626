"""The inventory, from a made-up driver behind the real `pynvml` module."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from monai_ddp_ext.auto3dseg.placement import place as place_algo
from monai_ddp_ext.devices import choose, inventory
from monai_ddp_ext.devices.gpus import GIB
from monai_ddp_ext.doctor.checks import check_gpus
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label import request
from monai_ddp_ext.options import Options


def board(uuid, name="A100", free=70, instances=(), total=80, mode=0, processes=()):
    facts = {"instances": instances, "mode": mode, "processes": processes}
    return SimpleNamespace(uuid=uuid, name=name, total=total * GIB, free=free * GIB, **facts)


def fail(code):
    raise pynvml.NVMLError(code)


@pytest.fixture
def seen(monkeypatch):
    def look(boards, **env):
        answers = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(boards),
            "nvmlDeviceGetHandleByIndex": lambda index: boards[index] or fail(pynvml.NVML_ERROR_GPU_IS_LOST),
            "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
            "nvmlDeviceGetName": lambda gpu: gpu.name,
            "nvmlDeviceGetMemoryInfo": lambda gpu: fail(pynvml.NVML_ERROR_NO_PERMISSION) if gpu.instances else gpu,
            "nvmlDeviceGetMigMode": lambda gpu: [1, 1] if gpu.instances else fail(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "nvmlDeviceGetComputeMode": lambda gpu: gpu.mode,
            "nvmlDeviceGetComputeRunningProcesses": lambda gpu: gpu.processes,
            "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: len(gpu.instances),
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda gpu, slot: gpu.instances[slot] or fail(6),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answer)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return inventory()

    return look


FOUR = [board(f"GPU-{letter * 8}", free=free) for letter, free in zip("abcd", (10, 20, 30, 40), strict=True)]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("3,1", [("3", 40), ("1", 20)]),
        (" 2, 3,", [("2", 30), ("3", 40)]),
        ("GPU-cccccccc,GPU-a", [("GPU-cccccccc", 30), ("GPU-a", 10)]),
        ("1,9,2", [("1", 20)]),
        ("0,-1,2", [("0", 10)]),
        ("1,1", []),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_the_mask_is_read_as_cuda_reads_it(seen, mask, expected):
    found = seen(FOUR, CUDA_VISIBLE_DEVICES=mask).gpus
    assert [(gpu.entry, gpu.free // GIB) for gpu in found] == expected
    assert [gpu.index for gpu in found] == list(range(len(expected)))


def test_a_mask_that_loses_gpus_is_explained(seen):
    assert "'9' names no GPU" in seen(FOUR, CUDA_VISIBLE_DEVICES="1,9,2").notes[0]
    assert "twice" in seen(FOUR, CUDA_VISIBLE_DEVICES="1,1").notes[0]


def test_with_mixed_models_a_number_has_a_known_memory_only_in_slot_order(seen):
    mixed = [board("GPU-a", "T400", free=1), board("GPU-b")]
    assert seen(mixed, CUDA_VISIBLE_DEVICES="0").gpus[0].free is None
    assert seen(mixed, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID").gpus[0].free == GIB


def test_mig_instances_stand_in_for_their_gpu(seen):
    boards = [board("GPU-a", instances=[board("MIG-x"), None, board("MIG-y")]), board("GPU-b")]
    assert [gpu.entry for gpu in seen(boards).gpus] == ["MIG-x", "MIG-y", "1"]
    older = "MIG-GPU-a/1/0"
    assert [gpu.entry for gpu in seen(boards, CUDA_VISIBLE_DEVICES=f"MIG-y,{older}").gpus] == ["MIG-y", older]


def test_a_lost_gpu_keeps_its_number(seen):
    assert [gpu.uuid for gpu in seen([None, board("GPU-b")]).gpus] == ["", "GPU-b"]


def test_a_broken_driver_is_mentioned_and_a_missing_one_is_not(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert "does not answer" in inventory().notes[0]
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert (inventory().gpus, inventory().notes) == ((), ())


WORKSTATION = [board("GPU-a", "T400", free=2, total=2), board("GPU-b"), board("GPU-c")]


def torch_sees(monkeypatch, *names):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)


def mask_of(placement):
    return placement.environment(0)["CUDA_VISIBLE_DEVICES"]


def test_a_display_card_is_left_out_unless_it_is_named_or_needed(seen):
    found = seen(WORKSTATION)
    assert [mask_of(choose(found, workers=workers)) for workers in (1, 2, "auto", 3)] == ["1", "1,2", "1,2", "1,2,0"]
    assert choose(found, workers=1).notes == ("Skipping GPU 0: it is a small card (T400, 2 GiB) beside larger ones.",)
    assert choose(found, gpus="0").notes[0].startswith("Using GPU 0, although it is a small card")
    assert choose(found).without(found.gpus[1]).workers == 1
    assert choose(seen([board("GPU-a", "RTX 4090", free=24, total=24), board("GPU-b")])).workers == 2
    assert choose(seen([WORKSTATION[0], board("GPU-b", "T400", free=2, total=2)])).workers == 2


def test_cudas_numbers_are_not_taken_for_nvmls(seen, monkeypatch):
    found = seen(WORKSTATION)
    torch_sees(monkeypatch, "A100", "A100", "T400")
    assert [mask_of(choose(found, gpus=f"cuda:{number}")) for number in range(3)] == ["1", "2", "0"]
    assert mask_of(request.place({"multi_gpu": False, "device": "A100:1"}, Options())) == "2"
    assert mask_of(place_algo(found, {"CUDA_VISIBLE_DEVICES": "0,1", "n_devices": 2}, None, "auto")) == "1,2"
    assert mask_of(choose(seen(WORKSTATION, CUDA_DEVICE_ORDER="PCI_BUS_ID"), gpus="cuda:0")) == "0"


def test_a_lost_gpu_is_left_out_and_shifts_no_other(seen):
    found = seen([FOUR[3], None, FOUR[2]])
    placement = choose(found, workers=2)
    assert placement.environment(0, show_spare=True)["CUDA_VISIBLE_DEVICES"] == "0,GPU-cccccccc"
    assert placement.notes[0].startswith("Skipping GPU 1: the driver has lost it")
    assert [finding.level for finding in check_gpus(found)] == ["ok", "warning", "ok"]
    for found, workers in ((seen([FOUR[3], None]), 2), (seen([None]), "auto")):
        with pytest.raises(UsageError, match="the driver has lost GPU"):
            choose(found, workers=workers)


def test_an_exclusive_gpu_is_left_out_if_it_is_taken(seen, tmp_path):
    exclusive = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    boards = [board("GPU-a", mode=exclusive, processes=[1]), board("GPU-b", mode=exclusive)]
    placement = choose(seen(boards, CUDA_MPS_PIPE_DIRECTORY=str(tmp_path)))
    assert mask_of(placement) == "1" and "exclusive mode" in placement.notes[0]
    (tmp_path / "control").touch()
    assert mask_of(choose(seen(boards, CUDA_MPS_PIPE_DIRECTORY=str(tmp_path)))) == "0,1"


def test_without_nvml_the_gpus_are_those_that_torch_counts(seen, monkeypatch):
    torch_sees(monkeypatch, "MI250", "MI250")
    assert choose(seen([])).environment(1) == {
        "CUDA_VISIBLE_DEVICES": "0,1",
        "MONAI_DDP_DEVICE": "cuda",
        "MONAI_DDP_BACKEND": "nccl",
    }
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert choose(seen([], HIP_VISIBLE_DEVICES="4,6"), gpus="1").environment(0)["HIP_VISIBLE_DEVICES"] == "6"
