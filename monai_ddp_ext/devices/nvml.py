"""Ask the driver about GPUs through NVML, which makes no CUDA context."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from monai_ddp_ext.devices.gpus import Board, Gpu, Inventory, visible
from monai_ddp_ext.devices.torch_gpus import cuda_names, torch_inventory


def inventory() -> Inventory:
    """The GPUs inside the inherited `CUDA_VISIBLE_DEVICES`, with their free memory now.

    Where NVML shows none, as on ROCm, they are those that torch counts.
    """
    found = _from_nvml()
    return found if found.gpus else torch_inventory() or found


def _from_nvml() -> Inventory:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as failure:
        if failure.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return visible((), os.environ)
        return Inventory(notes=(f"The NVIDIA driver does not answer ({failure}). Run nvidia-smi to see why.",))
    try:
        return visible([_board(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())], os.environ, cuda_names)
    finally:
        pynvml.nvmlShutdown()


def _board(nvml: Any, index: int) -> Board:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        gpu = _describe(nvml, handle, index, str(index))
    except nvml.NVMLError as failure:  # It keeps its number, as in nvidia-smi.
        return Board(Gpu(index, str(index), is_lost=failure.value != nvml.NVML_ERROR_NOT_SUPPORTED))
    with suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetComputeMode(handle) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and not _has_mps():
            gpu = replace(gpu, is_taken=bool(nvml.nvmlDeviceGetComputeRunningProcesses(handle)))
    instances = []
    with suppress(nvml.NVMLError):  # most models have no MIG
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(nvml.NVMLError):  # an empty slot
                    instances.append(_describe(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot), index))
    return Board(gpu, tuple(instances))


def _has_mps() -> bool:
    """The Multi-Process Service holds exclusive GPUs, and shares them out."""
    return os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))


def _describe(nvml: Any, handle: Any, index: int, entry: str | None = None) -> Gpu:
    uuid, total, free = nvml.nvmlDeviceGetUUID(handle), None, None
    with suppress(nvml.NVMLError):  # not told for a partitioned GPU, or one with unified memory
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    return Gpu(index, entry or uuid, uuid, nvml.nvmlDeviceGetName(handle), total, free)
