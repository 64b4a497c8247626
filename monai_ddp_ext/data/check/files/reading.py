"""From a file to its summary, or to the reason why it has none."""

import math
import re
import zlib
from gzip import BadGzipFile

import numpy as np

from monai_ddp_ext.data.check.files import formats
from monai_ddp_ext.data.check.files.readers import MissingPackage, Volume, open_volume
from monai_ddp_ext.data.check.files.summary import FileSummary
from monai_ddp_ext.data.check.files.truncation import IncompleteSeries
from monai_ddp_ext.data.check.files.voxels import summarise_image, summarise_label

# How the readers say that a file ends early.
_TRUNCATED = re.compile(
    r"truncated|not read completely|size of the data does not|failed to read all|length of the pixel data"
)


def read_file(path: str, file_format: str, is_label: bool) -> FileSummary:
    """Raises OSError or MemoryError where the machine is at fault, and a later try may succeed."""
    try:
        volume = open_volume(path, file_format)
        return _summary(path, volume, is_label) if volume else FileSummary()
    except MissingPackage as missing:
        return FileSummary(package=str(missing))
    except IncompleteSeries as incomplete:
        return FileSummary(damage=str(incomplete))
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
            raise
        return FileSummary(damage=_damage(error))


def _summary(path: str, volume: Volume, is_label: bool) -> FileSummary:
    summary = FileSummary(voxels=math.prod(volume.shape))
    if volume.axes:
        if not summary.voxels:
            raise ValueError("it has no voxels")
        summary.shape = list(map(int, volume.shape[: volume.axes]))
        summary.channels = summary.voxels // math.prod(summary.shape)
        if summary.shape[2:] == [1]:  # One slice is a 2D image, whichever format holds it.
            summary.shape.pop()
    if volume.affine is not None:
        if not np.isfinite(volume.affine).all():
            raise ValueError("the spacing or position in its header is not a number")
        affine, axes = np.eye(4), min(len(volume.affine) - 1, 3)
        affine[:axes, :axes], affine[:axes, 3] = volume.affine[:axes, :axes], volume.affine[:axes, -1]
        summary.affine = affine.tolist()

    # An array may hold coordinates or many cases. Colours and JPEG's noise are no class numbers.
    is_colour = volume.affine is None and summary.channels > 1
    is_mask = is_label and volume.axes and not is_colour and formats.suffix(path) not in (".jpg", ".jpeg")
    with np.errstate(all="ignore"):
        (summarise_label if is_mask else summarise_image)(summary, volume.blocks)
    if not volume.axes:
        summary.digest = ""
    return summary


def _damage(error: Exception) -> str:
    text = (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")[:300]
    if isinstance(error, EOFError) or _TRUNCATED.search(str(error).lower()):
        return "the file ends early, as after an interrupted copy"
    if isinstance(error, zlib.error | BadGzipFile):
        return f"the file's compressed data is damaged ({text})"
    return f"the file cannot be read as an image ({text})"
