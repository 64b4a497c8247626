"""An algo's settings: the options that all integrations share, and `gpus`."""

from collections.abc import Mapping
from typing import Any

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import LABEL_ONLY, Options, clean, parse_options, suggest

PREFIX = "ddp_ext."
_NAMES = ("gpus", *(name for name in Options.model_fields if name not in (*LABEL_ONLY, "checkpoint_every")))


def parse_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings that were given, checked and in one spelling, as plain values that JSON and YAML can hold."""
    named = {clean(key): value for key, value in values.items() if value is not None}
    for name in named:
        if name == "checkpoint_every":
            raise UsageError(f"'{prefix}{name}' does not apply to Auto3DSeg, whose templates save for themselves.")
        if name not in (*_NAMES, *LABEL_ONLY):
            known = ", ".join(prefix + setting for setting in _NAMES)
            raise UsageError(f"'{prefix}{name}' is not a setting.{suggest(name, _NAMES, prefix)} Settings: {known}.")
    gpus = {"gpus": str(named.pop("gpus"))} if "gpus" in named else {}
    options = parse_options(named, prefix)
    if options.memory == "split":
        raise UsageError(f"{prefix}memory cannot be 'split' in Auto3DSeg, whose templates have no trainer. Use auto.")
    return gpus | options.model_dump(exclude_unset=True)


def split_params(train_params: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our settings among the training parameters, and what is left for the template."""
    ours, theirs = {}, {}
    for key, value in (train_params or {}).items():
        if clean(key).startswith(PREFIX):
            ours[clean(key).removeprefix(PREFIX)] = value
        else:
            theirs[key] = value
    return parse_settings(ours, PREFIX), theirs
