"""The tensors in a batch, an output or a prediction, which may be nested in dictionaries, lists and tuples."""

from collections.abc import Callable
from typing import Any

import torch


def map_tensors(function: Callable[..., Any], held: Any, *others: Any) -> Any:
    """`held` with `function` of each tensor in its place. `others` are nested alike, and give further arguments."""
    if isinstance(held, torch.Tensor):
        return function(held, *others)
    if isinstance(held, dict):
        return {key: map_tensors(function, part, *(each[key] for each in others)) for key, part in held.items()}
    if isinstance(held, list | tuple):
        parts = [map_tensors(function, *each) for each in zip(held, *others, strict=True)]
        return type(held)(*parts) if hasattr(held, "_fields") else type(held)(parts)
    return held


def tensors_in(held: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, held)
    return found
