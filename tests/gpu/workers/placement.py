"""A script that never chooses a GPU: its tensors, threads and checkpoints must stay on the one that it was given."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from tests.gpu.workers.results import leave, record


def main():
    kind, backend = ("cuda", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
    dist.init_process_group("gloo")
    with ThreadPoolExecutor() as loader:  # A loader's thread is the first to use CUDA.
        device = loader.submit(lambda: torch.ones(1, device=kind).device).result()
    total = torch.ones(1, device=kind)
    assert total.device == device, f"the main thread is on {total.device}, and the loader's on {device}"
    if dist.get_rank() == 0:
        torch.save(total, "weights.pt")
    dist.barrier()
    assert torch.load("weights.pt").device == device, "a checkpoint was loaded onto another rank's GPU"
    if kind == "cuda":
        contexts = list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
        assert contexts == [int(os.environ["LOCAL_RANK"])], f"this rank has contexts on the GPUs {contexts}"

    group = dist.new_group(backend=backend)
    dist.all_reduce(total, group=group)
    assert total.item() == 2, f"1 + 1 is {total.item()}"
    record(device, group)
    leave()


if __name__ == "__main__":
    main()
