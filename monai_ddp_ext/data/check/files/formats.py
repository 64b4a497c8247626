"""Which files are read, and by which of MONAI's readers."""

import os
from contextlib import suppress
from itertools import islice

NIFTI, NRRD, ITK, DICOM, PICTURE, NUMPY = "NIfTI", "NRRD", "ITK", "DICOM", "picture", "NumPy"

FORMATS = {
    **dict.fromkeys([".nii.gz", ".nii"], NIFTI),
    ".nrrd": NRRD,
    **dict.fromkeys([".mha", ".mhd", ".nhdr"], ITK),
    ".dcm": DICOM,
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp"], PICTURE),
    ".npy": NUMPY,
}
# Slides, which fill any memory, and containers that only the user's own reader understands.
UNOPENED = (".tif", ".tiff", ".svs", ".ndpi", ".mrxs", ".scn", ".czi", ".xml", ".npz", ".h5", ".hdf5", ".mat", ".pt")
UNOPENED_VOLUMES = (".mgz", ".mnc", ".hdr", ".img", ".img.gz")
_SUFFIXES = (*FORMATS, *UNOPENED, *UNOPENED_VOLUMES)


def suffix(name: str) -> str:
    """In lower case. Empty unless images or labels are kept in such files."""
    name = name.strip().lower()
    return next(filter(name.endswith, _SUFFIXES), "")


def stem(name: str) -> str:
    return name[: len(name) - len(suffix(name))]


def visible_names(folder: str) -> list[str]:
    """Without hidden files, such as the "._" file that macOS writes beside each real one."""
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def format_of(path: str, is_label: bool) -> str | None:
    """None for what is not read. That includes a label in one DICOM file: SEG and RTSTRUCT have no image's grid."""
    if os.path.isdir(path):
        return DICOM if is_dicom_series(path, fewest=2 if is_label else 1) else None
    found = FORMATS.get(suffix(path))
    return None if is_label and found == DICOM else found


def is_dicom_series(path: str, fewest: int = 1) -> bool:
    with suppress(OSError, ValueError):
        slices = (name for name in visible_names(path) if _is_dicom(os.path.join(path, name)))
        return len(list(islice(slices, fewest))) == fewest
    return False


def _is_dicom(path: str) -> bool:
    if suffix(path) or not os.path.isfile(path):
        return suffix(path) == ".dcm"
    with suppress(OSError), open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False
