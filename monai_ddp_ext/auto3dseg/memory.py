"""The GPU memory from which templates derive their batch size and number of epochs."""

from collections.abc import Sequence
from typing import NamedTuple

from monai_ddp_ext.devices import Gpu
from monai_ddp_ext.devices.gpus import GIB

_CUDA_CONTEXT = 3 * GIB // 4
_WITHOUT_GPU = 16 * GIB  # what the templates that can do without a GPU assume


class Memory(NamedTuple):
    free: int
    total: int


def usable_memory(gpus: Sequence[Gpu]) -> list[Memory]:
    """What a worker would find on each GPU once it has started; empty if the driver does not say for all."""
    if not gpus:
        return [Memory(_WITHOUT_GPU, _WITHOUT_GPU)]
    known = [Memory(max((gpu.free or 0) - _CUDA_CONTEXT, 0), gpu.total) for gpu in gpus if gpu.total]
    return known if len(known) == len(gpus) else []
