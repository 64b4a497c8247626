"""Write eight small labelled volumes, laid out as MONAI Label's studies: `python -m tests.gpu.cases FOLDER`."""

import sys
from pathlib import Path

import nibabel
import numpy as np


def write_cases(folder):
    labels = folder / "labels" / "final"
    labels.mkdir(parents=True)
    random = np.random.default_rng(0)
    for number in range(8):
        radius = np.linalg.norm(np.indices((32, 32, 32)).T - random.uniform(12, 20, 3), axis=-1)
        label = (radius < 14).astype(np.uint8) + (radius < 9)
        image = (label + random.normal(1, 0.2, label.shape)).astype(np.float32)
        for place, volume in ((folder, image), (labels, label)):
            nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), place / f"case_{number}.nii.gz")


if __name__ == "__main__":
    write_cases(Path(sys.argv[1]))
