"""Code that was written for another version of MONAI, torch or NumPy."""

import re
from dataclasses import replace

from monai_ddp_ext.diagnose import monai_names, monai_removals
from monai_ddp_ext.diagnose.logs.patterns import config
from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText

_LIBRARY = (
    r"(?:monai|monailabel|torch|torchvision|ignite|numpy|mlflow|scipy|skimage|nibabel|pydicom|pydantic|PIL"
    r"|typing_extensions)"
)
_NO_NAME = (
    rf"cannot import name \W?(\w+)\W? from \W?({_LIBRARY})\b|module \W?({_LIBRARY})[\w.]*\W? has no attribute \W?(\w+)"
)
_REMOVED = "|".join(monai_removals.NAMES)
_OTHER_RELEASE = (
    "The code was written for another release of {0}. Install the one that it asks for, or update the code."
)


def _name(error: ErrorText) -> Advice:
    if removed := re.search(rf"\b({_REMOVED})\b", error.message):
        return Advice(monai_removals.NAMES[removed[1]].advice(removed[1]))
    found = re.search(_NO_NAME, error.message, re.IGNORECASE)
    name, library = (found[1] or found[4], found[2] or found[3]) if found else ("", "the library")
    if library != "monai":
        return Advice(_OTHER_RELEASE.format(library))
    if module := monai_names.module_of(name):
        return Advice(f"The MONAI installed here has {name} in {module}. Import it from there, or upgrade MONAI.")
    return Advice(_OTHER_RELEASE.format("MONAI") + monai_names.suggest_name(name))


def _argument(error: ErrorText) -> Advice:
    found = re.search(config.WRONG_ARGUMENT, error.message, re.IGNORECASE)
    argument = found[1] if found else ""
    owner = config.callee(error) or next(filter(monai_names.module_of, re.findall(r"\b[A-Z]\w+", error.message)), None)
    is_monais = bool(owner and monai_names.module_of(owner))
    if (removal := monai_removals.ARGUMENTS.get(argument)) and (owner is None or removal.applies_to(owner)):
        return Advice(removal.advice(f"the argument {argument}"))
    if config.of_component(error):
        return replace(config.check_arguments(error), cause="config_error")
    if is_monais and owner:
        near = monai_names.suggest_argument(owner, argument)
        return Advice(f"This MONAI's {owner} has no argument {argument}.{near} {_OTHER_RELEASE.format('MONAI')}")
    if argument in ("verbose", "weights_only", "device_id") and (owner is None or "LR" in owner or "load" in owner):
        return Advice(f"Leave out {argument}: the code was written for another release of torch.")
    return Advice(cause="exception")


PATTERNS = (
    ErrorPattern(
        "version_mismatch",
        rf"(cannot import name|has no attribute|Cannot locate class or function path:|NameError\W+name) \W?([\w.]+\.)?"
        rf"(?-i:{_REMOVED})\b|{_NO_NAME}",
        remedy=_name,
    ),
    ErrorPattern("version_mismatch", rf"((?<!\S)\S+\(\) )?{config.WRONG_ARGUMENT}", remedy=_argument),
    ErrorPattern(
        "version_mismatch",
        r"missing \d required positional arguments?: \W?(img_size|spatial_dims)\b"
        r"|SwinUNETR.{0,20} got multiple values for argument",
        remedy="The code was written for another release of MONAI. spatial_dims replaced dimensions. SwinUNETR "
        "needs img_size before MONAI 1.5, and refuses it from then on.",
    ),
    ErrorPattern(
        "version_mismatch",
        r"^KeyError\W+\w+_meta_dict\b",
        remedy="Since MONAI 1.3, LoadImaged adds no *_meta_dict keys: the metadata is in the tensor, as in "
        "data['image'].meta. Read it there, or pass image_only=False.",
    ),
    ErrorPattern(
        "version_mismatch",
        r"\bDeprecatedError\b|was removed in version \d|ExpiredDeprecationError"
        r"|^(Value|Type|Runtime)Error\b.{0,100} is deprecated, please use",
        remedy="Use the replacement that the message names, or install the release that the code was written for.",
    ),
    ErrorPattern(
        "version_mismatch",
        rf"No module named \W?(?!monai\.deploy|torch\.utils\.tensorboard){_LIBRARY}\.\w(?!.*is not a package)",
        remedy="The library is installed, but this release has no such module. Install the release that the code or "
        "the saved file was made with, or update the import.",
    ),
    ErrorPattern(
        "version_mismatch",
        r"compiled using NumPy 1\.x cannot be run|numpy\.dtype size changed|_ARRAY_API not found"
        r"|numpy\.core\.multiarray failed to import|^RuntimeError: Numpy is not available"
        r"|was removed (in|from the ndarray class in) (the )?NumPy 2"
        r"|Python integer 4294967296 out of bounds for uint32",
        remedy="A package is older than NumPy 2. Upgrade it (MONAI to 1.5 or later), or run: pip install 'numpy<2'",
    ),
    ErrorPattern(
        "version_mismatch",
        r"FileFinder\W? object has no attribute \W?find_module",
        remedy="This MONAI is older than Python 3.12. Run: pip install -U monai",
    ),
    ErrorPattern(
        "version_mismatch",
        r"operator torchvision::\w+ does not exist|^(Import|OS)Error.{0,400}undefined symbol"
        r"|PyTorch and torchvision (were compiled with different|versions are incompatible)",
        remedy="A compiled package was built for another torch. Install torch, torchvision and any extensions "
        "together; `monai-ddp doctor` shows whether they fit.",
    ),
)
