"""Choose a job's GPUs from an inventory and what the user asked for."""

import re
from collections.abc import Sequence

from monai_ddp_ext.devices.gpus import MASK, Gpu, Inventory
from monai_ddp_ext.devices.placement import Placement
from monai_ddp_ext.errors import UsageError

GpuRequest = str | int | Sequence[str | int] | None

MAX_WORKERS = 256


def choose(
    inventory: Inventory, *, gpus: GpuRequest = "all", workers: int | str = "auto", multi_gpu: bool = True
) -> Placement:
    """Place one worker on each GPU. `gpus` and `multi_gpu` narrow the inventory, and `workers` counts within that."""
    count, words = _worker_count(workers), _words(gpus)
    if not multi_gpu:
        count = 1
    named = words not in ([], ["all"], ["auto"])
    if words == ["cpu"] or not (named or inventory.gpus):
        return Placement(count or 1, notes=inventory.notes, unchecked=not named)

    allowed = _named(inventory, words) if named else list(inventory.gpus)
    if count and count > len(allowed):
        raise UsageError(
            f"{count} workers need {count} GPUs, but "
            + (f"gpus names {len(allowed)}." if named else f"{_available(inventory)}.")
            + f" Workers cannot share a GPU: ask for {len(allowed)}, or set gpus to 'cpu'."
        )
    if not named:
        roomy = [gpu for gpu in allowed if not gpu.is_full]
        full = sorted((gpu for gpu in allowed if gpu.is_full), key=lambda gpu: -(gpu.free or 0))
        allowed, count = roomy + full, count or len(roomy) or 1
    chosen, spare = allowed[:count], allowed[count or len(allowed) :]

    notes = list(inventory.notes)
    for gpu in chosen:
        if gpu.is_full:
            notes.append(f"{gpu} has only {gpu.memory}: another job has filled it. Training may run out of memory.")
    for gpu in spare:
        if gpu.is_full and not named and (workers == "auto" or gpu.index < len(chosen)):
            notes.append(f"Skipping {gpu}: another job has filled it ({gpu.memory}).")
    return Placement(len(chosen), tuple(chosen), tuple(notes), tuple(spare), named, by_slot=inventory.mask is None)


def _worker_count(workers: int | str) -> int | None:
    text = str(workers).strip().lower()
    if text == "auto":
        return None
    if not re.fullmatch(r"[0-9]{1,3}", text) or not 1 <= int(text) <= MAX_WORKERS:
        raise UsageError(f"workers cannot be '{workers}'. Use auto or a whole number from 1 to {MAX_WORKERS}.")
    return int(text)


def _words(gpus: GpuRequest) -> list[str]:
    """Split at anything that people put between GPUs, the brackets and quotes of a printed list included."""
    text = "" if gpus is None else str(gpus)
    return re.findall(r"""[^\s,;\[\]()"']+""", text.lower())


def _named(inventory: Inventory, words: Sequence[str]) -> list[Gpu]:
    found: list[Gpu] = []
    for word in words:
        for gpu in _matching(inventory, word):
            if gpu in found:
                raise UsageError(f"gpus names {gpu} twice. Workers cannot share a GPU: name each once.")
            found.append(gpu)
    return found


def _matching(inventory: Inventory, word: str) -> Sequence[Gpu]:
    if numbers := re.fullmatch(r"(?:cuda:|gpu:?)?([0-9]{1,6})(?:-([0-9]{1,6}))?", word):
        first, last = int(numbers[1]), int(numbers[2] or numbers[1])
        if last >= len(inventory.gpus):
            remedy = "Name one of those, or use 'all'." if inventory.gpus else "Use 'all' to train on the CPU."
            raise UsageError(f"GPU {last} does not exist: {_available(inventory)}. {remedy}")
        if first <= last:
            return inventory.gpus[first : last + 1]
    elif word.startswith(("gpu-", "mig-")):
        matches = [gpu for gpu in inventory.gpus if gpu.uuid.lower().startswith(word) or gpu.entry.lower() == word]
        if len(matches) == 1:
            return matches
        problem = "fits several GPUs" if matches else f"does not exist: {_available(inventory)}"
        raise UsageError(f"GPU '{word}' {problem}. `nvidia-smi -L` lists the UUIDs.")
    raise UsageError(f"gpus cannot hold '{word}'. Use 'all', 'cpu', numbers such as '0,1', or UUIDs.")


def _available(inventory: Inventory) -> str:
    count = len(inventory.gpus)
    have = {0: "no GPU", 1: "only GPU 0"}.get(count, f"GPUs 0 to {count - 1}")
    if inventory.mask is None:
        return f"this machine has {have}"
    return f"{MASK} is '{inventory.mask}', and counting within it there {'are' if count > 1 else 'is'} {have}"
