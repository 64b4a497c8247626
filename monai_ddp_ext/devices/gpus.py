"""GPUs as plain values, and what `CUDA_VISIBLE_DEVICES` leaves of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

GIB = 2**30
MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance. `index` is what users call it; `entry` selects it in `CUDA_VISIBLE_DEVICES`."""

    index: int
    entry: str
    uuid: str = ""
    name: str = ""
    total: int | None = None  # bytes; None where the driver does not say
    free: int | None = None

    @property
    def is_mig(self) -> bool:
        return self.entry.startswith("MIG-")

    @property
    def is_full(self) -> bool:
        """Too little is left for a CUDA context and a 3D network."""
        return self.is_shared and (self.free or 0) < max(1.5 * GIB, 0.15 * (self.total or 0))

    @property
    def is_shared(self) -> bool:
        """Another job holds more of it than a desktop or the driver would."""
        if self.total is None or self.free is None:
            return False
        return self.total - self.free > max(GIB, 0.05 * self.total)

    @property
    def memory(self) -> str:
        if self.total is None or self.free is None:
            return "an unknown amount of memory free"
        return f"{self.free / GIB:.1f} of {self.total / GIB:.0f} GiB free"

    def __str__(self) -> str:
        return f"GPU {self.index}"


@dataclass(frozen=True)
class Inventory:
    """The GPUs that this process may use. `mask` is the inherited `CUDA_VISIBLE_DEVICES`, if there is one."""

    gpus: tuple[Gpu, ...] = ()
    mask: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Board:
    """A physical GPU, numbered as `nvidia-smi` does, with its MIG instances if it is partitioned."""

    gpu: Gpu
    instances: tuple[Gpu, ...] = ()


def visible(boards: Sequence[Board], env: Mapping[str, str]) -> Inventory:
    """Apply the mask in `env` as CUDA does: in its order, up to the first entry that names no GPU."""
    mask = env.get(MASK)
    if mask is None:
        found = [gpu for board in boards for gpu in board.instances or (board.gpu,)]
        return Inventory(_numbered(found))
    # CUDA counts the fastest model first, and NVML by slot. With mixed models a number's memory cannot be looked up.
    same_order = env.get(ORDER) == "PCI_BUS_ID" or len({board.gpu.name for board in boards}) == 1
    found, notes = [], []
    for entry in (part.strip() for part in mask.split(",")):
        gpu = _find(entry, boards, same_order)
        if gpu is None:
            if boards and entry not in ("", "-1"):
                notes.append(f"{MASK} is '{mask}', but '{entry}' names no GPU here; CUDA ignores it and what follows.")
            break
        if any(gpu.entry == other.entry or (gpu.uuid and gpu.uuid == other.uuid) for other in found):
            return Inventory((), mask, (f"{MASK} is '{mask}', which names a GPU twice; CUDA then sees none.",))
        found.append(gpu)
    return Inventory(_numbered(found), mask, tuple(notes))


def _numbered(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(replace(gpu, index=index) for index, gpu in enumerate(gpus))


def _find(entry: str, boards: Sequence[Board], same_order: bool) -> Gpu | None:
    if number := re.match(r"\+?(\d{1,9})", entry):
        if int(number[1]) >= len(boards):
            return None
        board = boards[int(number[1])]
        if board.instances:
            return board.instances[0]
        return board.gpu if same_order else Gpu(board.gpu.index, board.gpu.entry)
    if older_mig := re.fullmatch(r"MIG-(GPU-[^/]+)/\d+/\d+", entry):
        return Gpu(0, entry) if any(board.gpu.uuid.startswith(older_mig[1]) for board in boards) else None
    everything = [gpu for board in boards for gpu in (board.gpu, *board.instances)]
    matches = [gpu for gpu in everything if len(entry) > len("GPU-") and gpu.uuid.startswith(entry)]
    return replace(matches[0], entry=entry) if len(matches) == 1 else None
