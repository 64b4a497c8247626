"""An error in loading a case, in a transform, or in collating a batch."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from monai.data import CacheDataset, Dataset, ImageDataset
from monai.transforms import LoadImage

from monai_ddp_ext.data.failing import frames, labels
from monai_ddp_ext.data.failing.batches import Draw
from monai_ddp_ext.data.failing.items import Named, case_at, case_in, listed_case, shapes, tensors_of
from monai_ddp_ext.diagnose.job.bad_cases import BadCase

_TRIES = 3  # A random transform need not fail each time.
_OTHERS_FOR_MAJORITY = 3
_TOO_SMALL = re.compile(r"larger than the image size|smaller than|too small")


def is_loading_error(error: BaseException) -> bool:
    calls = frames.calls(error)
    return failing_dataset(calls) is not None or failed_draw(calls) is not None


def failing_dataset(calls: list[frames.Variables]) -> Any:
    """The innermost one that was loading a case."""
    loading = list(_loading_calls(calls))
    return loading[-1]["self"] if loading else None


def failed_draw(calls: list[frames.Variables]) -> Draw | None:
    return next((call["failed_draw"] for call in calls if isinstance(call.get("failed_draw"), Draw)), None)


def case_in_traceback(error: BaseException, known: Named | None = None) -> BadCase | None:
    """For an error that was raised in this process."""
    calls = frames.calls(error)
    transform = frames.failing_transform(calls)
    found = (_case_of(call) for call in _loading_calls(calls))
    case = known or next(filter(None, found), None) or (transform and _case_of_data(transform[2]))
    if not case:
        return None
    name, key, data = transform or ("loading", None, None)
    for call in frames.methods_of(LoadImage, calls):
        return _unreadable(case, call.get("filename"), key, name, error)
    tensors = tensors_of(data)
    if (classes := labels.classes_in(error, calls)) and (wrong := labels.outside(tensors, classes, key)):
        return case.bad("label_out_of_range", f"label value {wrong[1]}, but {name} expects {classes} classes", wrong[0])
    given = f" ({shapes(tensors)})" if shapes(tensors) else ""
    if _TOO_SMALL.search(frames.headline(error)):
        return case.bad("bad_case", f"it is too small for {name}{given}")
    at = f" on its {key}" if key else ""
    return case.bad("transform_failed", f"{name} fails{at}{given} with {frames.headline(error)}", key)


def load_alone(dataset: Any, index: int, tries: int = 1) -> tuple[Any, BadCase | None]:
    """The item, or what is wrong with its case."""
    try:
        return [dataset[index] for _ in range(tries)][-1], None
    except Exception as error:
        return None, case_in_traceback(error, case_at(dataset, index))


def without_cache(dataset: Any) -> Any:
    """A cache whose filling failed cannot be read."""
    return Dataset(dataset.data, dataset.transform) if isinstance(dataset, CacheDataset) else dataset


def cases_in_draw(draw: Draw) -> tuple[list[BadCase], str | None]:
    """Load a failed batch's cases again, since a loader's worker passes on only the text of its error.

    Returns those at fault; or, if their shapes differ and none is the odd one, what to say of that.
    """
    dataset: Any = draw.dataset()
    items = {index: load_alone(dataset, index, _TRIES) for index in draw.indices}
    if bad := [case for _, case in items.values() if case]:
        return bad, None
    found = {index: shapes(tensors_of(item)) for index, (item, _) in items.items() if item is not None}
    if len(set(found.values())) < 2:
        return [], None
    others = [index for index in range(len(dataset)) if index not in found][:_OTHERS_FOR_MAJORITY]
    more = (shapes(tensors_of(item)) for item, _ in (load_alone(dataset, each) for each in others) if item is not None)
    counts = Counter([*found.values(), *more])
    ((usual, count),) = counts.most_common(1)
    cases = {index: case for index in found if (case := case_at(dataset, index) or case_in(items[index][0]))}
    if 2 * count <= counts.total():
        listed = "; ".join(f"{case.file()} has {found[index]}" for index, case in list(cases.items())[:3])
        return [], f"The cases of one batch differ in shape after the transforms: {listed}."
    reason = "after the transforms it has {}, but the other cases have {}, so they make no batch"
    odd = [index for index in cases if found[index] != usual]
    return [cases[index].bad("shape_mismatch", reason.format(found[index], usual)) for index in odd], None


def _loading_calls(calls: list[frames.Variables]) -> Iterator[frames.Variables]:
    return (call for call in frames.methods_of(Dataset | ImageDataset, calls) if "index" in call or "idx" in call)


def _case_of(call: frames.Variables) -> Named | None:
    dataset = call["self"]
    if "idx" in call and isinstance(dataset, CacheDataset):  # Filling the cache counts in the whole list.
        return case_at(dataset.data, call["idx"])
    # SmartCacheDataset's replacement thread has an `index` of another meaning, beside its `pos`.
    return None if "pos" in call else case_at(dataset, call.get("index"))


def _case_of_data(data: Any) -> Named | None:
    return case_in(data) or listed_case(data)


def _unreadable(case: Named, given: Any, key: str | None, transform: str, error: BaseException) -> BadCase:
    names = [os.fspath(name) for name in (given if isinstance(given, list | tuple) else [given]) if name]
    if missing := [name for name in names if not os.path.exists(name)]:
        return case.bad("bad_case", f"the file is missing, so {transform} cannot load it", file=missing[0])
    file = _first_unreadable(names) if len(names) > 1 else next(iter(names), None)
    what = "it is cut short" if isinstance(frames.chain(error)[-1], EOFError) else frames.headline(error)
    if "Cannot work out file type" in what:  # nibabel's words
        what = "it is damaged, or is no image"
    if file and os.path.isfile(file) and os.path.getsize(file) == 0:
        what = "it is empty"
    return case.bad("bad_case", f"{transform} cannot read the file ({what})", key, file)


def _first_unreadable(names: list[str]) -> str | None:
    """Of an image in several files, such as one for each sequence."""
    for name in names:
        try:
            LoadImage()(name)
        except Exception:
            return name
    return None
