"""Where the workers of one node run."""

from dataclasses import dataclass, replace

from monai_ddp_ext.compat.system import why_unsupervised
from monai_ddp_ext.devices.gpus import MASK, ORDER, Gpu
from monai_ddp_ext.variables import BACKEND, DEVICE


@dataclass(frozen=True)
class Placement:
    """`gpus` holds one GPU a worker, and is empty on CPU. `notes` are lines for the log."""

    workers: int
    gpus: tuple[Gpu, ...] = ()
    notes: tuple[str, ...] = ()
    spare: tuple[Gpu, ...] = ()  # allowed, but given to no worker
    named: bool = False  # the user chose the GPUs, so we never swap them
    by_slot: bool = False  # no mask was inherited, so the numbers are nvidia-smi's
    unchecked: bool = False  # NVML showed no GPU. If torch showed none either, none is hidden from the workers
    unfit: tuple[Gpu, ...] = ()  # those that have an `Inventory.drawback`
    mask_variable: str = MASK

    @classmethod
    def cpu(cls, workers: int) -> "Placement":
        return cls(workers)

    def limit(self, workers: int) -> "Placement":
        """The same, with at most this many workers."""
        kept = max(1, min(workers, self.workers))
        return replace(self, workers=kept, gpus=self.gpus[:kept], spare=self.gpus[kept:] + self.spare)

    def without(self, gpu: Gpu) -> "Placement | None":
        """The same, with a spare GPU in place of this one, or else one worker fewer. None if no GPU would be left."""
        stand_in = tuple(spare for spare in self.spare if spare not in self.unfit)[:1]
        gpus = tuple(other for other in self.gpus if other.entry != gpu.entry) + stand_in
        spare = tuple(other for other in self.spare if other not in stand_in)
        return replace(self, workers=len(gpus), gpus=gpus, spare=spare, notes=()) if gpus else None

    def device_name(self, local_rank: int) -> str:
        return str(self.gpus[local_rank]) if self.gpus else "CPU"

    def environment(self, local_rank: int, show_spare: bool = False) -> dict[str, str]:
        """The variables that put a worker on its device."""
        if self.unchecked and not self.gpus:
            return {DEVICE: "", BACKEND: ""}
        if not self.gpus:
            return {MASK: "", DEVICE: "cpu", BACKEND: "gloo"}
        order = {ORDER: "PCI_BUS_ID"} if self.by_slot else {}
        if any(gpu.is_mig for gpu in self.gpus):
            # A process can use only one MIG instance, and NCCL takes two of them for the same GPU.
            return {**order, MASK: self.gpus[local_rank].entry, DEVICE: "own", BACKEND: "gloo"}
        # Every worker sees all of the job's GPUs: scripts count them, and NCCL needs them for direct transfers.
        shown = self.gpus + tuple(gpu for gpu in self.spare if show_spare and not gpu.is_mig)
        return {**order, self.mask_variable: ",".join(gpu.entry for gpu in shown), DEVICE: "cuda", BACKEND: "nccl"}

    def __str__(self) -> str:
        workers = f"{self.workers} worker{'s' * (self.workers > 1)}"
        if not self.gpus:
            return f"{workers} on the CPU"
        return f"{workers} on GPU{'s' * (self.workers > 1)} {', '.join(str(gpu.index) for gpu in self.gpus)}"


def within_reach(placement: Placement) -> Placement:
    """As many of its workers as this system can run: one, where they cannot be supervised."""
    return placement.limit(1) if why_unsupervised() else placement
