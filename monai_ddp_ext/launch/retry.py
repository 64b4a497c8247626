"""Whether a failed attempt is worth another, and on which devices."""

from monai_ddp_ext.devices import Gpu, Inventory, Placement
from monai_ddp_ext.diagnose.job.records import Outcome
from monai_ddp_ext.diagnose.job.root_cause import Verdict

# An attempt counts as starting for this many heartbeats or, if it sends none, seconds.
_FIRST_HEARTBEATS, _FIRST_SECONDS = 10, 600
GPU_SLACK = 2**28  # bytes by which a desktop's use of a GPU varies


def crowded_gpu(verdict: Verdict, outcome: Outcome, placement: Placement, now: Inventory) -> Gpu | None:
    """This node's GPU that ran out of memory, if another job holds part of it now that ours is gone."""
    record = outcome.record(verdict.rank)
    if verdict.cause != "gpu_out_of_memory" or not placement.gpus or record is None or record.node != outcome.node:
        return None
    entry = placement.gpus[record.local_rank].entry
    return next((gpu for gpu in now.gpus if gpu.entry == entry and gpu.is_shared), None)


def elsewhere(gpu: Gpu, verdict: Verdict, outcome: Outcome, placement: Placement) -> Placement | None:
    """Where to try again without a crowded GPU. Later in a training, fewer workers would change what is learned."""
    record = outcome.record(verdict.rank)
    if record is None or placement.named or len(outcome.endings) > 1:
        return None
    is_starting = record.beats <= _FIRST_HEARTBEATS if record.beats else (record.seconds or 0) <= _FIRST_SECONDS
    return placement.without(gpu) if is_starting else None


def still_held(placement: Placement, now: Inventory) -> list[Gpu]:
    """The job's GPUs that have less memory free than when it began. The driver frees a dead worker's in seconds."""
    before = {gpu.entry: gpu.free for gpu in placement.gpus if gpu.free is not None}
    known = [gpu for gpu in now.gpus if gpu.entry in before and gpu.free is not None]
    return [gpu for gpu in known if (gpu.free or 0) < before[gpu.entry] - GPU_SLACK]


def advice(gpu: Gpu, now: Inventory) -> str:
    others = ",".join(str(other.index) for other in now.gpus if not other.is_shared)
    remedy = f'Train on the others with "gpus": "{others}" (or --gpus {others}), or free it.' if others else "Free it."
    return f"Another job uses {gpu}, which has {gpu.memory} without this one. {remedy}"
