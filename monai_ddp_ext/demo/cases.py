"""The demo's cases: blocks of the ICBM152 2009 template, or the user's own."""

import shutil
from importlib.resources import files
from itertools import product
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from monai_ddp_ext.errors import UsageError

CREDIT = (
    "ICBM152 2009 template: Louis Collins, McConnell Brain Imaging Centre, Montreal Neurological Institute, "
    "McGill University."
)
CAVEAT = "All cases are cut from this one template, so the score shows nothing about generalisation."
BLOCK = (32, 64, 64)  # Slices, rows and columns, of 1 mm each.
CLASSES = 3
TRUNCATED = "icbm_00_copy"


def read(path: Path) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path)))


def cut_cases(studies: Path, count: int = 16, block: tuple[int, int, int] = BLOCK) -> None:
    """Write the blocks that hold the most brain, none overlapping another, in MONAI Label's layout."""
    data = Path(str(files("nilearn"))) / "datasets" / "data"
    t1, grey, white = (
        read(data / f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz").astype(np.float32)
        for kind in ("t1", "gm", "wm")
    )
    label = np.argmax([grey.max() - grey - white, grey, white], axis=0).astype(np.uint8)
    starts = (range((size % step) // 2, size - step + 1, step) for size, step in zip(t1.shape, block, strict=True))
    blocks = [tuple(slice(at, at + step) for at, step in zip(start, block, strict=True)) for start in product(*starts)]
    fullest = sorted(blocks, key=lambda where: -np.count_nonzero(label[where]))[:count]
    (studies / "labels" / "final").mkdir(parents=True, exist_ok=True)
    for number, index in enumerate(np.random.default_rng(0).permutation(len(fullest))):
        for volume, folder in ((t1, studies), (label, studies / "labels" / "final")):
            sitk.WriteImage(sitk.GetImageFromArray(volume[fullest[index]]), str(folder / f"icbm_{number:02d}.nii.gz"))


def add_truncated_case(studies: Path) -> Path:
    """Half of the first image, with its whole label."""
    labels, name = studies / "labels" / "final", f"{TRUNCATED}.nii.gz"
    whole = (studies / "icbm_00.nii.gz").read_bytes()
    (studies / name).write_bytes(whole[: len(whole) // 2])
    shutil.copyfile(labels / "icbm_00.nii.gz", labels / name)
    return studies / name


def check_cases(studies: Path) -> None:
    """Refuse, before anything starts, a folder that the demo's app cannot train on."""
    labels = sorted(path for path in studies.glob("labels/final/*") if path.name.endswith((".nii", ".nii.gz", ".nrrd")))
    if len(labels) < 3:
        raise UsageError(
            f"{studies} has {len(labels)} labelled case(s), and the demo needs 3. It takes MONAI Label's layout: "
            "NIfTI or NRRD images in the folder, and labels with the same names in labels/final."
        )
    for path in labels:
        try:
            highest = read(path).max()
        except RuntimeError:
            raise UsageError(f"{path} cannot be read as an image. Replace or remove it.") from None
        if highest >= CLASSES:
            raise UsageError(f"{path} holds the label {highest}, and the demo's app knows only 0, 1 and 2.")
