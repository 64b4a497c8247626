"""A label value for which the network has no class."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from monai_ddp_ext.data.failing import frames
from monai_ddp_ext.data.failing.items import label_key

# On CUDA the assertion is reported later, by whichever call comes next.
_SIGNS = re.compile(r"(index|Target) -?\d+ is out of bounds|Class values must be|device-side assert", re.IGNORECASE)


def classes_in(error: BaseException, calls: list[frames.Variables]) -> int | None:
    """How many classes there are, if this is the error of an index out of range."""
    if not any(_SIGNS.search(str(each)) for each in frames.chain(error)):
        return None
    for call in reversed(calls):
        if type(count := call.get("num_classes")) is int and count > 0:  # one_hot's
            return count
    for call in frames.methods_of(nn.Module, calls):
        if len(arguments := call.get("args", ())) > 1 and (scores := _first_tensor(arguments[0])) is not None:  # a loss
            return int(scores.shape[1])
    held = (value for call in reversed(calls) for value in call.values())
    outputs = (getattr(getattr(value, "state", None), "output", value) for value in held)
    tensors = (_first_tensor(each.get("pred") if isinstance(each, dict) else each) for each in outputs)
    return next((int(each.shape[1]) for each in tensors if each is not None and each.grad_fn), None)


def outside(tensors: Mapping[str, torch.Tensor], classes: int, key: str | None = None) -> tuple[str, str] | None:
    """The label's key, and its values that are no class."""
    key = key if key in tensors else label_key(tensors)
    if key is None:
        return None
    values = tensors[key].as_subclass(torch.Tensor).unique()
    wrong = values[values >= classes].tolist() or values[values <= -1].tolist()  # A negative one may mean "ignore".
    return (key, ", ".join(f"{value:g}" for value in wrong[:5])) if wrong else None


def _first_tensor(value: Any) -> torch.Tensor | None:
    """With deep supervision, a prediction is a list."""
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value if isinstance(value, torch.Tensor) and value.ndim > 1 else None
