"""The worker of `monai-ddp doctor`'s trial: an all-reduce whose result is known. Its argument is a result file."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from monai_ddp_ext.launch import heartbeat, join_group

VALUES = 2**22  # 16 MiB, about one bucket of gradients: a faulty link often passes small messages.


def main(result: Path) -> None:
    result.touch()  # Starts the trial's clock.
    device = join_group()
    rank, workers = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(VALUES, device=device) % 1021).float()
    for _ in range(2):  # The first round also makes the connections.
        heartbeat("all-reduce")
        values = pattern * (rank + 1)
        start = time.perf_counter()
        dist.all_reduce(values)
        wrong = int((values != pattern * (workers * (workers + 1) // 2)).sum())
        seconds = time.perf_counter() - start
        if wrong:
            raise RuntimeError(
                f"The all-reduce gave {wrong} wrong sums of {VALUES}, so gradients would be wrong too. Try "
                "NCCL_P2P_DISABLE=1; if that helps, IOMMU or ACS is corrupting transfers between the GPUs."
            )
    if rank == 0:
        result.write_text(json.dumps({"backend": dist.get_backend(), "bytes": VALUES * 4, "seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
