"""From a dataset's index, or a loaded item, to the case's files."""

import numbers
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from monai.data import ArrayDataset, Dataset, ImageDataset, SmartCacheDataset, ZipDataset
from torch.utils.data import ConcatDataset, Subset

from monai_ddp_ext.data.cases import Case, as_case, files_of, is_path
from monai_ddp_ext.data.skipping import listed_files
from monai_ddp_ext.diagnose.job.bad_cases import BadCase

_LABEL_KEYS = ("label", "seg", "mask", "labels", "target", "gt")


@dataclass(frozen=True)
class Named:
    """A case whose files are known."""

    case: Case

    def file(self, key: str | None = None) -> str:
        """That of `key`, or else its first."""
        values = [*self.case.get(key or "image", ()), *(value for held in self.case.values() for value in held)]
        return next(filter(is_path, values))

    def bad(self, cause: str, reason: str, key: str | None = None, file: str | None = None) -> BadCase:
        return BadCase(cause, file or self.file(key), reason, listed_files(files_of(self.case)))


def case_at(dataset: Any, index: Any) -> Named | None:
    return _named(_case_at(dataset, int(index))) if isinstance(index, numbers.Integral) else None


def listed_case(item: Any) -> Named | None:
    """For an entry of a data list."""
    return _named(as_case(item))


def case_in(item: Any) -> Named | None:
    """For a loaded item, by its tensors' metadata."""
    found = {key: getattr(tensor, "meta", {}).get("filename_or_obj") for key, tensor in tensors_of(item).items()}
    return _named(as_case({key: name for key, name in found.items() if name is not None}))


def tensors_of(item: Any) -> dict[str, torch.Tensor]:
    """By key. A tuple is taken for (image, label). Of several crops of one case, this gives the first."""
    if isinstance(item, list) and item and isinstance(item[0], Mapping):
        item = item[0]
    if not isinstance(item, Mapping | list | tuple):
        item = [item]
    entries = item.items() if isinstance(item, Mapping) else zip(("image", "label"), item, strict=False)
    return {str(key): value for key, value in entries if isinstance(value, torch.Tensor) and value.ndim}


def crops_of(item: Any) -> Iterator[dict[str, torch.Tensor]]:
    has_several = isinstance(item, list) and item and isinstance(item[0], Mapping)
    return map(tensors_of, item if has_several else [item])


def label_key(tensors: Mapping[str, Any]) -> str | None:
    return next((key for wanted in _LABEL_KEYS for key in tensors if key.lower() == wanted), None)


def shapes(tensors: Mapping[str, Any]) -> str:
    """Such as "image 1x96x96x20 and label 1x96x96x20"."""
    volumes = [(key, tensor.shape) for key, tensor in tensors.items() if tensor.ndim > 1][:4]
    return " and ".join(f"{key} {'x'.join(map(str, shape))}" for key, shape in volumes)


def _named(case: Case) -> Named | None:
    return Named(case) if files_of(case) else None


def _case_at(dataset: Any, index: int) -> Case:
    """Empty for a class of the user's that may map its indices in a way of its own."""
    if isinstance(dataset, list | tuple):
        return as_case(dataset[index])
    methods = (getattr(type(dataset), name, None) for name in ("__getitem__", "__len__"))
    if not all(getattr(method, "__module__", "").startswith(("monai.", "torch.")) for method in methods):
        return {}
    if isinstance(dataset, Subset):
        return _case_at(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _case_at(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    if isinstance(dataset, ArrayDataset):
        return _case_at(dataset.dataset, index)
    if isinstance(dataset, ZipDataset | ImageDataset):
        parts = dataset.data if isinstance(dataset, ZipDataset) else [dataset.image_files, dataset.seg_files]
        cases = (_case_at(part, index) for part in parts if part is not None)
        return {key: list(files_of(case)) for key, case in zip(("image", "label"), cases, strict=False)}
    if isinstance(dataset, SmartCacheDataset):
        index = (getattr(dataset, "_start_pos", 0) + index) % len(dataset.data)
    return _case_at(dataset.data, index) if isinstance(dataset, Dataset) else {}
