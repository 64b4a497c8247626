import os

import ignite.distributed
import pytest

from monai_ddp_ext.training.context import WorkerContext
from tests.ddp.running import ranks


@pytest.mark.end_to_end
@pytest.mark.parametrize("is_ours", [False, True])
@ranks(2)
def test_in_a_slurm_job_each_worker_keeps_its_local_rank_and_so_its_gpu(rank, tmp_path, is_ours):
    os.environ.update(SLURM_JOB_ID="7", SLURM_LOCALID="0", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    WorkerContext(tmp_path, "job").init_process_group() if is_ours else ignite.distributed.sync()
    assert int(os.environ["LOCAL_RANK"]) == ignite.distributed.get_local_rank() == rank * is_ours
