"""A case that is missing, unreadable or too small, and its file."""

import re
from collections.abc import Callable

from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText

IMAGE_SUFFIX = r"\.(?:nii(?:\.gz)?|nrrd|nhdr|mh[ad]|dcm|ima|mg[hz]|png|jpe?g|tiff?|bmp|np[yz]|svs)\b"
_FILES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""['"]([^'"\n]{{1,400}}?{IMAGE_SUFFIX})['"]""",
        rf"(?:for file:|\bFile|\bValue:|\bfrom|unable to load) ([^'\"\n:]?:?[^'\"\n:]{{1,400}}?{IMAGE_SUFFIX})(?!\.\w)",
        rf"""(?<![^\s'"`(\[])([^\s'"`(\[]{{1,400}}{IMAGE_SUFFIX})""",
        r"""(?:for file:|no access:|file type of|DICOMs in:) ['"]?([^'"\n]{1,400}?)['"]?\.?(?:$|\n|\s\s)""",
    )
]
_NOT_LOADING = r"in _?(save\w*|write\w*|imwrite|to_filename|extract\w*)\b|tarfile\.py|\b(save\w*|imwrite)\(.*\Z"


def file_in(error: ErrorText) -> str | None:
    found = (pattern.search(text) for text in (error.message, error.related) for pattern in _FILES)
    return next((each[1].replace("\\\\", "\\") for each in found if each), None)


def _naming(remedy: str) -> Callable[[ErrorText], Advice]:
    def advice(error: ErrorText) -> Advice:
        file = file_in(error)
        check = "looks at all the others" if file else "finds it"
        return Advice(f"{remedy.format(file or 'the case')} `monai-ddp cases check` {check}.", case=file)

    return advice


UNREADABLE = ErrorPattern(
    "bad_case",
    r"Cannot work out file type of|Empty file: |\b(ImageFile|HeaderData|NRRD|InvalidDicom|UnidentifiedImage)Error\b"
    r"|(is not a gzip|Not a gzipped) file|Compressed file ended before|CRC check failed|Error -\d while decompressing"
    r"|Expected \d+ bytes, got \d+ bytes|could the file be damaged|missing DICOM File Meta|cannot identify image file"
    r"|image file is truncated|Could not create IO object for reading|Unable to determine ImageIO reader"
    r"|only supports orthonormal direction cosines|no DICOMs in|dicom data: .{0,300}does not have pixel"
    r"|(affine matrix|spatial_shape) of all images should be the same",
    unless=_NOT_LOADING,
    remedy=_naming("Replace or remove {}: it cannot be read, so it may be damaged, cut short or in another format."),
)

PATTERNS = (
    ErrorPattern(
        "bad_case",
        rf"No such file or no access|(No such file or directory|cannot find the (file|path)).{{0,400}}{IMAGE_SUFFIX}"
        rf"|^FileNotFoundError.{{0,400}}{IMAGE_SUFFIX}"
        rf"|(Error\b|The file ).{{0,400}}{IMAGE_SUFFIX}\W* (does ?(not|n.t) exist|(is |was )?not found)",
        unless=_NOT_LOADING,
        remedy=_naming("Restore {}, or correct its path in the data list: the file is missing."),
    ),
    UNREADABLE,
    ErrorPattern(
        "bad_case",
        r"Permission denied: .{0,400}\.(nii|nrrd|mh[ad]|dcm)\b",
        unless=_NOT_LOADING,
        remedy=_naming("Let the user who trains read {}."),
    ),
    ErrorPattern(
        "bad_case",
        r"(The size of the proposed )?random crop ROI is larger than the image size",
        remedy=_naming("Pad with SpatialPadd before the crop, or use a smaller one: {} is smaller than the crop."),
    ),
)
