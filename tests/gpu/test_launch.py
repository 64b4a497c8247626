"""Placement, NCCL and hangs on real GPUs."""

import subprocess
import sys

import pytest

from monai_ddp_ext.devices import choose, inventory
from monai_ddp_ext.launch import Job, supervise
from tests.launch.conftest import write_script

GPUS = inventory().gpus
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")
needs_two = pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
JOIN = """
    import torch, torch.distributed as dist
    from monai_ddp_ext.launch import join_group
    device = join_group()
"""


def run(folder, body, workers, **settings):
    placement = choose(inventory(), gpus=[gpu.index for gpu in reversed(GPUS[-workers:])])
    return supervise(Job([str(write_script(folder, body))], placement, folder, cwd=folder, **settings))


def test_the_inventory_agrees_with_cuda():
    code = "import torch; print(torch.cuda.device_count())"
    assert int(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout) == len(GPUS)


def test_workers_reduce_on_the_gpus_that_they_were_given(tmp_path):
    workers = min(2, len(GPUS))
    body = """
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()
    open(f"uuid_{rank}", "w").write(str(torch.cuda.get_device_properties(device).uuid))
    dist.destroy_process_group()
    """
    run(tmp_path, JOIN + body, workers).raise_unless_finished()
    assert all((tmp_path / f"uuid_{rank}").read_text() in GPUS[-1 - rank].uuid for rank in range(workers))


@needs_two
def test_an_unmodified_script_leaves_no_context_on_gpu_0(tmp_path):
    body = """
        import threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if rank == 0: torch.save(torch.ones(1).cuda(), "weights.pt")
        dist.barrier()
        assert torch.load("weights.pt").device.index == rank
        thread = threading.Thread(target=lambda: torch.ones(1, device="cuda"))
        thread.start()
        thread.join()
        assert [torch._C._cuda_hasPrimaryContext(index) for index in range(2)] == [rank == 0, rank == 1]
    """
    run(tmp_path, body, 2).raise_unless_finished()


@needs_two
def test_a_rank_that_waits_on_nccl_is_not_taken_for_working(tmp_path):
    body = """
    total = torch.ones(1, device=device)
    for step in range(3):
        if (rank, step) == (1, 2): time.sleep(600)
        dist.all_reduce(total)
        total.item()
    """
    report = run(tmp_path, JOIN + body, 2, hang_timeout=30)
    assert (report.cause, report.rank) == ("hang", 1)


def test_running_out_of_gpu_memory_is_named_and_not_retried(tmp_path):
    report = run(tmp_path, JOIN + "    torch.empty(2**40, device=device)", 1, max_restarts=2)
    assert (report.cause, len(report.attempts)) == ("gpu_out_of_memory", 1)
