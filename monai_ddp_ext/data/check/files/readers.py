"""Opening a file with the reader that MONAI's LoadImage would choose."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
from monai.data import ITKReader, NibabelReader, NrrdReader, PILReader, PydicomReader

from monai_ddp_ext.data.check.files import formats
from monai_ddp_ext.data.check.files.truncation import check_meta_image, check_series
from monai_ddp_ext.data.check.files.voxels import BLOCK

_MOST_PIXELS = 50_000_000  # A larger picture is a slide.
_MOST_ARRAY_BYTES = 1 << 30  # A larger .npy file is a whole dataset.
_itk_lock = threading.Lock()  # ITK loads its modules on first use, and has threads of its own.


class MissingPackage(Exception):
    """The argument is the name for pip."""


@dataclass
class Volume:
    """`blocks` are the voxels, first axis fastest. The first `axes` of `shape` are spatial; 0 if that is unknown."""

    shape: tuple[int, ...]
    axes: int
    affine: np.ndarray | None
    blocks: Iterator[np.ndarray]


def open_volume(path: str, file_format: str) -> Volume | None:
    """None if the file is better left unread."""
    return _OPENERS[file_format](path)


def _nifti(path: str) -> Volume:
    _require("nibabel", "nibabel")
    image = NibabelReader().read(path)
    return Volume(image.shape, min(len(image.shape), 3), image.affine, _nifti_blocks(path, image.dataobj))


def _nifti_blocks(path: str, proxy: Any) -> Iterator[np.ndarray]:
    """In place of `get_data`, which holds the volume twice and stops short of gzip's checksum."""
    from nibabel.openers import ImageOpener
    from nibabel.volumeutils import apply_read_scaling

    if proxy.dtype.names:
        raise ValueError("it holds RGB voxels, which MONAI's reader for NIfTI cannot load")
    voxels = math.prod(proxy.shape)
    with ImageOpener(path) as file:
        file.seek(proxy.offset)
        for start in range(0, voxels, BLOCK):
            size = min(BLOCK, voxels - start) * proxy.dtype.itemsize
            if len(data := file.read(size)) < size:
                raise EOFError
            yield apply_read_scaling(np.frombuffer(data, proxy.dtype), proxy.slope, proxy.inter).real
        file.read(1)


def _nrrd(path: str) -> Volume:
    if not find_spec("nrrd") and find_spec("itk"):
        return _itk(path)
    _require("nrrd", "pynrrd")
    reader = NrrdReader()
    image = reader.read(path)
    # NrrdReader needs a position, and knows no channel axis. Such files are sound for a pipeline with ITKReader.
    if not {"space directions", "space origin"} <= image.header.keys():
        return Volume(image.array.shape, min(image.array.ndim, 3), None, _blocks(image.array))
    spatial = ~np.isnan(image.header["space directions"]).any(axis=1)
    image.array = image.array.transpose(np.argsort(~spatial, kind="stable"))
    image.header |= {key: image.header[key][spatial] for key in ("space directions", "sizes")}
    return _loaded(*reader.get_data(image))


def _itk(path: str) -> Volume:
    _require("itk", "itk-io")
    if formats.suffix(path) in (".mha", ".mhd"):
        check_meta_image(path)
    with _itk_lock:
        reader = ITKReader()
        return _loaded(*reader.get_data(reader.read(path)))


def _dicom(path: str) -> Volume:
    volume = _itk(path) if find_spec("itk") or not find_spec("pydicom") else _pydicom(path)
    if os.path.isdir(path):
        check_series(path, math.prod(volume.shape[2 : volume.axes]))
    return volume


def _pydicom(path: str) -> Volume:
    reader = PydicomReader()
    try:
        return _loaded(*reader.get_data(reader.read(path)))
    except RuntimeError as error:
        if "missing" in str(error):  # pydicom has no decoder for this compression, and ITK brings its own.
            raise MissingPackage("itk-io") from error
        raise


def _picture(path: str) -> Volume | None:
    _require("PIL", "pillow")
    from PIL.Image import DecompressionBombError

    reader = PILReader()
    try:
        with reader.read(path) as picture:
            if picture.width * picture.height > _MOST_PIXELS:
                return None
            array, _ = reader.get_data(picture)
    except DecompressionBombError:
        return None
    return Volume(array.shape, 2, None, _blocks(array))


def _numpy(path: str) -> Volume | None:
    if os.path.getsize(path) > _MOST_ARRAY_BYTES:
        return None
    with open(path, "rb") as file:
        try:
            array = np.lib.format.read_array(file)  # NumpyReader reports a truncated file as a pickled one.
        except ValueError as error:
            if "allow_pickle" in str(error):
                return None
            raise
    return Volume(array.shape, 0, None, _blocks(array.T)) if array.dtype.kind in "biuf" else None


def _loaded(array: np.ndarray, meta: dict[str, Any]) -> Volume:
    return Volume(array.shape, min(len(meta["spatial_shape"]), 3), np.asarray(meta["affine"]), _blocks(array))


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = np.asarray(array).ravel(order="F")
    for start in range(0, flat.size, BLOCK):  # Until the last block `array` stays, and with it the memory of ITK.
        yield flat[start : start + BLOCK]


def _require(module: str, package: str) -> None:
    if not find_spec(module):
        raise MissingPackage(package)


_OPENERS: dict[str, Callable[[str], Volume | None]] = {
    formats.NIFTI: _nifti,
    formats.NRRD: _nrrd,
    formats.ITK: _itk,
    formats.DICOM: _dicom,
    formats.PICTURE: _picture,
    formats.NUMPY: _numpy,
}
