"""Which GPUs there are, which of them a job gets, and which one is this worker's."""

from monai_ddp_ext.devices.binding import worker_device
from monai_ddp_ext.devices.choice import choose
from monai_ddp_ext.devices.gpus import Gpu, Inventory
from monai_ddp_ext.devices.nvml import inventory
from monai_ddp_ext.devices.placement import Placement, within_reach

__all__ = ["Gpu", "Inventory", "Placement", "choose", "inventory", "within_reach", "worker_device"]
