"""An AutoDDP that an earlier release pickled names this module."""

from monai_ddp_ext.ddp.analysis.policy import Decision

__all__ = ["Decision"]
