"""A folder with imagesTr and labelsTr, as the Medical Segmentation Decathlon and nnU-Net lay it out."""

import os
import re
from typing import Any

from monai_ddp_ext.data.check.cohort import TEST, UNSPLIT, CaseFiles, Cohort, case_files
from monai_ddp_ext.data.check.files.formats import stem, suffix, visible_names
from monai_ddp_ext.data.check.findings import CaseFinding
from monai_ddp_ext.data.check.sources.data_list import listed_cohort, load_document
from monai_ddp_ext.data.check.sources.description import description_errors

_CHANNEL = re.compile(r"(.+)_(\d{4})")


def is_task_folder(folder: str) -> bool:
    return any(name.lower() in ("imagestr", "labelstr", "dataset.json") for name in os.listdir(folder))


def read_task_folder(folder: str) -> Cohort:
    """The cases that dataset.json lists, and those of the folders that it does not list."""
    parts = {name.lower(): os.path.join(folder, name) for name in os.listdir(folder)}
    path = parts.get("dataset.json", "")
    description = load_document(path) if path else {}
    cohort = listed_cohort(description, path, folder)
    images, labels = _files(parts.get("imagestr")), _files(parts.get("labelstr"))
    is_nnunet = "channel_names" in description or "file_ending" in description or _has_channels(images, labels)

    if isinstance(description.get("dataset"), dict):
        cohort.cases = _nnunet_list(description["dataset"], folder)
    else:
        # nnU-Net 1 lists an image without its channel number.
        cohort.cases = [] if is_nnunet else cohort.cases
        listed = {file for file, _ in cohort.files()}
        found = _pair(images, labels, is_nnunet, UNSPLIT)
        found += _pair(_files(parts.get("imagests")), _files(parts.get("labelsts")), is_nnunet, TEST)
        for case in found:
            if listed.isdisjoint(file for file, _ in case.files()):
                cohort.findings += _unpaired(case)
                cohort.cases += [case] if case.images else []
    if path:
        cohort.findings += description_errors(description, path, cohort, is_nnunet)
    elif is_nnunet:
        cohort.notes.append("There is no dataset.json, which nnU-Net needs.")
    return cohort


def _files(folder: str | None) -> dict[str, str]:
    """By name without the suffix. A subfolder is a DICOM series."""
    paths = {stem(name): os.path.join(folder, name) for name in visible_names(folder)} if folder else {}
    return {name: path for name, path in paths.items() if suffix(path) or os.path.isdir(path)}


def _has_channels(images: dict[str, str], labels: dict[str, str]) -> bool:
    """Decathlon's case numbers can have four digits too, so the labels' names decide."""
    cases = {match[1] for match in map(_CHANNEL.fullmatch, images) if match}
    return len(cases & labels.keys()) > len(images.keys() & labels.keys())


def _pair(images: dict[str, str], labels: dict[str, str], has_channels: bool, side: str) -> list[CaseFiles]:
    channels: dict[str, dict[int, str]] = {name: {} for name in labels}
    for name, path in images.items():
        match = _CHANNEL.fullmatch(name) if has_channels else None
        channels.setdefault(match[1] if match else name, {})[int(match[2]) if match else 0] = path
    cases = []
    for name, found in sorted(channels.items()):
        cases.append(case := CaseFiles({}, {"label": [labels[name]]} if name in labels else {}, side))
        for known in list(found.values())[:1]:
            # A gap in the numbers is a missing file.
            folder, numbers = os.path.dirname(known), range(min(max(found), len(found)) + 1)
            expected = {number: os.path.join(folder, f"{name}_{number:04d}{suffix(known)}") for number in numbers}
            case.images["image"] = [path for _, path in sorted((expected | found).items())]
    return cases


def _unpaired(case: CaseFiles) -> list[CaseFinding]:
    path = next(case.files())[0]
    if not case.images:
        return [CaseFinding("missing", path, "no image has this label's name", "Add the image, or correct the name")]
    if not case.labels and case.side != TEST:
        problem = "no label in labelsTr has this image's name"
        return [CaseFinding("missing", path, problem, "Add the label, or correct the name")]
    return []


def _nnunet_list(dataset: dict[str, Any], folder: str) -> list[CaseFiles]:
    return case_files(list(dataset.values()), [UNSPLIT] * len(dataset), folder, listed=True)
