"""The settings of a config, a transform, a loss or a scheduler, as facts for a fingerprint.

A fact that differed between two starts of the same training would throw its checkpoints away. So an object counts by
its class and by the attributes that are named as its constructor's arguments: the others may hold random draws.
"""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import PurePath, PureWindowsPath
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from monai_ddp_ext.redaction import redact
from monai_ddp_ext.training.fingerprint import Facts, checksum

_DEPTH, _MOST_ITEMS, _LONGEST_VALUE = 8, 200, 60
# Where and how talkatively a training runs does not change what it is.
_INCIDENTAL = re.compile(r"(.*_)?(dir|root|folder|uri|device|map_location|logger|verbose|progress|num_workers)")
_ABSOLUTE = r"(?:\w+://|~?/|[A-Za-z]:[\\/])"
_QUOTED_PATH = re.compile(rf"""(['"])({_ABSOLUTE}.*?)\1""")
# MONAI's random transforms overwrite these arguments with what they drew.
_DRAWN = {
    "RandAxisFlip": {"flipper"},
    "RandScaleCrop": {"roi_size", "max_roi_size"},
}


def settings_of(value: Any, name: str = "", every_attribute: bool = False) -> Facts:
    """`every_attribute` is for an object that draws nothing, and keeps its arguments under other names."""
    return dict(_facts(value, name, _DEPTH, every_attribute))


def _facts(value: Any, name: str, depth: int, every_attribute: bool) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and redact(value) != value:  # a URI with a password
        return
    if _is_plain(value):
        yield name, _text(_plain(value))
        return
    summary, parts = _take_apart(value, every_attribute)
    yield name, _text(summary)
    if depth:
        inner = [
            fact
            for key, part in parts.items()
            if not _INCIDENTAL.fullmatch(key)
            for fact in _facts(part, f"{name}.{key}".lstrip("."), depth - 1, every_attribute)
        ]
        yield from inner if len(parts) <= _MOST_ITEMS else [(f"{name}.*", checksum(inner))]


def _take_apart(value: Any, every_attribute: bool) -> tuple[Any, dict[str, Any]]:
    """What `value` is, and its parts by name."""
    if isinstance(value, Mapping):
        parts = {str(key): part for key, part in value.items()}
        return checksum(sorted(key for key in parts if not _INCIDENTAL.fullmatch(key))), parts
    if isinstance(value, list | tuple | nn.ModuleList):
        kinds = [type(part).__name__ for part in value]
        return checksum(kinds), {f"{kind}[{n}]": part for n, (kind, part) in enumerate(zip(kinds, value, strict=True))}
    if isinstance(value, partial):
        return "partial", {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, FunctionType):
        numbers = {each for each in value.__code__.co_consts if isinstance(each, int | float)}
        parts = {"numbers": numbers}
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                if isinstance(cell.cell_contents, int | float):
                    parts[variable] = cell.cell_contents
        return value.__name__, parts
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__name__", ""), {}
    is_network = isinstance(value, nn.Module) and any(True for _ in value.parameters())
    if is_network or isinstance(value, torch.optim.Optimizer) or not (every_attribute or callable(value)):
        return type(value).__name__, {}
    return type(value).__name__, _arguments(value, every_attribute)


def _arguments(owner: Any, every_attribute: bool) -> dict[str, Any]:
    held = dict(getattr(owner, "__dict__", {}))
    names = set(_argument_names(owner.__class__))
    if isinstance(owner, nn.Module):
        held |= {**dict(owner.named_children()), **dict(owner.named_buffers(recurse=False))}
        names |= {name for name in held if name.endswith("weight")}
    drawn = {name for kind in type(owner).__mro__ for name in _DRAWN.get(kind.__name__, ())}
    return {
        name.lstrip("_"): part
        for name, part in held.items()
        # A dictionary transform keeps most of its arguments in the array transform that it calls.
        if (every_attribute or name.lstrip("_") in names or _is_monai_or_torch(part)) and name not in drawn
    }


def _is_monai_or_torch(part: object) -> bool:
    return callable(part) and type(part).__module__.startswith(("monai.", "torch.nn."))


@cache
def _argument_names(kind: type) -> frozenset[str]:
    constructors = [vars(base)["__init__"] for base in kind.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    return frozenset(name for each in constructors for name in inspect.signature(each).parameters)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    kinds = (str, int, float, PurePath, Enum, np.generic, np.ndarray, torch.Tensor, torch.dtype)
    return value is None or isinstance(value, kinds)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist() if np.prod(value.shape) <= 2**16 else list(value.shape)
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return _without_folders(str(value)) if isinstance(value, str | PurePath) else value


def _without_folders(text: str) -> str:
    """A path counts by its file's name, also inside a bundle's expression. A folder does not count."""
    if re.match(_ABSOLUTE, text) or (re.search(r"[\\/]", text) and not text.startswith("$")):
        path = PureWindowsPath(text)  # which takes either separator
        return path.name if path.suffix and not os.path.isdir(text) else ""
    return _QUOTED_PATH.sub(lambda found: repr(_without_folders(found[2])), text)


def _text(value: Any) -> str:
    text = value if isinstance(value, str) and value else repr(value)
    return text if len(text) <= _LONGEST_VALUE else checksum(text)
