"""Ignite 0.4.11 and later."""

from collections.abc import Iterable
from typing import Any

from monai_ddp_ext.compat.private import PrivateNames

ENGINE = PrivateNames("pytorch-ignite", "Resuming a training", "_process_function")
HANDLER_ORDER = PrivateNames("pytorch-ignite", "Finding and ordering an engine's handlers", "_event_handlers")
SAFE_SAVING = PrivateNames("pytorch-ignite", "Keeping the best model through a restart", "_saved")
METRIC = PrivateNames("pytorch-ignite", "Validating with fewer cases than workers", "_device")


def metric_totals(metric: Any) -> Iterable[str]:
    """The attributes that hold a metric's running totals. Up to 0.4.12 Ignite does not list them, so take all."""
    return getattr(type(metric), "_state_dict_all_req_keys", list(vars(metric)))
