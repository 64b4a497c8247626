"""Keeping what the backward pass needs in RAM. The gradients are the same, bit for bit."""

import time
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu

from monai_ddp_ext.diagnose.preflight import GIB, MIB, size
from monai_ddp_ext.memory.worker import current

_LOOK_EVERY = 64 * MIB


class ActivationsInRam(save_on_cpu):
    """It leaves parameters where they are, counts the time that copying takes, and stops before RAM is full.

    The copies are not pinned: torch rounds each pinned block up to a power of two, and never gives it back.
    """

    def __init__(self) -> None:
        super().__init__()
        self._to_cpu, self._to_gpu = self.pack_hook, self.unpack_hook
        self.pack_hook, self.unpack_hook = self._pack, self._unpack
        self.seconds = 0.0
        self._unchecked = 0
        self._reserve = min(GIB, current.free_ram() // 10)

    def _pack(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cpu or isinstance(tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return tensor.detach()  # The tensor itself would keep its own graph alive.
        self._check_room(tensor.nbytes)
        return self._timed(self._to_cpu, tensor, tensor.device)

    def _unpack(self, packed: Any) -> torch.Tensor:
        return packed if isinstance(packed, torch.Tensor) else self._timed(self._to_gpu, packed, packed[0])

    def _timed(self, copy: Any, source: Any, device: torch.device) -> Any:
        if device.type == "cuda":  # The copy would wait for the queued kernels anyway.
            torch.cuda.current_stream(device).synchronize()
        began = time.perf_counter()
        copied = copy(source)
        self.seconds += time.perf_counter() - began
        return copied

    def _check_room(self, more: int) -> None:
        self._unchecked += more
        if self._unchecked >= _LOOK_EVERY:
            self._unchecked, free = 0, current.free_ram()
            if free - (more + _LOOK_EVERY) * current.local_workers() < self._reserve:
                raise MemoryError(f"Only {size(free)} of RAM is left for the activations of this step.")
