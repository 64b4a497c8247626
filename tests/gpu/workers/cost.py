"""Step time and memory of a 3D U-Net under AutoDDP, and under stock DDP in its default mode."""

import gc
import statistics
import time

import psutil
import torch
import torch.distributed as dist
from monai.networks.nets import UNet
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import AutoDDP
from tests.gpu.workers.results import join, leave, record

WRAPPERS = {"stock": DistributedDataParallel, "auto": AutoDDP}
WARM_UP, ROUNDS, STEPS, MIB = 4, 5, 4, 2**20


def wait_for_both(device):
    dist.barrier()
    if device.type == "cuda":
        torch.cuda.synchronize()


def training(wrap, device):
    """A function that takes so many steps, and returns the milliseconds of one."""
    network = UNet(3, 1, 3, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2).to(device)
    model, optimizer = wrap(network), torch.optim.SGD(network.parameters(), lr=1e-4)
    x = torch.randn(2, 1, *[96 if device.type == "cuda" else 32] * 3, device=device)

    def take(steps):
        wait_for_both(device)
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        wait_for_both(device)
        return 1000 * (time.perf_counter() - started) / steps

    take(WARM_UP)
    return take


def memory(wrap, device):
    """The whole GPU's use counts what torch's allocator does not see, such as another NCCL communicator."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    take = training(wrap, device)
    take(1)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        used = {"whole GPU": (total - free) / MIB, "tensors at peak": torch.cuda.max_memory_allocated() / MIB}
    else:
        used = {"process": psutil.Process().memory_info().rss / MIB}
    wait_for_both(device)  # The other rank may be on this GPU too, and must not free its share yet.
    return used


def main():
    _, device = join()
    training(DistributedDataParallel, device)  # cuDNN, cuBLAS and NCCL take their memory once.
    # Stock first, so that it is not charged for anything that AutoDDP leaves behind.
    used = {name: memory(wrap, device) for name, wrap in WRAPPERS.items()}
    trainings = {name: training(wrap, device) for name, wrap in WRAPPERS.items()}
    rounds = [{name: take(STEPS) for name, take in trainings.items()} for _ in range(ROUNDS)]
    record(device, **{name: {"step": statistics.median(each[name] for each in rounds), **used[name]} for name in used})
    leave()


if __name__ == "__main__":
    main()
