"""Start workers on torch elastic, watch them, restart them if that can help, and say what happened."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from monai_ddp_ext.launch.worker.heartbeat import attempt, heartbeat

if TYPE_CHECKING:
    from monai_ddp_ext.diagnose.report import Report
    from monai_ddp_ext.launch.job import Job
    from monai_ddp_ext.launch.supervisor import supervise
    from monai_ddp_ext.launch.worker.group import join_group

__all__ = ["Job", "Report", "attempt", "beat", "heartbeat", "join_group", "supervise"]

beat = heartbeat  # its earlier name

# Resolved on first use: every worker imports this package before the user's script.
_HOMES = {
    "Job": "launch.job",
    "Report": "diagnose.report",
    "join_group": "launch.worker.group",
    "supervise": "launch.supervisor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"monai_ddp_ext.{_HOMES[name]}"), name)
