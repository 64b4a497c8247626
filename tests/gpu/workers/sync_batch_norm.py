"""SyncBatchNorm's collectives run inside backward, while the ranks' graphs differ. NCCL needs one order on all."""

import copy

import torch
from torch import nn
from torch.distributed.nn.functional import all_reduce

from monai_ddp_ext import AutoDDP
from tests.gpu.workers.results import join, leave, record

WIDTH, BATCH, BLOCKS = 64, 8, 4
# For each step, the rank that skips the second head. The first steps are alike, so that the reducer trusts them.
SKIPPING = [None, None, None, 1, None, None, 0, 1, 1, 1, None, None]


class CpuSyncBatchNorm(nn.Module):
    """torch's refuses the CPU. This one also has a collective in forward, and one in backward."""

    def __init__(self, plain):
        super().__init__()
        self.weight, self.bias, self.eps = plain.weight, plain.bias, plain.eps

    def forward(self, x):
        mean, square = all_reduce(torch.stack([x.mean(0), x.square().mean(0)])) / 2
        return (x - mean) * (square - mean.square() + self.eps).rsqrt() * self.weight + self.bias


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = ([nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()] for _ in range(BLOCKS))
        self.trunk = nn.Sequential(*(layer for block in blocks for layer in block))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, skips):
        return self.loss(self.trunk(x), skips)

    def loss(self, features, skips):
        return sum(head(features).square().mean() for head in self.heads[: 1 if skips else 2])


def synchronised(network, device):
    if device.type == "cuda":
        return nn.SyncBatchNorm.convert_sync_batchnorm(network)
    layers = (CpuSyncBatchNorm(layer) if isinstance(layer, nn.BatchNorm1d) else layer for layer in network.trunk)
    network.trunk = nn.Sequential(*layers)
    return network


def main():
    rank, device = join()
    torch.manual_seed(0)
    reference, error = Network(), 0.0  # It stays on the CPU, and sees both ranks' batches.
    model = AutoDDP(synchronised(copy.deepcopy(reference).to(device), device), bucket_cap_mb=0.01)
    for step, skipping in enumerate(SKIPPING):
        batches = torch.randn(2, BATCH, WIDTH)
        model.zero_grad()
        model(batches[rank].to(device), rank == skipping).backward()
        reference.zero_grad()
        features = reference.trunk(batches.flatten(0, 1)).split(BATCH)
        (sum(reference.loss(features[each], each == skipping) for each in range(2)) / 2).backward()
        for (name, theirs), ours in zip(reference.named_parameters(), model.parameters(), strict=True):
            difference = (ours.grad.cpu() - theirs.grad).abs().max().item()
            assert difference <= 1e-6 + 1e-2 * theirs.grad.abs().max(), f"step {step}: {name} is off by {difference}"
            error = max(error, difference)
    record(device, error=error)
    leave()


if __name__ == "__main__":
    main()
