"""A training in which rank 1 suffers the fault that the argument names. Each function runs on both ranks."""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

from monai_ddp_ext import AutoDDP
from tests.gpu.workers.results import join, leave

CLASSES = 3
SECONDS = 90  # Longer than the check's limit, but a kernel that outlives its process still ends.
CYCLES = SECONDS * 2 * 10**9


def sleep(rank, labels):
    """Rank 0 waits on NCCL by spinning, which must not count as work."""
    time.sleep(SECONDS * rank)


def wedge(rank, labels):
    """Both ranks enqueue their collectives, which never run, and then spin."""
    if labels.is_cuda:
        torch.cuda._sleep(CYCLES * rank)
        return
    status = {"pg_status": {"0": {"last_enqueued_collective": "6", "last_completed_collective": "5"}}}
    torch._C._distributed_c10d._dump_nccl_trace_json = lambda **_: json.dumps(status).encode()
    end = time.monotonic() + SECONDS
    while time.monotonic() < end: pass  # fmt: skip  # noqa: E701  (one line, as in `.item()`)


def assertion(rank, labels):
    labels.fill_(CLASSES * rank)


def out_of_memory(rank, labels):
    """Doubling fills at least half of the memory, and fails soon even where it can be overcommitted."""
    if rank == 1:
        return [torch.empty(2**power, dtype=torch.uint8, device=labels.device) for power in range(28, 60)]


def main(fault):
    rank, device = join()
    model = AutoDDP(nn.Linear(8, CLASSES).to(device))
    x, labels = torch.randn(4, 8, device=device), torch.zeros(4, dtype=torch.long, device=device)
    if device.type == "cuda":
        torch.cuda._sleep(1)  # Loading a kernel may wait for the GPU, so each has run before the fault.
    for step in range(12):
        if step == 9:
            if rank == 1:
                Path("fault.json").write_text(json.dumps({"time": time.time()}))
            fault(rank, labels)
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        loss.item()
    leave()


if __name__ == "__main__":
    main({fault.__name__: fault for fault in (sleep, wedge, assertion, out_of_memory)}[sys.argv[1]])
