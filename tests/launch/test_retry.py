import pytest

from monai_ddp_ext.devices import Gpu, Inventory, choose
from monai_ddp_ext.devices.gpus import GIB
from monai_ddp_ext.diagnose.job.records import Ending, Outcome, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.launch import retry

MACHINE = Inventory(tuple(Gpu(n, str(n), total=24 * GIB, free=free * GIB) for n, free in enumerate((24, 8))))


@pytest.mark.parametrize(
    ("rank", "gpus", "facts", "left"),
    [
        (1, "all", {"beats": 1}, [0]),
        (1, "all", {"seconds": 40}, [0]),
        (1, "all", {"beats": 900}, None),
        (1, "all", {"seconds": 9000}, None),
        (1, "0,1", {}, None),
        (0, "all", {}, None),
    ],
    ids=["first step", "early, no heartbeats", "mid-training", "late, no heartbeats", "named", "too small by itself"],
)
def test_workers_move_only_off_a_shared_gpu_at_the_start_and_if_none_was_named(rank, gpus, facts, left):
    failure = (
        Verdict.of("gpu_out_of_memory", rank, ""),
        Outcome([WorkerRecord(rank, rank, **facts)], [Ending("failed")]),
    )
    placement = choose(MACHINE, gpus=gpus)
    crowded = retry.crowded_gpu(*failure, placement, MACHINE)
    moved = crowded and retry.elsewhere(crowded, *failure, placement)
    assert (moved and [gpu.index for gpu in moved.gpus]) == left
