"""Multi-GPU training for MONAI that starts, computes the right gradients, survives and explains itself."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monai_ddp_ext.ddp import AutoDDP
    from monai_ddp_ext.devices import worker_device
    from monai_ddp_ext.training.resumable import Resumable

__version__ = "0.1.0"
__all__ = ["AutoDDP", "Resumable", "worker_device"]

# Resolved on first use: commands that need no torch must not pay for importing it.
_HOMES = {
    "AutoDDP": "monai_ddp_ext.ddp",
    "Resumable": "monai_ddp_ext.training.resumable",
    "worker_device": "monai_ddp_ext.devices",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
