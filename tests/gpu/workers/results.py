"""Join the other rank, and leave this rank's results where the check reads them."""

import hashlib
import json
from pathlib import Path

import torch
import torch.distributed as dist

from monai_ddp_ext import AutoDDP, worker_device


def join():
    device = worker_device()
    if device.type == "cuda":
        dist.init_process_group("nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    return dist.get_rank(), device


def record(device, group=None, file="rank", **figures):
    uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    facts = {"device": str(device), "uuid": uuid, "backend": str(dist.get_backend(group)), **figures}
    Path(f"{file}{dist.get_rank()}.json").write_text(json.dumps(facts))


def record_network(network, **figures):
    assert isinstance(network, AutoDDP), f"the network is a {type(network).__name__}"
    weights = torch.cat([parameter.detach().flatten() for parameter in network.parameters()])
    assert weights.isfinite().all(), "the weights are not finite"
    record(weights.device, weights=hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest(), **figures)


def leave():
    dist.barrier()
    dist.destroy_process_group()
