"""Labels with fractional or unexpected values, or with nothing marked."""

import re
from collections import Counter
from collections.abc import Iterator

from monai_ddp_ext.data.check.cohort import Cohort
from monai_ddp_ext.data.check.files.summary import FileSummary, Summaries
from monai_ddp_ext.data.check.findings import CaseFinding, listed

_MOST_CLASSES = 200  # Where most labels have more values, they are intensities or instances.
_RARE = 0.2  # of the cases


def find(cohort: Cohort, summaries: Summaries) -> Iterator[CaseFinding]:
    by_key = masks_by_key(cohort, summaries)
    # Known values are those of "label", and not of a brain mask beside it.
    main = next((key for key in by_key if re.fullmatch("labels?", key.lower())), next(iter(by_key), None))
    for key, masks in by_key.items():
        whole = {path: mask for path, mask in masks.items() if mask.fraction is None}
        for path, mask in masks.items():
            if path not in whole:
                problem = f"the label holds fractional values, such as {mask.fraction}, in place of class numbers"
                remedy = "Export it again as whole numbers, and resample labels only by nearest neighbour"
                yield CaseFinding("fractional_label", path, problem, remedy)
            elif mask.values == [0] and not (mask.nan or mask.infinite):
                remedy = "If the image shows something to segment, annotate it and save again"
                yield CaseFinding("empty_label", path, "nothing is marked: every voxel is 0", remedy)
        if cohort.labels and key == main:
            yield from _unknown(whole, cohort.labels)
        elif are_masks(masks):
            yield from _unusual({path: mask for path, mask in whole.items() if any(mask.values or ())})


def masks_by_key(cohort: Cohort, summaries: Summaries) -> dict[str, dict[str, FileSummary]]:
    found: dict[str, dict[str, FileSummary]] = {}
    for case in cohort.cases:
        for key, paths in case.labels.items():
            for path in paths:
                if summaries[path, True].values is not None:
                    found.setdefault(key, {})[path] = summaries[path, True]
    return found


def are_masks(labels: dict[str, FileSummary]) -> bool:
    """False for the targets of a regression."""
    masks = sum(each.fraction is None and len(each.values or ()) <= _MOST_CLASSES for each in labels.values())
    return 2 * masks >= len(labels)


def _unknown(masks: dict[str, FileSummary], known: set[int]) -> Iterator[CaseFinding]:
    for path, mask in masks.items():
        if unknown := set(mask.values or ()) - known:
            yield _finding(path, mask, unknown, f"but the known values are {listed(sorted(known), 20)}")


def _unusual(masks: dict[str, FileSummary]) -> Iterator[CaseFinding]:
    """Rare values that do not continue the others' numbering. An organ that few cases show does continue it."""
    counts = Counter(value for mask in masks.values() for value in mask.values or () if value)
    rare = max(1, _RARE * len(masks))
    common = {0} | {value for value, count in counts.items() if count > rare}
    if common == {0}:
        return
    lowest, highest = min(common), max(common)
    while highest + 1 in counts:
        highest += 1
    for path, mask in masks.items():
        values = set(mask.values or ())
        odd = {value for value in values if not lowest <= value <= highest}
        if values & common <= {0} and max(counts.values()) >= len(masks) - rare:
            odd = values - {0}  # It lacks what nearly all have: 1 where the others have 255.
        if odd or len(values) > _MOST_CLASSES > 2 * len(common):
            yield _finding(path, mask, odd or values, f"while the other cases use {listed(sorted(common), 20)}")


def _finding(path: str, mask: FileSummary, values: set[int], expected: str) -> CaseFinding:
    if len(mask.values or ()) > _MOST_CLASSES and len(values) > _MOST_CLASSES / 2:
        number = f"{'over ' if mask.many_values else ''}{len(mask.values or ()):,}"
        problem = f"the label holds {number} different values, {expected}"
        return CaseFinding("unknown_label", path, problem, "See whether an image was saved in the label's place")
    problem = f"the label holds the value{'s' if len(values) > 1 else ''} {listed(sorted(values))}, {expected}"
    return CaseFinding("unknown_label", path, problem, "Give each segment the number of its class")
