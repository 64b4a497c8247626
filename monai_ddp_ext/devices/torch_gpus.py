"""Ask torch about GPUs, for what NVML cannot tell. Importing it takes seconds, so this is done only where needed."""

import os
import sys

from monai_ddp_ext.devices.gpus import MASK, Gpu, Inventory

_ROCM_MASK = "HIP_VISIBLE_DEVICES"  # On ROCm it overrides CUDA_VISIBLE_DEVICES.
_DEVICE_FILES = ("/dev/kfd", "/dev/dxg", "/dev/nvmap", "/dev/nvidiactl")  # ROCm, WSL, Jetson, NVIDIA


def torch_inventory() -> Inventory | None:
    """The GPUs that torch counts, without their memory. None if it counts none."""
    if os.environ.get(MASK) == "" or not ("torch" in sys.modules or any(map(os.path.exists, _DEVICE_FILES))):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    variable = _ROCM_MASK if torch.version.hip and _ROCM_MASK in os.environ else MASK
    mask, count = os.environ.get(variable), torch.cuda.device_count()
    entries = [entry.strip() for entry in mask.split(",")][:count] if mask else map(str, range(count))
    gpus = tuple(Gpu(index, entry) for index, entry in enumerate(entries))
    return Inventory(gpus, mask, mask_variable=variable, from_torch=True) if gpus else None


def cuda_names() -> list[str]:
    """The models of the GPUs, in CUDA's order."""
    import torch

    return [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
