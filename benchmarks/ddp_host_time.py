"""The CPU time that a wrapper takes from the training thread, for each parameter, on two CPU workers.

On a GPU this is what a wrapper costs: while the thread is busy with it, it launches no kernels. The network has 300
tiny parameters, so that their number matters and their size does not.
Goal: AutoDDP takes no more than torch's find_unused.
"""

import argparse
import random
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from ddp_workers import STOCK, check_gradients, on_workers, step
from torch import nn

from monai_ddp_ext import AutoDDP

PARAMETERS, WIDTH, WARM_UP = 300, 8, 25
WRAPPERS = {
    **{f"torch, {mode}": wrap for mode, wrap in STOCK.items()},
    **{f"AutoDDP, {mode}": partial(AutoDDP, mode=mode) for mode in ("auto", *STOCK)},
}
# The network fits one bucket of the default size. The second size gives as many buckets as a network of 150 MB has.
BUCKET_MEGABYTES = {"One bucket": None, "Six buckets": PARAMETERS / 2 * (WIDTH + 1) * WIDTH * 4 / 5.5 / 2**20}


def build() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(PARAMETERS // 2)))


def added_microseconds(megabytes: float | None, rounds: int) -> dict[str, float]:
    models = {name: wrap(build(), bucket_cap_mb=megabytes) for name, wrap in WRAPPERS.items()}
    check_gradients(models["AutoDDP, auto"], lambda: (torch.randn(1, WIDTH),))
    models["plain"] = build()
    optimizers = {name: torch.optim.SGD(model.parameters(), lr=1e-6) for name, model in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    batch, order = torch.randn(1, WIDTH), random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(models), len(models)):
            for number in range(WARM_UP + 50):  # A wrapper runs alone for a while, as in a training.
                if number == WARM_UP:
                    dist.barrier()
                    began = time.thread_time()
                step(models[name], optimizers[name], batch)
            seconds[name].append((time.thread_time() - began) / 50)
    plain = seconds.pop("plain")
    return {
        name: statistics.median(each - base for each, base in zip(times, plain, strict=True)) * 1e6 / PARAMETERS
        for name, times in seconds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="runs of 50 timed steps for each wrapper")
    rounds = parser.parse_args().rounds
    columns = [on_workers(added_microseconds, size, rounds) for size in BUCKET_MEGABYTES.values()]
    print("| Wrapper |", " | ".join(f"{title} | To find_unused" for title in BUCKET_MEGABYTES), "|")
    print("|" + " --- |" * (1 + 2 * len(columns)))
    for name in WRAPPERS:
        cells = []
        for workers in columns:
            own, peer = (statistics.mean(each[key] for each in workers) for key in (name, "torch, find_unused"))
            cells += [f"{own:.1f} µs", f"{own / peer:.2f}"]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
