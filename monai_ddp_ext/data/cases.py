"""Telling which cases a dataset holds, without loading any."""

import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset


def listed_cases(dataset: Any) -> list[list[Any]] | None:
    """For a dataset made from a list: the file names and numbers of each case. Else None."""
    cases = getattr(dataset, "data", None)
    if isinstance(cases, Dataset):
        return listed_cases(cases)
    return [list(_plain_values(case)) for case in cases] if isinstance(cases, list | tuple) else None


def contents(dataset: Any) -> list[list[Any]]:
    """The same for any dataset, if need be as a single entry."""
    listed = listed_cases(dataset)
    return [list(_plain_values(dataset))] if listed is None else listed


def _plain_values(value: Any) -> Iterator[Any]:
    """Only what is equal in two processes that were given the same data."""
    if isinstance(value, str | int | float):
        yield value
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, torch.Tensor):
        yield from _plain_values(value.detach().cpu().double().numpy())
    elif isinstance(value, Mapping):
        yield from _plain_values(list(value.values()))
    elif isinstance(value, list | tuple | range):
        for item in value:
            yield from _plain_values(item)
    elif isinstance(value, Dataset):
        for name, held in vars(value).items():
            if not (name.startswith("_") or isinstance(held, str | int | float)):  # Not its cache or its settings.
                yield from _plain_values(held)
    elif hasattr(value, "__array__"):
        array = np.ascontiguousarray(value)
        yield from _plain_values(array.tolist()) if array.dtype.hasobject else [zlib.crc32(array.data)]
