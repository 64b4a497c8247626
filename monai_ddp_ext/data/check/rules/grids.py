"""How the voxel grids of two files differ."""

from collections.abc import Iterable

import numpy as np

from monai_ddp_ext.data.check.files.summary import FileSummary

TOLERANCE = 0.05  # A difference counts once it moves a voxel by this share of its size. Headers are often rounded.


def differences(one: FileSummary, other: FileSummary) -> dict[str, tuple[str, str]]:
    """By kind of finding, what `one` has and what `other` has."""
    found = {}
    if one.shape != other.shape:
        found["shape"] = f"is {times(one.shape)} voxels", f"is {times(other.shape)}"
    if one.affine is None or other.affine is None or len(one.shape) != len(other.shape):
        return found
    axes, reach = len(one.shape), np.array(other.shape)
    affines = np.array([one.affine, other.affine])
    spacings = np.linalg.norm(affines[:, :3, :axes], axis=1).clip(1e-12)
    directions = affines[:, :3, :axes] / spacings[:, None]
    origins = affines[:, :3, 3] + 0.0

    if (abs(spacings[0] - spacings[1]) * reach > TOLERANCE * spacings[1]).any():
        found["spacing"] = f"has voxels of {times(spacings[0])} mm", f"has {times(spacings[1])} mm"
    chords = np.linalg.norm(directions[0] - directions[1], axis=0)
    if (chords * reach > TOLERANCE).any():
        codes = [_axis_codes(each) for each in directions]
        if codes[0] != codes[1]:
            found["orientation"] = f"has the orientation {codes[0]}", f"has {codes[1]}"
        else:
            degrees = np.degrees(2 * np.arcsin(min(chords.max() / 2, 1)))
            found["orientation"] = f"is tilted by {degrees:.2g} degrees", "is not"
    # Another grid has another first voxel, so the origin is news only on its own.
    distance = np.linalg.norm(origins[0] - origins[1])
    if not found and distance > TOLERANCE * spacings[1].min():
        points = [", ".join(f"{value:.6g}" for value in origin) for origin in origins]
        found["origin"] = f"starts at ({points[0]}) mm", f"starts {distance:.3g} mm away, at ({points[1]})"
    return found


def times(numbers: Iterable[float]) -> str:
    return " x ".join(f"{number:.6g}" for number in numbers)


def _axis_codes(directions: np.ndarray) -> str:
    """Such as "RAS": the side of the patient that each axis points to."""
    nearest = abs(directions).argmax(axis=0)
    return "".join(("RAS" if directions[side, axis] > 0 else "LPI")[side] for axis, side in enumerate(nearest))
