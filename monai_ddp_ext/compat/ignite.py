"""Ignite 0.4.11 and later."""

import os
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.compat.private import PrivateNames

ENGINE = PrivateNames("pytorch-ignite", "Resuming a training", "_process_function")
HANDLER_ORDER = PrivateNames("pytorch-ignite", "Finding and ordering an engine's handlers", "_event_handlers")
SAFE_SAVING = PrivateNames("pytorch-ignite", "Keeping the best model through a restart", "_saved")
METRIC = PrivateNames("pytorch-ignite", "Validating with fewer cases than workers", "_device")
NATIVE_MODEL = "ignite.distributed.comp_models.native"
LOCAL_SETUP = PrivateNames(
    "pytorch-ignite",
    "Support for a saver that only rank 0 builds",
    f"{NATIVE_MODEL}:_NativeDistModel._compute_nproc_per_node",
)


def metric_totals(metric: Any) -> Iterable[str]:
    """The attributes that hold a metric's running totals. Up to 0.4.12 Ignite does not list them, so take all."""
    return getattr(type(metric), "_state_dict_all_req_keys", list(vars(metric)))


def keep_local_rank() -> None:
    """In a SLURM job, Ignite overwrites LOCAL_RANK with SLURM_LOCALID, which all workers of a launcher share."""
    if "SLURM_JOB_ID" in os.environ and "LOCAL_RANK" in os.environ:
        os.environ["SLURM_LOCALID"] = os.environ["LOCAL_RANK"]


@cache
def set_up_without_collectives(native: ModuleType) -> None:
    """Have Ignite take the number of workers on this node from the launcher. `native` is the module `NATIVE_MODEL`.

    Ignite counts them with a collective at its first use, which may be in a saver that only rank 0 builds. Calling
    `ignite.distributed.sync()` on every rank instead would import Ignite in every script, and add a collective to it.
    """
    keep_local_rank()
    model: Any = getattr(native, "_NativeDistModel", None)
    stock = getattr(model, "_compute_nproc_per_node", None)
    if stock is None:
        LOCAL_SETUP.available()
        return

    def from_launcher(self: Any) -> int:
        is_launchers_group = os.environ.get("WORLD_SIZE") == str(self.get_world_size())
        workers = os.environ.get("LOCAL_WORLD_SIZE", "")
        return int(workers) if is_launchers_group and workers.isdecimal() else stock(self)

    patches.install("ignite_setup", setattr, model, "_compute_nproc_per_node", from_launcher)
