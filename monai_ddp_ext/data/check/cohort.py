"""The cases to check, and which values of a data list name files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from monai_ddp_ext.data.check.files.formats import is_dicom_series, suffix
from monai_ddp_ext.data.check.findings import CaseFinding

TRAINING, VALIDATION, TEST = "training", "validation", "test"
UNSPLIT = "unsplit"  # The split is made later, so the case can land on either side.

_IMAGE_KEY = re.compile(r"(image|img)s?", re.IGNORECASE)
_LABEL_KEY = re.compile(
    r"labels?|masks?|target(?!.?im)|annot|truth|(?<![a-z])(seg(s|mentations?)?|gt|lbl)(?![a-z])", re.IGNORECASE
)


@dataclass
class CaseFiles:
    """Absolute paths by key. `side` is one of the constants above, or such as "fold 2"."""

    images: dict[str, list[str]]
    labels: dict[str, list[str]]
    side: str

    def files(self) -> Iterator[tuple[str, bool]]:
        """Each path, and whether it is a label."""
        yield from ((path, False) for paths in self.images.values() for path in paths)
        yield from ((path, True) for paths in self.labels.values() for path in paths)

    @property
    def main_images(self) -> list[str]:
        """Those under "image". Empty if the case has only other keys, such as "t1" and "t2"."""
        return next((paths for key, paths in self.images.items() if is_image_key(key)), [])


@dataclass
class Cohort:
    """The cases, what their description says of them, and what was found while listing them."""

    cases: list[CaseFiles]
    labels: set[int] | None = None
    channels: int | None = None
    findings: list[CaseFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def files(self) -> Iterator[tuple[str, bool]]:
        return (file for case in self.cases for file in case.files())


def is_image_key(key: str) -> bool:
    return bool(_IMAGE_KEY.fullmatch(key))


def case_files(entries: Sequence[Any], sides: Sequence[str], root: str = "", listed: bool = False) -> list[CaseFiles]:
    """The files that the entries of a data list name. If `listed`, an "image" is a path whatever it looks like."""
    texts = [_texts(entry) for entry in entries]
    # A key of which no file exists holds metadata, such as an original file name.
    file_keys: set[str] = set()
    for entry in texts:
        for key, values in entry.items():
            if key not in file_keys and any(_looks_like_path(v) and os.path.exists(_path(root, v)) for v in values):
                file_keys.add(key)

    is_series = cache(is_dicom_series)

    def names_file(key: str, value: str) -> bool:
        if is_image_key(key) and (listed or os.path.isdir(_path(root, value))):
            return True
        if is_image_key(key) or _LABEL_KEY.fullmatch(key):
            return bool(suffix(value)) or (key in file_keys and _looks_like_path(value))
        return key in file_keys and _looks_like_path(value) and bool(suffix(value) or is_series(_path(root, value)))

    cases = []
    for entry, side in zip(texts, sides, strict=True):
        cases.append(case := CaseFiles({}, {}, side))
        for key, values in entry.items():
            if paths := [_path(root, value) for value in values if names_file(key, value)]:
                (case.labels if _LABEL_KEY.search(key) else case.images)[key] = paths
    return cases


def training_side(entry: Any) -> str:
    """Its fold, if it has one. A negative fold is never validated on."""
    fold = entry.get("fold") if isinstance(entry, Mapping) else None
    number = re.fullmatch(r"(\d+)(\.0)?", str(fold[0] if isinstance(fold, list) and fold else fold).strip())
    return f"fold {int(number[1])}" if number else TRAINING


def label_values(labels: Any) -> set[int] | None:
    """From numbers, or a map of names to numbers or of numbers to names. Background is always among them."""
    if isinstance(labels, Mapping):
        return _whole_numbers(value if _whole_numbers([value]) else key for key, value in labels.items())
    return _whole_numbers(labels) if isinstance(labels, Iterable) else None


def _whole_numbers(values: Iterable[Any]) -> set[int] | None:
    words = [str(one).strip() for value in values for one in (value if isinstance(value, list | tuple) else [value])]
    numbers = {int(float(word)) for word in words if re.fullmatch(r"-?\d+(\.0)?", word)}
    return {0, *numbers} if numbers else None


def _texts(entry: Any) -> dict[str, list[str]]:
    found = {}
    for key, value in entry.items() if isinstance(entry, Mapping) else [("", entry)]:
        values = value if isinstance(value, list | tuple) else [value]
        texts = [os.fspath(each) for each in values if isinstance(each, str | os.PathLike)]
        found[str(key)] = [text for text in texts if text.strip() and "://" not in text]
    return found


def _looks_like_path(value: str) -> bool:
    """A bare word is a class name, even if a folder of that name exists."""
    return bool(suffix(value) or re.search(r"\w.*[/\\]|[/\\].*\w", value))


def _path(root: str, value: str) -> str:
    return os.path.abspath(os.path.join(root, os.path.expanduser(value) if value[0] == "~" else value))
