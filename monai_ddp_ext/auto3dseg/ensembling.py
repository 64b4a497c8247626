"""Let AutoRunner ensemble after it has trained on CPU workers."""

from functools import cache, wraps
from typing import Any

import torch
from monai.apps.auto3dseg import EnsembleRunner

from monai_ddp_ext import patches
from monai_ddp_ext.devices.gpus import MASK


@cache
def allow_cpu_workers() -> None:
    """Without a GPU, ensemble in this process. MONAI would count CPU workers as GPUs, and fail on NCCL."""
    stock = EnsembleRunner.run

    @wraps(stock)
    def run(self: Any, device_setting: dict[str, Any] | None = None) -> None:
        if torch.cuda.device_count() == 0:
            self.mgpu, device_setting = False, {**(device_setting or {}), MASK: "", "n_devices": 1}
        stock(self, device_setting)

    patches.install("ensemble_on_cpu", setattr, EnsembleRunner, "run", run)
