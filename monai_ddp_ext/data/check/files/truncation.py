"""Truncated files that ITK reads with no error: it fills up a MetaImage, and leaves a DICOM slice out."""

import math
import os
import re
from collections import Counter

from monai_ddp_ext.data.check.files.formats import visible_names

_HEADER_BYTES = 1 << 16
_ELEMENT_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8, "FLOAT": 4, "DOUBLE": 8}
_SOP_CLASS = re.compile(rb"\x02\x00\x02\x00UI..([\d.]+)", re.DOTALL)  # the tag (0002,0002)


class IncompleteSeries(Exception):
    """The argument says what is wrong."""


def check_meta_image(path: str) -> None:
    """Raise EOFError if there is less data than the header announces."""
    with open(path, "rb") as file:
        header = re.match(rb".*?^ElementDataFile *=[^\n]*\n?", file.read(_HEADER_BYTES), re.DOTALL | re.MULTILINE)
    if not header:
        return
    fields = dict(re.findall(r"(\w+) *= *(.*\S)", header[0].decode(errors="surrogateescape")))
    if fields["ElementDataFile"].upper() == "LOCAL":
        present = os.path.getsize(path) - header.end()
    elif os.path.isfile(data := os.path.join(os.path.dirname(path), fields["ElementDataFile"])):
        present = os.path.getsize(data)
    else:
        return  # A list or pattern of files.
    if fields.get("CompressedData", "").lower() == "true":
        announced = int(fields.get("CompressedDataSize", 0))
    else:
        element = _ELEMENT_BYTES.get(re.sub("^MET_U?", "", fields["ElementType"]), 1)
        announced = element * math.prod(
            map(int, [*fields["DimSize"].split(), fields.get("ElementNumberOfChannels", 1)])
        )
    if present < announced:
        raise EOFError


def check_series(folder: str, slices_read: int) -> None:
    """A structure set or report beside the slices is of another SOP class, and does not count."""
    paths = [path for name in visible_names(folder) if os.path.isfile(path := os.path.join(folder, name))]
    classes = {path: _sop_class(path) for path in paths}
    usual = next((found for found, _ in Counter(classes.values()).most_common() if found), None)
    slices = [path for path, found in classes.items() if (found == usual if found else _was_slice(path))]
    if len(slices) > slices_read:
        smallest = os.path.basename(min(slices, key=os.path.getsize))
        raise IncompleteSeries(
            f"only {slices_read} of its {len(slices)} slices are read as one volume: a file is damaged "
            f"(the smallest is {smallest}), or the folder holds more than one series"
        )


def _sop_class(path: str) -> bytes | None:
    with open(path, "rb") as file:
        match = _SOP_CLASS.search(file.read(512))
    return match[1] if match else None


def _was_slice(path: str) -> bool:
    return path.lower().endswith(".dcm") or not os.path.getsize(path)
