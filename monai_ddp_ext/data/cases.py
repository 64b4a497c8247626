"""Telling which cases a dataset holds, without loading any."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

Case = dict[str, list[Any]]
"""By key, such as "image": the file names, the numbers, and a checksum of each array."""


def listed_cases(dataset: Any) -> list[Case] | None:
    """For a dataset made from a list, or from such datasets. Else None."""
    if isinstance(dataset, list | tuple):
        return list(map(as_case, dataset))
    if isinstance(dataset, Subset):
        cases = listed_cases(dataset.dataset)
        return cases and [cases[int(index)] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = [listed_cases(part) for part in dataset.datasets]
        return None if None in parts else [case for part in parts for case in part or ()]
    held = getattr(dataset, "data", None)
    if type(dataset).__name__ == "ZipDataset" or not isinstance(held, Dataset | list | tuple):
        return None
    return listed_cases(held)


def contents(dataset: Any) -> list[Case]:
    """The same for any dataset, if need be as a single entry."""
    listed = listed_cases(dataset)
    return [as_case(dataset)] if listed is None else listed


def as_case(item: Any) -> Case:
    entries = item.items() if isinstance(item, Mapping) else [("", item)]
    return {str(key): list(_plain_values(value)) for key, value in entries}


def is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(r"[\\/]|\.[a-zA-Z]\w{1,4}$", value))


def files_of(case: Case) -> tuple[str, ...]:
    """Not those in its metadata, which changes while the case stays the same."""
    return tuple(
        dict.fromkeys(value for key, values in case.items() if "meta" not in key for value in values if is_path(value))
    )


def listed_files_of(item: Mapping[str, Any]) -> tuple[str, ...]:
    """`files_of` for an entry of a data list, without reading the arrays that it may hold."""
    return files_of(as_case({key: value for key, value in item.items() if not hasattr(value, "shape")}))


def _plain_values(value: Any) -> Iterator[Any]:
    """Only what is equal in two processes that were given the same data."""
    if isinstance(value, str | int | float):
        yield value
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            yield from _plain_values(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    elif isinstance(value, Mapping):
        yield from _plain_values(list(value.values()))
    elif isinstance(value, list | tuple | range):
        for item in value:
            yield from _plain_values(item)
    elif isinstance(value, Dataset):
        for name, held in vars(value).items():
            if not (name.startswith("_") or isinstance(held, str | int | float)):  # Not its cache or its settings.
                yield from _plain_values(held)
    elif isinstance(value, np.memmap) or (hasattr(value, "chunks") and hasattr(value, "shape")):
        yield str(value.shape)  # It is on disk, as HDF5's and Zarr's arrays are, and may not fit in memory.
    elif hasattr(value, "__array__"):
        array = np.ascontiguousarray(value)
        yield from _plain_values(array.tolist()) if array.dtype.hasobject else [zlib.crc32(array.tobytes())]
