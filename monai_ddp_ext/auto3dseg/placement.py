"""Where an algo trains, given Auto3DSeg's `device_setting` and our settings."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_ddp_ext.devices import Gpu, Inventory, Placement, choose
from monai_ddp_ext.devices.gpus import MASK
from monai_ddp_ext.errors import UsageError


def merged(current: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`current` updated with `given`. Unlike MONAI, this keeps an `n_devices` that was given."""
    setting = {**current, **given}
    entries = _entries(setting)
    if MASK in given and "n_devices" not in given:
        setting["n_devices"] = len(entries)
    return {**setting, MASK: ",".join(entries)}


def place(found: Inventory, setting: Mapping[str, Any], gpus: str | None, workers: int | str) -> Placement:
    _refuse_other_launchers(setting)
    count, entries = _number(setting, "n_devices"), _entries(setting)
    # An algo that was generated on a machine without GPUs has an empty list and a count of 0.
    hidden = entries == ["-1"] or (not entries and count > 0)
    if not found.gpus or (hidden and gpus is None):
        request = gpus if not found.gpus else "cpu"
        placement = choose(found, gpus=request, workers=max(count, 1) if workers == "auto" else workers)
        if entries and not hidden:
            note = f"The device setting names GPU {', '.join(entries)}, but none is visible here: using {placement}."
            return replace(placement, notes=(*placement.notes, note))
        return placement

    allowed = _allowed(found, entries) if entries and not hidden else list(found.gpus)
    request = None if set(allowed) == set(found.gpus) else ",".join(str(gpu.index) for gpu in allowed)
    if gpus is not None and (own := choose(found, gpus=gpus)) and (own.named or not own.gpus):
        if outside := [gpu for gpu in own.gpus if gpu not in allowed]:
            raise UsageError(
                f"gpus is '{gpus}', but the device setting ({MASK} '{setting[MASK]}') leaves out {outside[0]}. "
                "Choose GPUs with only one of the two."
            )
        request = gpus
    placement = choose(found, gpus=request, workers=workers)
    return placement.limit(count) if workers == "auto" and 0 < count < len(allowed) else placement


def _allowed(found: Inventory, entries: list[str]) -> list[Gpu]:
    """The GPUs named. AutoRunner copies the inherited mask's entries; an algo's default has indices into the mask."""
    by_entry = {gpu.entry: gpu for gpu in found.gpus}
    if found.mask is not None and entries == re.findall(r"[^\s,]+", found.mask):
        return list(found.gpus)
    if found.mask is None:
        entries = [f"cuda:{entry}" if entry.isdecimal() else entry for entry in entries]
    elif all(entry in by_entry for entry in entries):
        entries = [str(by_entry[entry].index) for entry in entries]
    try:
        return list(choose(found, gpus=entries).gpus)
    except UsageError as refusal:
        given = ",".join(entries).replace("cuda:", "")
        raise UsageError(f"The device setting has {MASK} '{given}'. {refusal}") from None


def _entries(setting: Mapping[str, Any]) -> list[str]:
    return re.findall(r"""[^\s,;\[\]()"']+""", str(setting.get(MASK, "")).replace("None", "").replace("cuda:", ""))


def _number(setting: Mapping[str, Any], key: str) -> int:
    text = str(setting.get(key) or 0).strip()
    if not text.isdecimal():
        raise UsageError(f"The device setting {key} cannot be '{text}'. Use a whole number.")
    return int(text)


def _refuse_other_launchers(setting: Mapping[str, Any]) -> None:
    if (nodes := _number(setting, "NUM_NODES")) > 1:
        raise UsageError(
            f"NUM_NODES is {nodes}, but supervised Auto3DSeg algos train on one node. Set NUM_NODES to 1; "
            "to use several nodes, train other algos or folds on each."
        )
    prefix = str(setting.get("CMD_PREFIX") or "None")
    program, *flags = shlex.split(prefix) or ["None"]
    is_ours = program in ("None", "python", "python3") or _folder(program) == _folder(sys.executable)
    if Path(program).name != "torchrun" and not (is_ours and set(flags) <= {"-u"}):
        raise UsageError(
            f"CMD_PREFIX is '{prefix}', but the supervisor starts the workers itself, with {sys.executable}. "
            "Remove CMD_PREFIX, and start Auto3DSeg itself with that command."
        )


def _folder(program: str) -> Path:
    return Path(shutil.which(program) or program).absolute().parent
