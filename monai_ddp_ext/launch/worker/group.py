"""Join the other workers."""

import os
from datetime import timedelta
from typing import TYPE_CHECKING

from monai_ddp_ext.devices import worker_device
from monai_ddp_ext.launch.worker import heartbeat
from monai_ddp_ext.variables import BACKEND

if TYPE_CHECKING:
    import torch

# The supervisor tells a hang from a wait for a slow rank. NCCL's own limit of 10 minutes cannot, and would end both.
_SUPERVISED_TIMEOUT = timedelta(hours=12)


def join_group() -> "torch.device":
    """Set this worker's device, then join the process group unless that is done: NCCL on GPUs, gloo on the CPU.

    A process that no launcher started only gets its device.
    """
    import torch.distributed as dist

    device = worker_device()
    if "RANK" in os.environ and not dist.is_initialized():
        use_nccl = device.type == "cuda" and dist.is_nccl_available() and os.environ.get(BACKEND) != "gloo"
        dist.init_process_group(
            "nccl" if use_nccl else "gloo",
            timeout=_SUPERVISED_TIMEOUT if heartbeat.supervisor() else None,
            device_id=device if use_nccl else None,
        )
    return device
