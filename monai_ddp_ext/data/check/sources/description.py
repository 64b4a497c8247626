"""Where a dataset.json disagrees with its folder, or with what nnU-Net requires."""

from collections.abc import Iterator
from typing import Any

from monai_ddp_ext.data.check.cohort import TEST, VALIDATION, Cohort, label_values
from monai_ddp_ext.data.check.findings import CaseFinding, listed
from monai_ddp_ext.tracking.filestore.findings import counted

_NNUNET_KEYS = ("channel_names", "labels", "numTraining", "file_ending")


def description_errors(description: dict[str, Any], path: str, cohort: Cohort, is_nnunet: bool) -> list[CaseFinding]:
    errors = list(_count(description, cohort))
    if is_nnunet and "training" not in description:  # nnU-Net 1 used Decathlon's description.
        errors += [*_keys(description), *_labels(description), *_endings(description, cohort)]
    return [CaseFinding("description", path, problem, remedy) for problem, remedy in errors]


def _count(description: dict[str, Any], cohort: Cohort) -> Iterator[tuple[str, str]]:
    sides = [case.side for case in cohort.cases if case.side != TEST]
    count, stated = len(sides) - sides.count(VALIDATION), str(description.get("numtraining", len(sides))).strip()
    if stated not in (str(count), str(len(sides))):
        problem = f'"numTraining" is {stated}, but the folder holds {counted(count, "training case")}'
        yield problem, "Add the missing cases, or correct the number"


def _keys(description: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if absent := [f'"{key}"' for key in _NNUNET_KEYS if key.lower() not in description]:
        yield f"it lacks {listed(absent)}", "Add that, or nnU-Net refuses the dataset"


def _labels(description: dict[str, Any]) -> Iterator[tuple[str, str]]:
    labels = description.get("labels")
    if labels is None:
        return
    values = label_values(list(labels.values())) if isinstance(labels, dict) else None
    if not values or str(labels.get("background")) != "0":
        yield '"labels" must map names to numbers, with "background": 0', "Write it that way for nnU-Net"
        return
    if values != set(range(len(values))):
        problem = f"the label values are {listed(sorted(values), 20)}, but nnU-Net needs 0, 1, 2 and so on with no gap"
        yield problem, "Renumber them, here and in the label files"
    if "ignore" in labels and str(labels["ignore"]) != str(max(values)):
        yield 'the label "ignore" does not have the highest value, as nnU-Net needs', "Renumber it"
    has_regions = any(isinstance(value, list) and len(value) > 1 for value in labels.values())
    if has_regions and "regions_class_order" not in description:
        yield '"labels" has regions of several values, but there is no "regions_class_order"', "Add it for nnU-Net"


def _endings(description: dict[str, Any], cohort: Cohort) -> Iterator[tuple[str, str]]:
    ending = str(description.get("file_ending", ""))
    if "dataset" not in description and (others := [file for file, _ in cohort.files() if not file.endswith(ending)]):
        problem = f'"file_ending" is "{ending}", so nnU-Net does not see {listed(others, 3)}'
        yield problem, "Convert the files, or correct the ending"
