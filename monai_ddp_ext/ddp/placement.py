"""Which device a wrapped network is on, and whether that is where this worker needs it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monai_ddp_ext.errors import UsageError


def module_device(
    devices: Mapping[str, torch.device], device_ids: Sequence[Any] | None, *, backend: str, current_gpu: int | None
) -> torch.device:
    """The one device of the parameters in `devices`. `current_gpu` is None on a machine without GPUs."""
    examples = {device: name for name, device in reversed(list(devices.items()))}
    if not examples:
        raise UsageError("This network has no parameters, so there is nothing to average. Use it without AutoDDP.")
    if len(examples) > 1:
        places = ", ".join(sorted(f"'{name}' is on {device}" for device, name in examples.items()))
        raise UsageError(
            f"The network is on several devices: {places}. Move all of it with .to(worker_device()) before wrapping "
            'it. A network that is split over GPUs on purpose needs a pinned mode, such as mode="default".'
        )
    (device,) = examples
    if device.type == "meta":
        raise _wrong(device, "it has no weights there")
    if device.type == "cpu" and "gloo" not in backend and "nccl" in backend:
        raise _wrong(device, "the workers talk over NCCL, which needs a GPU")

    asked = [entry for entry in device_ids or () if entry is not None]
    if len(asked) > 1:
        raise UsageError(f"device_ids is {device_ids}, but a worker has one device. Leave device_ids out.")
    if not asked:
        # GPU 0 is also the current one of a process that never chose any.
        if device.type == "cuda" and current_gpu and device.index != current_gpu:
            raise _wrong(device, f"this worker's device is cuda:{current_gpu}")
        return device
    wanted = _parse(asked[0], device)
    if device.type == "cpu" and current_gpu is None:
        return device  # A config written for GPUs, on a machine that has none.
    if wanted.type != device.type or (device.type != "cpu" and wanted.index not in (None, device.index)):
        raise _wrong(device, f"device_ids names {wanted}")
    return device


def current_gpu() -> int | None:
    """This process's GPU, or None if the machine has none. It makes no CUDA context."""
    if not torch.cuda.is_available():
        return None
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _parse(entry: Any, device: torch.device) -> torch.device:
    try:
        if isinstance(entry, int):
            return torch.device("cuda" if device.type == "cpu" else device.type, entry)
        return torch.device(entry)
    except (RuntimeError, TypeError):
        raise UsageError(f"device_ids holds {entry!r}, which is not a device. Leave device_ids out.") from None


def _wrong(device: torch.device, fact: str) -> UsageError:
    return UsageError(
        f"The network is on the wrong device: it is on {device}, but {fact}. "
        "Move it with .to(worker_device()) before wrapping it."
    )
