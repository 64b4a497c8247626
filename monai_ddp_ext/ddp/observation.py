"""An AutoDDP that an earlier release pickled names this module."""

from monai_ddp_ext.ddp.analysis.usage import History

__all__ = ["History"]
