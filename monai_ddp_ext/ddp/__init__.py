"""DistributedDataParallel that gives the right gradients for any network, with no flags."""

from monai_ddp_ext.compat.torch import AUTO_DDP

AUTO_DDP.require()  # First, since the modules below import some of these names.

from monai_ddp_ext.ddp.wrapper import AutoDDP  # noqa: E402

__all__ = ["AutoDDP"]
