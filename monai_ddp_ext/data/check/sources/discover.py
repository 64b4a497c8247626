"""Telling what kind of data a path holds."""

import os

from monai_ddp_ext.data.check.cohort import Cohort
from monai_ddp_ext.data.check.sources.data_list import DATA_LIST_SUFFIXES, load_document, read_data_list
from monai_ddp_ext.data.check.sources.studies import read_studies
from monai_ddp_ext.data.check.sources.task_folder import is_task_folder, read_task_folder
from monai_ddp_ext.errors import UsageError

_EXPECTED = "Give a MONAI Label studies folder, a folder with imagesTr and labelsTr, or a data list in JSON or YAML."


def find_cohort(data: str, root: str | None = None) -> Cohort:
    """`root` is the folder that a data list's relative paths start from."""
    if not os.path.exists(data):
        raise UsageError(f"{data} does not exist. {_EXPECTED}")
    try:
        if not root and _describes_nnunet_folder(data):
            data = os.path.dirname(os.path.abspath(data))
        if not os.path.isdir(data):
            if not data.lower().endswith(DATA_LIST_SUFFIXES):
                raise UsageError(f"{data} is not a data list. {_EXPECTED}")
            cohort = read_data_list(data, root)
        elif root:
            raise UsageError(f"--root is for a data list, and {data} is a folder. Leave --root out.")
        else:
            cohort = (read_task_folder if is_task_folder(data) else read_studies)(os.path.abspath(data))
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if not cohort.cases:
        raise UsageError(f"{data} holds no cases. {_EXPECTED}")
    return cohort


def _describes_nnunet_folder(path: str) -> bool:
    return os.path.basename(path).lower() == "dataset.json" and "file_ending" in load_document(path)
