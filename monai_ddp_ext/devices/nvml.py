"""Ask the driver about GPUs through NVML, which makes no CUDA context."""

import os
from contextlib import suppress
from typing import Any

from monai_ddp_ext.devices.gpus import Board, Gpu, Inventory, visible


def inventory() -> Inventory:
    """The GPUs inside the inherited `CUDA_VISIBLE_DEVICES`, with their free memory now."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as failure:
        if failure.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return visible((), os.environ)
        return Inventory(notes=(f"The NVIDIA driver does not answer ({failure}). Run nvidia-smi to see why.",))
    try:
        return visible([_board(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())], os.environ)
    finally:
        pynvml.nvmlShutdown()


def _board(nvml: Any, index: int) -> Board:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        gpu = _describe(nvml, handle, index, str(index))
    except nvml.NVMLError:  # it has fallen off the bus, or is closed to us; its number stays taken
        return Board(Gpu(index, str(index)))
    instances = []
    with suppress(nvml.NVMLError):  # most models have no MIG
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(nvml.NVMLError):  # an empty slot
                    instances.append(_describe(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot), index))
    return Board(gpu, tuple(instances))


def _describe(nvml: Any, handle: Any, index: int, entry: str | None = None) -> Gpu:
    uuid, total, free = nvml.nvmlDeviceGetUUID(handle), None, None
    with suppress(nvml.NVMLError):  # not told for a partitioned GPU, or one with unified memory
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    return Gpu(index, entry or uuid, uuid, nvml.nvmlDeviceGetName(handle), total, free)
