"""Any other error in one of MONAI's transforms, with the transform and its key."""

import re
from dataclasses import replace

from monai_ddp_ext.diagnose.logs.patterns.cases import file_in
from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText

_NAME = re.compile(
    r"(?:applying transform <?(?:function |bound method )?(?:[\w<>]+\.)*?(?=[A-Z]|\w+ (?:object|at) )"
    r"|of transform \W?|Transform input info -- )(\w+)"
)
_KEY = re.compile(r"""Key \W?([\w.-]+)\W? (?:of transform|was missing)|Key was missing \((\w+)|KeyError: '(\w+)'""")
_APPLYING = re.compile(r"monai[/\\]+transforms[/\\].* in (_?apply_transform|__call__)\b")
_READING = re.compile(r"monai[/\\]+data[/\\]+(image|wsi)_reader\.py")
_MISSING_KEY = r"(Key \S+ (of transform \S+ )?)?was missing .{0,60}allow_missing_keys"
_NO_CHANNEL = r"Metadata not available and channel_dim|Unknown original_channel_dim|meta_dict not available"
_DIMENSIONS = (
    r"Sequence must have length \d|axcodes must match data_array|Unsupported spatial_dims: \d|theta must be Nx"
    r"|len\(spatial_size\) must be greater or equal"
)
_NO_FOREGROUND = r"No sampling location available"
_REMEDIES = {
    _MISSING_KEY: "Give every case that key, under the name that the transform has in `keys`, or pass "
    "allow_missing_keys=True.",
    _NO_CHANNEL: "MONAI cannot tell which axis holds the channels. Load with LoadImaged, or give EnsureChannelFirstd a "
    "channel_dim, such as 'no_channel'.",
    _DIMENSIONS: "The case has more or fewer dimensions than the transform's arguments. Put EnsureChannelFirstd after "
    "LoadImaged, once, and look for 2D or 4D files with `monai-ddp cases check`.",
    _NO_FOREGROUND: "The label has no voxel of the classes to crop around. Look for empty labels with `monai-ddp cases "
    "check`, and at image_threshold.",
}
_COMPARE = (
    "Compare the failing case with one that works, and with what the transform expects: `monai-ddp cases check` shows "
    "how the cases differ."
)


def name_in(error: ErrorText) -> str | None:
    """The innermost transform that the errors name."""
    return next((name for name in _NAME.findall(error.whole) if name != "Compose"), None)


def is_in_transform(error: ErrorText) -> bool:
    return bool(_APPLYING.search(error.frames) or re.search(r"applying transform \S", error.related))


def is_loading(error: ErrorText) -> bool:
    """Whether a file could not be read. A wrong key or argument fails in the same transform."""
    reading = _READING.search(error.frames) or (name_in(error) or "").startswith("LoadImage")
    return bool(reading) and not re.match(r"(Key|Type|Attribute|Name)Error", error.message)


def advice(error: ErrorText) -> Advice:
    name, key, file = name_in(error), _KEY.search(error.message), file_in(replace(error, message=""))
    at = (f" on the key '{key[key.lastindex or 0]}'" if key else "") + (f" of {file}" if file else "")
    remedy = next((text for regex, text in _REMEDIES.items() if re.search(regex, error.message)), _COMPARE)
    if "applying transform" in error.message:
        remedy = f"Its own error stands higher up, in the first traceback of the chain. {remedy}"
    return Advice(f"{name or 'A transform'} failed{at}. {remedy}" if name or at else remedy, case=file)


ANY_ERROR = ErrorPattern(
    "transform_failed",
    "|".join(_REMEDIES),
    unless=r"monai[/\\]+(inferers|networks[/\\]+(nets|blocks))[/\\]",
    remedy=advice,
)
PATTERNS = (ANY_ERROR,)
