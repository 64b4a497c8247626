"""A MONAI Label studies folder: images, and labels of the same names in labels/final."""

import os

from monai_ddp_ext.data.check.cohort import UNSPLIT, CaseFiles, Cohort
from monai_ddp_ext.data.check.files.formats import FORMATS, stem, suffix, visible_names
from monai_ddp_ext.data.check.findings import CaseFinding, listed
from monai_ddp_ext.tracking.filestore.findings import counted

# MONAI_LABEL_DATASTORE_FILE_EXT's default. Of two labels for one image, the earlier kind is used.
_SERVED = (".nii.gz", ".nii", ".nrrd", ".jpg", ".png", ".tif", ".svs", ".xml")
_ENDINGS = [ending for ending in dict.fromkeys([*_SERVED, *FORMATS]) if ending != ".dcm"]


def read_studies(folder: str) -> Cohort:
    final = os.path.join(folder, "labels", "final")
    images, label_files = _files(folder), _files(final)
    labels: dict[str, str] = {}
    for label in sorted(label_files, key=lambda path: _ENDINGS.index(suffix(path))):
        labels.setdefault(_case_id(label), label)

    cohort = Cohort([])
    for image in images:
        found = labels.get(_case_id(image))
        cohort.cases.append(CaseFiles({"image": [image]}, {"label": [found]} if found else {}, UNSPLIT))
    for name in sorted(labels.keys() - set(map(_case_id, images))):
        problem = f'no image is named "{name}", so MONAI Label ignores this label'
        remedy = "Give the label exactly its image's name, or add the image"
        cohort.findings.append(CaseFinding("missing", labels[name], problem, remedy))

    if unlabelled := sum(not case.labels for case in cohort.cases):
        cohort.notes.append(f"{counted(unlabelled, 'image')} with no label in {final} will not be trained on.")
    if ignored := [os.path.relpath(path, folder) for path in images + label_files if not path.endswith(_SERVED)]:
        cohort.notes.append(
            f"By default MONAI Label ignores {listed(ignored, 3)}: it takes only {listed(_SERVED)}, in lower case."
        )
    if label_files and any(name.startswith("._") and name.endswith(_SERVED) for name in os.listdir(final)):
        cohort.notes.append('MONAI Label takes the hidden "._" files that macOS left here for cases. Delete them.')
    return cohort


def _files(folder: str) -> list[str]:
    names = visible_names(folder) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if suffix(name) in _ENDINGS]


def _case_id(path: str) -> str:
    return stem(os.path.basename(path))
