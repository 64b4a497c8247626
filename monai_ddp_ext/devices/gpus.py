"""GPUs as plain values, and what `CUDA_VISIBLE_DEVICES` leaves of them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

GIB = 2**30
MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
_DISPLAY_CARD = 8 * GIB  # at most


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance. `index` is what users call it; `entry` selects it in `CUDA_VISIBLE_DEVICES`."""

    index: int
    entry: str
    uuid: str = ""
    name: str = ""
    total: int | None = None  # bytes; None where the driver does not say
    free: int | None = None
    is_lost: bool = False  # it has fallen off the bus, or is closed to us
    is_taken: bool = False  # it is in exclusive mode, and another process has it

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
    mask_variable: str = MASK
    from_torch: bool = False  # NVML showed no GPU, so the numbers are torch's
    cuda_names: Callable[[], Sequence[str]] | None = field(default=None, compare=False)
    """Asks for the models in CUDA's order. None where that order is known to be this one."""

    def at_cuda_number(self, number: int) -> Gpu:
        """The GPU that torch calls `cuda:number`. CUDA counts the fastest model first, and within a model by slot."""
        names = self.cuda_names() if self.cuda_names else ()
        if number < len(names):
            alike, earlier = (
                [gpu for gpu in self.gpus if gpu.name == names[number]],
                names[:number].count(names[number]),
            )
            if earlier < len(alike):
                return alike[earlier]
        return self.gpus[number]

    def drawback(self, gpu: Gpu) -> str | None:
        """Why this GPU should be used only if the user names it. None if it is fine."""
        if gpu.is_lost:
            return "the driver has lost it, or keeps it from us (see nvidia-smi)"
        if gpu.is_taken:
            return "it is in exclusive mode, and another process has it"
        if gpu.is_full:
            return f"another job has filled it ({gpu.memory})"
        largest = max((other.total or 0 for other in self.gpus), default=0)
        if gpu.total and not gpu.is_mig and gpu.total <= min(_DISPLAY_CARD, largest / 3):
            return f"it is a small card ({gpu.name}, {gpu.total / GIB:.0f} GiB) beside larger ones"
        return None


@dataclass(frozen=True)
class Board:
    """A physical GPU, numbered as `nvidia-smi` does, with its MIG instances if it is partitioned."""

    gpu: Gpu
    instances: tuple[Gpu, ...] = ()


def visible(
    boards: Sequence[Board], env: Mapping[str, str], cuda_names: Callable[[], Sequence[str]] | None = None
) -> Inventory:
    """Apply the mask in `env` as CUDA does: in its order, up to the first entry that names no GPU."""
    mask = env.get(MASK)
    # CUDA counts the fastest model first, and NVML by slot. With mixed models a number's memory cannot be looked up.
    same_order = env.get(ORDER) == "PCI_BUS_ID" or len({board.gpu.name for board in boards}) == 1
    if mask is None:
        found = [gpu for board in boards for gpu in board.instances or (board.gpu,)]
        # CUDA gives a lost GPU no number, so those behind one are selected by UUID.
        first_lost = next((position for position, gpu in enumerate(found) if gpu.is_lost), len(found))
        found[first_lost:] = [replace(gpu, entry=gpu.uuid or gpu.entry) for gpu in found[first_lost:]]
        return Inventory(_numbered(found), cuda_names=None if same_order and first_lost == len(found) else cuda_names)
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
