"""Check, repair, restore and migrate MLflow file stores. None of it imports MLflow or torch into the caller."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monai_ddp_ext.tracking.filestore.check import check_store
    from monai_ddp_ext.tracking.migrate.migrate import migrate_store
    from monai_ddp_ext.tracking.repair.repair import repair_store
    from monai_ddp_ext.tracking.repair.restore import restore_store

__all__ = ["check_store", "migrate_store", "repair_store", "restore_store"]

_HOMES = {
    "check_store": "filestore.check",
    "migrate_store": "migrate.migrate",
    "repair_store": "repair.repair",
    "restore_store": "repair.restore",
}


def __getattr__(name: str) -> Any:
    # Resolved on first use: a check runs before every training and should not pay for the other three.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
