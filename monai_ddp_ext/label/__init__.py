"""The MONAI Label integration."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from monai_ddp_ext.errors import UsageError

if TYPE_CHECKING:
    from monai_ddp_ext.label.subclassing import harden
    from monai_ddp_ext.label.task import ResilientTrainTask

__all__ = ["ResilientTrainTask", "harden"]

# Resolved on first use: `monai-ddp label init` must not pay for importing torch.
_HOMES = {"ResilientTrainTask": "task", "harden": "subclassing"}


class LabelMissing(UsageError, ImportError):
    """MONAI Label is not installed."""


def require_monailabel() -> None:
    if find_spec("monailabel") is None:
        raise LabelMissing(
            "This needs MONAI Label, which is not installed in this Python environment. Install monai-ddp-ext where "
            "your MONAI Label server runs, or run `pip install monailabel` here."
        )


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_monailabel()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
