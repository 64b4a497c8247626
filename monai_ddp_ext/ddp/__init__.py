"""DistributedDataParallel that gives the right gradients for any network, with no flags."""

from monai_ddp_ext.ddp.wrapper import AutoDDP

__all__ = ["AutoDDP"]
