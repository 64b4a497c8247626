"""Files of one case that do not lie on one grid."""

import os
from collections.abc import Iterator

import numpy as np

from monai_ddp_ext.data.check.cohort import CaseFiles, Cohort, is_image_key
from monai_ddp_ext.data.check.files.formats import suffix
from monai_ddp_ext.data.check.files.summary import Summaries
from monai_ddp_ext.data.check.findings import CaseFinding
from monai_ddp_ext.data.check.rules.grids import differences

_LABEL_REMEDIES = {
    "shape": "Make sure that it belongs to this image, and export it on the image's grid",
    "spacing": "Export the label again, with the image as its reference volume",
    "orientation": "View the two together, and export the label with the image as its reference volume",
    "origin": "View the two together, and export the label with the image as its reference volume",
}
_RESAMPLE = "Resample the images of this case to one grid"


def find(cohort: Cohort, summaries: Summaries) -> Iterator[CaseFinding]:
    by_keys: dict[tuple[str, str], list[CaseFinding | None]] = {}
    for case in cohort.cases:
        images = _images(case, summaries)
        yield from _labels(case, [paths[0] for paths in images.values()], summaries)
        for key, (first, *rest) in images.items():
            if key:  # Files under no key are loaded one by one.
                yield from filter(None, (_modality(p, first, summaries) or _rounded(p, first, summaries) for p in rest))
        keyed = [(key, path) for key, paths in images.items() for path in (paths[:1] if key else paths)]
        for key, path in keyed[1:]:
            by_keys.setdefault((keyed[0][0], key), []).append(_modality(path, keyed[0][1], summaries))
    # Images under two keys may differ by design, as in registration. Then they differ in most cases.
    for outcomes in by_keys.values():
        if 2 * outcomes.count(None) > len(outcomes):
            yield from filter(None, outcomes)


def _images(case: CaseFiles, summaries: Summaries) -> dict[str, list[str]]:
    """Those with a grid, the main key first. Several DICOM files are the slices of one image."""
    found = {}
    for key, paths in sorted(case.images.items(), key=lambda item: not is_image_key(item[0])):
        read = [path for path in paths if summaries[path, False].shape]
        if read and not (len(paths) > 1 and suffix(paths[0]) == ".dcm"):
            found[key] = read
    return found


def _labels(case: CaseFiles, images: list[str], summaries: Summaries) -> Iterator[CaseFinding]:
    if not images or (len(images) < len(case.images) and not set(images) & set(case.main_images)):
        return  # Its own image may be the one that was not read.
    for path in (path for paths in case.labels.values() for path in paths if summaries[path, True].shape):
        found = [differences(summaries[path, True], summaries[image, False]) for image in images]
        for kind, (label_has, image_has) in found[0].items() if all(found) else ():
            problem = f"the label {label_has}, but its image {os.path.basename(images[0])} {image_has}"
            yield CaseFinding(kind, path, problem, _LABEL_REMEDIES[kind], images[0])


def _modality(path: str, first: str, summaries: Summaries) -> CaseFinding | None:
    for has, first_has in differences(summaries[path, False], summaries[first, False]).values():
        problem = f"the image {has}, but {os.path.basename(first)} of the same case {first_has}"
        return CaseFinding("modalities", path, problem, _RESAMPLE, first)
    return None


def _rounded(path: str, first: str, summaries: Summaries) -> CaseFinding | None:
    """LoadImage stacks the files of one key only if their affines pass this very test."""
    one, other = summaries[path, False].affine, summaries[first, False].affine
    if one is None or other is None or np.allclose(one, other):
        return None
    problem = (
        f"its header differs from that of {os.path.basename(first)} by only {abs(np.subtract(one, other)).max():.2g} "
        "mm, but MONAI then refuses to load the two as channels of one image"
    )
    return CaseFinding("modalities", path, problem, _RESAMPLE, first)
