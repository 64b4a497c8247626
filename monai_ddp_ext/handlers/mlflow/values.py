"""Turn whatever an engine reports into MLflow's named numbers, without waiting for a GPU."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from monai_ddp_ext.compat.mlflow import allows_colons_in_keys

MAX_KEY = 250  # MLflow's limit
MAX_ELEMENTS = 1000  # more is an image, not a score for each class

Number = float | Callable[[], float]


@lru_cache(maxsize=4096)
def metric_key(name: str) -> str:
    """`name`, with `_` for whatever MLflow does not allow in a key."""
    forbidden = r"[^/\w.\- :]" if allows_colons_in_keys() else r"[^/\w.\- ]"
    parts = re.sub(forbidden, "_", name)[:MAX_KEY].split("/")
    key = "/".join(part if part.strip(".") else "_" for part in parts)
    return re.sub(r"^\.\.", "_.", key)[:MAX_KEY]


def whole_step(step: Any) -> int:
    """MLflow accepts a step of 50.0, and then cannot read the run."""
    if type(step) is int:
        return step
    number = float(step or 0)
    return int(number) if math.isfinite(number) else 0


def numbers(name: str, value: Any) -> Iterator[tuple[str, Number | None]]:
    """Each number in `value`, named `name/label`, and None for a thing that is no number.

    A number on a GPU comes as a function, to be called off the training thread.
    """
    if isinstance(value, float):
        yield name, float(value)
    elif value is None:
        return
    elif isinstance(value, Mapping):
        for label, inner in value.items():
            yield from numbers(f"{name}/{label}", inner)
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from _elements(name, value)
    elif isinstance(value, list | tuple) and len(value) <= MAX_ELEMENTS:
        for index, inner in enumerate(value):
            yield from numbers(f"{name}/{index}", inner)
    else:
        try:
            yield name, float(value)
        except (TypeError, ValueError, OverflowError):
            yield name, None


def _elements(name: str, array: Any) -> Iterator[tuple[str, Number | None]]:
    size = math.prod(array.shape)
    if size > MAX_ELEMENTS:
        yield name, None
        return
    names = [name] if size == 1 else ["/".join((name, *map(str, index))) for index in np.ndindex(*array.shape)]
    if isinstance(array, torch.Tensor):
        array = (array.as_tensor() if hasattr(array, "as_tensor") else array).detach()
        if array.is_cuda and not array.is_complex():
            read = _copy_later(array)
            yield from ((own, partial(read, index)) for index, own in enumerate(names))
            return
    for own, element in zip(names, array.reshape(-1).tolist(), strict=True):
        yield from numbers(own, element)


def _copy_later(tensor: torch.Tensor) -> Callable[[int], float]:
    """Queue a copy to the host behind the kernels that make `tensor`. Later changes to it do not reach the copy."""
    device = tensor.device
    copy = tensor.reshape(-1).to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(device))

    def read(index: int) -> float:
        with torch.cuda.device(device):  # a new thread starts on GPU 0, and would leave a context there
            copied.synchronize()
        return float(copy[index])

    return read
