"""The graph matrix: each troublesome feature alone, then random mixes. `train` compares with one process."""

import time
from functools import partial

import torch
import torch.distributed as dist

from monai_ddp_ext import AutoDDP
from tests.ddp.graphs import FEATURES, TINY_BUCKETS, train
from tests.gpu.workers.results import join, leave, record

MIXES, SECONDS = 40, 20


def main():
    _, device = join()
    deadline, decisions = time.monotonic() + SECONDS, []

    def decide(seed, features=None, **arguments):
        print(f"seed {seed}, features {features}")
        model, _ = train(seed, partial(AutoDDP, bucket_cap_mb=TINY_BUCKETS, **arguments), features, device=device)
        decisions.append(model.decision.mode)

    gloo = dist.new_group(backend="gloo")
    for seed, feature in enumerate(FEATURES):
        decide(seed, [feature])
    decide(0, ["changing", "by_rank", "reentrant"], process_group=gloo)  # as on MIG instances
    for seed in range(MIXES):
        decide(seed)
        # Ranks that share a GPU take turns on it, which may make each collective slow.
        late = torch.tensor([int(time.monotonic() > deadline)])
        dist.all_reduce(late, group=gloo)
        if late.item() and seed >= 4:
            break
    record(device, decisions=decisions)
    leave()


if __name__ == "__main__":
    main()
