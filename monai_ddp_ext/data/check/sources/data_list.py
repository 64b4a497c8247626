"""A Decathlon or Auto3DSeg data list, or Auto3DSeg's input.yaml that names one."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from monai_ddp_ext.data.check.cohort import (
    TEST,
    TRAINING,
    UNSPLIT,
    VALIDATION,
    CaseFiles,
    Cohort,
    case_files,
    label_values,
    training_side,
)
from monai_ddp_ext.data.check.findings import CaseFinding
from monai_ddp_ext.errors import UsageError

DATA_LIST_SUFFIXES = (".json", ".yaml", ".yml")
_SECTIONS = {
    **dict.fromkeys(["training", "train"], TRAINING),
    **dict.fromkeys(["validation", "val"], VALIDATION),
    **dict.fromkeys(["testing", "test"], TEST),
}


def read_data_list(path: str, root: str | None) -> Cohort:
    content = load_document(path)
    if isinstance(content.get("datalist"), str):
        # Auto3DSeg starts from the current folder, which is usually the config's.
        start = "" if os.path.exists(content["datalist"]) else os.path.dirname(path)
        if not root and content.get("dataroot"):
            root = _named_in(path, start, str(content["dataroot"]))
        path = _named_in(path, start, content["datalist"])
        content = load_document(path)
    root = os.path.abspath(root or os.path.dirname(path))
    cohort = listed_cohort(content, os.path.abspath(path), root)
    if not cohort.cases:
        raise UsageError(
            f'{path} lists no cases. They belong under "training", each as {{"image": ..., "label": ...}}.'
        )
    if next(cohort.files(), None) and not any(os.path.exists(file) for file, _ in cohort.files()):
        cohort.notes.append(f"No file was found. Relative paths start from {root}; --root names another folder.")
    return cohort


def load_document(path: str) -> dict[str, Any]:
    """With its keys in lower case. A bare list is the training set."""
    is_json = path.lower().endswith(".json")
    try:
        content = (json.loads if is_json else yaml.safe_load)(Path(path).read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UsageError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {reason}") from None
    return _lower_keys(content) if isinstance(content, dict) else {"training": content}


def listed_cohort(content: dict[str, Any], path: str, root: str) -> Cohort:
    entries, sides, places = [], [], []
    for section, listed in content.items():
        for number, entry in enumerate(listed if section in _SECTIONS and isinstance(listed, list) else (), 1):
            entries.append(_lower_keys(entry) if isinstance(entry, dict) else {"image": entry})
            sides.append(training_side(entries[-1]) if _SECTIONS[section] == TRAINING else _SECTIONS[section])
            places.append(f'entry {number} of "{section}"')
    if set(sides) <= {TRAINING, TEST}:
        sides = [UNSPLIT if side == TRAINING else side for side in sides]
    cases = case_files(entries, sides, root, listed=True)
    modalities = content.get("channel_names", content.get("modality"))
    channels = len(modalities) if isinstance(modalities, dict) else None
    return Cohort(cases, label_values(content.get("labels")), channels, list(_incomplete(cases, places, path)))


def _incomplete(cases: list[CaseFiles], places: list[str], path: str) -> Iterator[CaseFinding]:
    has_labels = any(case.labels for case in cases if case.side != TEST)
    for case, place in zip(cases, places, strict=True):
        if not case.images:
            yield CaseFinding("missing", path, f"{place} names no image", "Add its path, or remove the entry")
        elif has_labels and not case.labels and case.side != TEST:
            problem = f"{place} in {os.path.basename(path)} names no label file for this image"
            yield CaseFinding("missing", next(case.files())[0], problem, "Add its path, or remove the entry")


def _named_in(config: str, start: str, name: str) -> str:
    if os.path.exists(path := os.path.join(start, os.path.expanduser(name))):
        return path
    raise UsageError(f'{config} names "{name}", which does not exist. Correct that path.')


def _lower_keys(content: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in content.items()}
