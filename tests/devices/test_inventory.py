"""The inventory, from a made-up driver behind the real `pynvml` module."""

from types import SimpleNamespace

import pynvml
import pytest

from monai_ddp_ext.devices import inventory
from monai_ddp_ext.devices.gpus import GIB


def board(uuid, name="A100", free=70, instances=()):
    return SimpleNamespace(uuid=uuid, name=name, total=80 * GIB, free=free * GIB, instances=instances)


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
