"""AutoDDP on CUDA. With one GPU, two workers share it over gloo; with two, they also run on NCCL."""

import copy
import datetime
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.ddp.drift import PERIOD, WeightsDiverged
from monai_ddp_ext.errors import UsageError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
WIDTH = 1024


class Network(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.to(device)

    def forward(self, x, order=range(6), reentrant=False):
        for index in order:
            layer = self.layers[index]
            x = (checkpoint(layer, x, use_reentrant=True) if reentrant and x.requires_grad else layer(x)).tanh()
        return x


def batch(step, rank, device):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank)).to(device)


def changing_graphs(rank, device):
    network = Network(device)
    reference, model = copy.deepcopy(network), AutoDDP(network)
    assert model.device_ids == [device.index]
    for step in range(9):
        for each, sources in ((reference, (0, 1)), (model, (rank,))):
            each.zero_grad()
            for source in sources:
                order = [[0, 1, 2], [0, 1, 1, 3 + source], [0, 2]][step // 3]
                with torch.autocast("cuda", enabled=step > 5):
                    output = each(batch(step, source, "cpu" if each is model else device), order, step > 3)
                (output.float().square().sum() / len(sources)).backward()
        for ours, theirs in zip(network.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-2, atol=1e-3)


def drift(rank, device):
    model = AutoDDP(Network(device))
    model.module.layers[0].bias.data += rank
    with pytest.raises(WeightsDiverged, match=r"layers\.0\.bias"):
        for step in range(5):
            model(batch(step, rank, device)).mean().backward()


def steady_steps(rank, device):
    """No host-device sync, the drift check's steps included, and buckets that leave before backward ends."""
    model = AutoDDP(Network(device), bucket_cap_mb=8)
    x, sent, early = batch(0, rank, device).requires_grad_(), [], []
    real = dist.all_reduce
    dist.all_reduce = lambda *args, **kwargs: sent.append(1) or real(*args, **kwargs)
    x.register_hook(lambda _: early.append(len(sent)))
    for step in range(PERIOD + 3):
        torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
        sent.clear()
        model.zero_grad()
        model(x).mean().backward()
    torch.cuda.set_sync_debug_mode("default")
    assert early[-1] >= len(sent) - 2 > 0


def sync_batch_norm(rank, device):
    def gradients(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SyncBatchNorm(WIDTH), Network(device)).to(device))
        for step in range(4):
            with model.no_sync() if step == 2 else nullcontext():
                model(batch(step, rank, device)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    torch.testing.assert_close(gradients(AutoDDP), gradients(DistributedDataParallel), rtol=1e-4, atol=1e-4)


def peak_memory(rank, device):
    def peak(wrap):
        torch.cuda.reset_peak_memory_stats()
        before, model = torch.cuda.memory_allocated(), wrap(Network(device))
        for step in range(4):
            model.zero_grad()
            model(batch(step, rank, device)).mean().backward()
        return torch.cuda.max_memory_allocated() - before

    peak(lambda network: network)  # cuBLAS takes its workspace
    assert peak(AutoDDP) <= peak(DistributedDataParallel) + 2**16


def wrong_devices(rank, device):
    with pytest.raises(UsageError, match="NCCL, which needs a GPU"):
        AutoDDP(Network("cpu"))
    with pytest.raises(UsageError, match=f"device_ids names cuda:{1 - rank}"):
        AutoDDP(Network(device), device_ids=[1 - rank])


def work(rank, check, backend, store):
    device = torch.device("cuda", rank if backend == "nccl" else 0)
    torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    check(rank, device)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("check", [changing_graphs, drift])
def test_on_one_gpu(check, tmp_path):
    torch.multiprocessing.spawn(work, (check, "gloo", tmp_path / "store"), nprocs=2)


@needs_two
@pytest.mark.parametrize("check", [changing_graphs, drift, steady_steps, sync_batch_norm, peak_memory, wrong_devices])
def test_on_nccl(check, tmp_path):
    torch.multiprocessing.spawn(work, (check, "nccl", tmp_path / "store"), nprocs=2)
