"""In a worker, under `cases=skip`: leaving the cases that the supervisor names out of every data list."""

import hashlib
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from typing import Any

from monai_ddp_ext import notices, patches
from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.variables import SKIPPED

_listed: dict[str, tuple[str, ...]] = {}  # Every case that a data list held, by `case_key`.
_left_out: set[str] = set()


def case_key(files: Iterable[str]) -> str:
    """Short, so that thousands fit in an environment variable."""
    return hashlib.sha256(os.fsencode("\0".join(sorted(map(os.path.abspath, files))))).hexdigest()[:12]


def is_pipeline_at_fault(failed: int, total: int) -> bool:
    return failed > 1 and 5 * failed > total


def is_on() -> bool:
    return SKIPPED in os.environ


def install() -> None:
    """MONAI's datasets, and its function that divides a list among the workers, then leave the cases out."""
    after_import("monai.data.utils", lambda module: _filter_argument(module, "partition_dataset"))
    after_import("monai.data.dataset", _filter_datasets)


def without_skipped(items: Any) -> Any:
    """Only a list of dictionaries is changed: one of images alone would no longer match that of their labels."""
    if not (is_on() and isinstance(items, list | tuple) and all(isinstance(item, Mapping) for item in items)):
        return items
    from monai_ddp_ext.data.cases import listed_files_of

    files = [tuple(map(os.path.abspath, listed_files_of(item))) for item in items]
    keys, skipped = list(map(case_key, files)), set(os.environ[SKIPPED].split())
    is_part = set(keys) <= _listed.keys()  # of an earlier list, as a worker's shard is
    _listed.update((key, own) for key, own in zip(keys, files, strict=True) if own)
    kept = [item for item, key in zip(items, keys, strict=True) if key not in skipped]
    if len(kept) == len(items):
        return items
    _left_out.update(skipped.intersection(keys))
    notices.send(left_out=sorted(skipped.intersection(keys)))
    if not kept and not is_part and len(set(keys)) > 1:
        _refuse(f"All {len(set(keys))} cases of one data list fail.")
    return kept


def check_share() -> None:
    """Call it at the first batch, when all the data lists are known."""
    if is_pipeline_at_fault(len(_left_out), len(_listed)):
        _refuse(f"{len(_left_out)} of {len(_listed)} cases fail.")


def _refuse(finding: str) -> None:
    notices.send(too_many=finding)
    raise UsageError(finding)


def listed_files(known: Collection[str]) -> tuple[str, ...]:
    """All files of the one listed case that has these. Empty if there is none, and so none can be left out."""
    wanted = set(map(os.path.abspath, known))
    if (key := case_key(wanted)) in _listed:
        return _listed[key]
    found = [files for files in _listed.values() if wanted.issubset(files)]
    return found[0] if len(found) == 1 else ()


def cases_seen() -> int:
    return len(_listed)


def _filter_datasets(module: Any) -> None:
    for kind in vars(module).values():
        if isinstance(kind, type) and issubclass(kind, module.Dataset):
            for name in vars(kind).keys() & {"__init__", "set_data"}:
                _filter_argument(kind, name)


def _filter_argument(owner: Any, name: str) -> None:
    stock: Callable[..., Any] = getattr(owner, name)
    parameters = list(inspect.signature(stock).parameters)
    if "data" not in parameters:
        return
    position = parameters.index("data")

    @wraps(stock)
    def filtering(*args: Any, **kwargs: Any) -> Any:
        if "data" in kwargs:
            kwargs["data"] = without_skipped(kwargs["data"])
        elif len(args) > position:
            args = (*args[:position], without_skipped(args[position]), *args[position + 1 :])
        return stock(*args, **kwargs)

    patches.install("skip_cases", setattr, owner, name, filtering)
