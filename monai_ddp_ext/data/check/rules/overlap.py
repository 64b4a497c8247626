"""One image on both sides of a split, under any name."""

from collections.abc import Iterator

from monai_ddp_ext.data.check.cohort import TEST, TRAINING, UNSPLIT, VALIDATION, CaseFiles, Cohort
from monai_ddp_ext.data.check.files.summary import Summaries
from monai_ddp_ext.data.check.findings import CaseFinding

_SIDES = {TRAINING: "the training set", VALIDATION: "the validation set", TEST: "the test set"}
_SPLIT_LATER = "If a split parts the two, the validation score will be too high. Keep only one"


def find(cohort: Cohort, summaries: Summaries) -> Iterator[CaseFinding]:
    seen: dict[tuple[str, ...], dict[str, str]] = {}  # For each content, its first path on each side.
    for case in sorted(cohort.cases, key=lambda case: (case.side == TEST, case.side == VALIDATION)):
        if case.side == TEST and not case.labels:
            continue  # It is only predicted on, and gives no score.
        found = []
        for path, content in _contents(case, summaries):
            sides = seen.setdefault(content, {})
            found += [_finding(path, case.side, other, side) for side, other in sides.items()]
        yield from list(filter(None, found))[:1]
        for path, content in _contents(case, summaries):
            seen[content].setdefault(case.side, path)


def _contents(case: CaseFiles, summaries: Summaries) -> list[tuple[str, tuple[str, ...]]]:
    """Each modality counts. Without a main key only all images together do, since one may be a shared atlas."""
    groups = [[path] for path in case.main_images] or [[path for paths in case.images.values() for path in paths]]
    digests = [(paths, tuple(summaries[path, False].digest for path in paths)) for paths in groups]
    return [(paths[0], content) for paths, content in digests if any(content)]


def _finding(path: str, side: str, other: str, other_side: str) -> CaseFinding | None:
    if side == other_side == UNSPLIT and path != other:
        return CaseFinding("duplicate", path, f"the image is a copy of {other}", _SPLIT_LATER, other)
    if side == other_side or {side, other_side} == {VALIDATION, TEST}:
        return None
    here, there = (_SIDES.get(each, _SIDES[TRAINING] if each == UNSPLIT else each) for each in (side, other_side))
    where = f"also in {there}" if path == other else f"is a copy of {other} in {there}"
    problem = f"the image is in {here} and {where}, so the score will be too high"
    return CaseFinding("overlap", path, problem, "Keep it in only one of the two", other)
