"""Summing up a file's voxels, a block at a time."""

import hashlib
import math
from collections.abc import Iterable
from itertools import count

import numpy as np

from monai_ddp_ext.data.check.files.summary import FileSummary

BLOCK = 1 << 19
MOST_VALUES = 1000
_SAMPLE = 1 << 20  # A larger image is told from others by this many voxels, spread evenly.


def summarise_image(summary: FileSummary, blocks: Iterable[np.ndarray]) -> None:
    # A step that shared a factor with the size could stay on the image's empty border.
    step = next(n for n in count(max(summary.voxels // _SAMPLE, 1)) if math.gcd(n, summary.voxels) == 1)
    digest, done = hashlib.sha256(str(summary.voxels).encode()), 0
    extremes: set[float] = set()
    for block in blocks:
        _count_non_finite(summary, block)
        sample = block[-done % step :: step].astype(np.float32)
        digest.update(sample.data)
        if sample.size and len(extremes) < 2:
            extremes |= {sample.min(), sample.max()}
        done += block.size
    summary.digest = digest.hexdigest()[:32] if len(extremes) > 1 and summary.nan < summary.voxels else ""


def summarise_label(summary: FileSummary, blocks: Iterable[np.ndarray]) -> None:
    values: set[int] = set()
    for block in blocks:
        _count_non_finite(summary, block)
        if len(values) > MOST_VALUES:
            continue
        # A mask is long runs of one value, so only the start of each run has to be sorted.
        found = np.unique(np.append(block[1:][block[1:] != block[:-1]], block[0]))
        if found.dtype.kind == "f":
            found = found[np.isfinite(found)]
            fractions = found[found != np.rint(found)]
            if fractions.size and summary.fraction is None:
                summary.fraction = float(str(fractions[fractions.size // 2]))  # 0.3, and not 0.30000001
            found = found[found == np.rint(found)]
        values.update(map(int, found.tolist()))
    summary.values, summary.many_values = sorted(values)[-MOST_VALUES:], len(values) > MOST_VALUES


def _count_non_finite(summary: FileSummary, block: np.ndarray) -> None:
    if block.dtype.kind == "f" and not np.isfinite(block).all():
        summary.nan += int(np.isnan(block).sum())
        summary.infinite += int(np.isinf(block).sum())
