"""What to tell the user when no remedy is left: the memory needed, the memory free, and what to shrink."""

import re

from monai_ddp_ext.diagnose.preflight import size
from monai_ddp_ext.memory.remedies import Facts

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
# From torch's message.
_FIGURES = {
    "asked": rf"Tried to allocate {_SIZE}",
    "free": rf"{_SIZE} is free",
    "allowed": rf"{_SIZE} allowed",
    "allocated": rf"{_SIZE} is allocated by PyTorch",
    "unused": rf"{_SIZE} is reserved by PyTorch but unallocated",
}


def gpu_figures(message: str) -> str:
    """Empty for an error that does not come from torch's allocator, such as cuBLAS's."""
    found = {name: re.search(pattern, message) for name, pattern in _FIGURES.items()}
    of = {name: int(float(match[1]) * _UNITS[match[2]]) for name, match in found.items() if match}
    if not of.keys() >= {"asked", "free", "allocated"}:
        return ""
    needed, had = of["allocated"] + of["asked"], of["allocated"] + of.get("unused", 0) + of["free"]
    had = min(had, of.get("allowed", had))
    pieces = ", but not in one piece" * (needed <= had)
    return f"It needed at least {size(needed)} of GPU memory, and {size(had)} was free for it{pieces}."


def what_to_shrink(facts: Facts, may_split: bool) -> str:
    """Empty if the error did not come from a trainer."""
    if facts.phase == "validate":
        if facts.is_sliding:
            return "Lower the roi_size of the validation's inferer, or use a GPU with more memory."
        return "Validate with a SlidingWindowInferer, which takes a part of the image at a time."
    if facts.phase != "train":
        return ""
    advice = "Lower the patch size, turn on mixed precision (amp), or use a smaller network."
    if facts.samples > 1 and not may_split:
        return (
            f"{advice} Or set memory to split (--memory split, or ddp_ext.memory in MONAI Label), which takes the "
            f"{facts.samples} samples of a batch in parts."
        )
    return advice
