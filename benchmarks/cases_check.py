"""`monai-ddp cases check` beside loading each case in turn with MONAI's `LoadImaged`, on the same CT-sized cases.

Goals: twice as fast, with memory of a few volumes. Both times include start-up; the second ratio leaves it out.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from store_making import ENV, measure

SHAPE, ROUNDS = (512, 512, 100), 3
OURS = (sys.executable, "-m", "monai_ddp_ext", "cases", "check")
PEER = """
import pathlib, sys
from monai.transforms import LoadImaged
load = LoadImaged(["image", "label"])
for image in sorted(pathlib.Path(sys.argv[1]).glob("*.nii.gz")):
    load({"image": image, "label": image.parent / "labels" / "final" / image.name})
"""


def make_studies(folder: Path, cases: int) -> None:
    """A noisy body in air, which compresses about as a CT does, with an organ and a lesion."""
    (folder / "labels" / "final").mkdir(parents=True)
    x, y, z = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in SHAPE)]
    radius = np.asfortranarray(x**2 + y**2 + 0.2 * z**2, np.float32)
    noise = np.random.default_rng(0).normal(0, 20, SHAPE[::-1]).T
    image = np.where(radius < 1, noise - 1000 * (radius > 0.6), -1024).astype(np.int16)
    label = (radius < 0.1).astype(np.uint8) + (radius < 0.01)
    for case in range(cases):
        for array, where in ((image + case, folder), (label, folder / "labels" / "final")):
            nib.save(nib.Nifti1Image(array, np.diag([0.8, 0.8, 2.5, 1])), where / f"case_{case}.nii.gz")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=40)
    cases = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as scratch:
        studies = Path(scratch, "studies")
        make_studies(studies, cases)
        costs = {"check": [], "second check": [], "LoadImaged": [], "start-up": []}
        for number in range(ROUNDS):
            ENV["XDG_CACHE_HOME"] = os.path.join(scratch, f"cache_{number}")
            costs["check"].append(measure(*OURS, studies))
            costs["second check"].append(measure(*OURS, studies))
            costs["LoadImaged"].append(measure(sys.executable, "-c", PEER, studies))
            costs["start-up"].append(measure(sys.executable, "-c", PEER, scratch))
            assert "unchanged" not in costs["check"][-1].output and "unchanged" in costs["second check"][-1].output
    print(f"{cases} cases of {SHAPE}; one volume is {np.prod(SHAPE) * 4 / 1e6:.0f} MB as MONAI loads it")
    for name, each in costs.items():
        print(f"{name}: {sorted(each, key=lambda cost: cost.seconds)[ROUNDS // 2]}")
    ours, _, peer, start = (statistics.median(cost.seconds for cost in each) for each in costs.values())
    print(f"{peer / ours:.1f} times as fast (goal: 2), and {(peer - start) / (ours - start):.1f} without start-up")
    print(f"median of {ROUNDS}, load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
