"""Reading a train request: its numbers, and the devices that it asks for."""

import logging
from collections.abc import Mapping
from typing import Any

from monailabel.utils.others.generic import name_to_device
from pydantic import BaseModel, Field, ValidationError

from monai_ddp_ext.devices import Placement, choose, inventory, within_reach
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label.conf import parse_switch
from monai_ddp_ext.label.host import reclaim_gpu_mask
from monai_ddp_ext.options import Options, clean

logger = logging.getLogger(__name__)

PLACEMENT = "ddp_ext_placement"  # The key under which a request carries its devices through the stock methods.


class _Numbers(BaseModel):
    max_epochs: int = Field(1, ge=1)
    train_batch_size: int = Field(1, ge=1)
    val_batch_size: int = Field(1, ge=1)
    early_stop_patience: int = -1
    val_split: float = Field(0, lt=1)


def checked_numbers(request: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers that the request gives, as numbers."""
    try:
        return _Numbers.model_validate(request).model_dump(exclude_unset=True)
    except ValidationError as failure:
        problem = failure.errors()[0]
        raise UsageError(
            f"The request's {problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}."
        ) from None


def place(request: Mapping[str, Any], options: Options) -> Placement:
    """Where the workers go. `multi_gpu`, `gpus` and `device` narrow the devices, and `workers` counts within them."""
    multi_gpu = parse_switch("The request's multi_gpu", request.get("multi_gpu", True))
    gpus = reclaim_gpu_mask() or request.get("gpus")
    device = request.get("device")
    # A list is the app's default list of choices, so the user selected no device.
    device = device if isinstance(device, str) else ""
    machine = inventory()
    if machine.gpus and clean(device) == "cpu":
        gpus = "cpu"
    elif machine.gpus and device and not multi_gpu and gpus in (None, "", "all"):
        gpus = name_to_device(device)  # By CUDA's number, or plain "cuda" for any GPU.
        gpus = gpus if gpus.partition(":")[2] else None
    return within_reach(choose(machine, gpus=gpus, workers=options.workers, multi_gpu=multi_gpu))


def fit_to_cases(placement: Placement, cases: int) -> Placement:
    """No worker may be without a training case."""
    if cases < placement.workers:
        logger.warning(
            "Using %d worker(s), not %d: there are only %d training case(s).", cases, placement.workers, cases
        )
    return placement.limit(cases)


def tracks_with_mlflow(tracking: object) -> bool:
    return clean(tracking[0] if isinstance(tracking, list) and tracking else tracking) == "mlflow"
