"""A stable training never waits for the GPU, overlaps its all-reduces with backward, and still notices mistakes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.errors import DDPExtError, UsageError
from tests.gpu.workers.results import join, leave, record

WIDTH = 512
STEPS = 60  # past a periodic comparison of the ranks' weights


def network(device):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6))).to(device)


def overlap(device):
    """How many all-reduces a step starts before backward reaches the input, and in all."""
    model, early = AutoDDP(network(device), bucket_cap_mb=2), []
    x = torch.randn(4, WIDTH, device=device, requires_grad=True)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        x.register_hook(lambda _: early.append(all_reduce.call_count))
        for step in range(STEPS):
            if device.type == "cuda" and step == 3:
                torch.cuda.set_sync_debug_mode("error")
            all_reduce.reset_mock()
            model.zero_grad()
            model(x).mean().backward()
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    assert early[-1] > 0, f"none of {all_reduce.call_count} all-reduces started during backward"
    return {"early": early[-1], "sent": all_reduce.call_count}


def drift(rank, device):
    model = AutoDDP(network(device))
    model.module[0].bias.data += rank
    with pytest.raises(DDPExtError, match=r"0\.bias"):
        for _ in range(5):
            model(torch.randn(4, WIDTH)).mean().backward()  # The wrapper moves the batch to its device.


def wrong_devices(device):
    with pytest.raises(UsageError, match="NCCL"):
        AutoDDP(network("cpu"))
    if torch.cuda.device_count() > 1:
        with pytest.raises(UsageError, match="device_ids"):
            AutoDDP(network(device), device_ids=[1 - device.index])


def main():
    rank, device = join()
    figures = overlap(device)
    drift(rank, device)
    if device.type == "cuda":
        wrong_devices(device)
    record(device, **figures)
    leave()


if __name__ == "__main__":
    main()
