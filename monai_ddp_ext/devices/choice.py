"""Choose a job's GPUs from an inventory and what the user asked for."""

import re
from collections.abc import Sequence

from monai_ddp_ext.devices.gpus import Gpu, Inventory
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

    allowed = _named(inventory, words) if named else [gpu for gpu in inventory.gpus if not gpu.is_lost]
    lost = [] if named else [gpu for gpu in inventory.gpus if gpu.is_lost]
    if lost and (count or 1) > len(allowed):
        raise UsageError(
            f"Only {len(allowed)} GPU(s) can be used: the driver has lost {', '.join(map(str, lost))}. Run nvidia-smi "
            "to see why, ask for fewer workers, or set gpus to 'cpu'."
        )
    if count and count > len(allowed):
        raise UsageError(
            f"{count} workers need {count} GPUs, but "
            + (f"gpus names {len(allowed)}." if named else f"{_available(inventory)}.")
            + f" Workers cannot share a GPU: ask for {len(allowed)}, or set gpus to 'cpu'."
        )
    unfit = [gpu for gpu in allowed if inventory.drawback(gpu)]
    if not named:
        fit = [gpu for gpu in allowed if gpu not in unfit]
        allowed, count = fit + sorted(unfit, key=lambda gpu: (gpu.is_taken, -(gpu.free or 0))), count or len(fit) or 1
    chosen, spare = allowed[:count], allowed[count or len(allowed) :]

    notes = list(inventory.notes)
    for gpu in chosen:
        if gpu.is_full:
            notes.append(f"{gpu} has only {gpu.memory}: another job has filled it. Training may run out of memory.")
        elif gpu in unfit:
            notes.append(f"Using {gpu}, although {inventory.drawback(gpu)}.")
    for gpu in [] if named else lost + spare:
        if inventory.drawback(gpu) and (workers == "auto" or gpu.index <= max(each.index for each in chosen)):
            notes.append(f"Skipping {gpu}: {inventory.drawback(gpu)}.")
    return Placement(
        len(chosen),
        tuple(chosen),
        tuple(notes),
        tuple(spare),
        named,
        by_slot=inventory.mask is None and not inventory.from_torch,
        unchecked=inventory.from_torch,
        unfit=tuple(unfit),
        mask_variable=inventory.mask_variable,
    )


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
        if first <= last and word.startswith("cuda:"):
            return [inventory.at_cuda_number(number) for number in range(first, last + 1)]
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
    verb = "are" if count > 1 else "is"
    return f"{inventory.mask_variable} is '{inventory.mask}', and counting within it there {verb} {have}"
