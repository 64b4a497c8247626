"""AutoDDP's steady step beside each stock DDP mode that is right for the network, interleaved on two CPU workers.

Goal: at most 1.10 times the fastest of those modes.
With --link, the workers run in two network namespaces joined by a rate-limited link, where a reduction that does not
overlap the backward pass shows. That needs root and iproute2.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist
from ddp_workers import HEADLINE, STOCK, check_gradients, join, on_workers, right_stock_modes, step

from monai_ddp_ext import AutoDDP

WARM_UP = 3


def step_times(name: str, rounds: int) -> dict[str, list[float]]:
    build, size = HEADLINE[name]
    models = {mode: STOCK[mode](build()) for mode in right_stock_modes(build, size)} | {"auto": AutoDDP(build())}
    check_gradients(models["auto"], lambda: (torch.randn(1, 1, *size),))
    optimizers = {mode: torch.optim.SGD(model.parameters(), lr=1e-6) for mode, model in models.items()}
    image, order = torch.randn(1, 1, *size), random.Random(0)
    seconds: dict[str, list[float]] = {mode: [] for mode in models}
    for _ in range(WARM_UP + rounds):
        for mode in order.sample(list(models), len(models)):
            dist.barrier()
            began = time.perf_counter()
            step(models[mode], optimizers[mode], image)
            seconds[mode].append(time.perf_counter() - began)
    slowest = torch.tensor(list(seconds.values()))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return {mode: times[WARM_UP:] for mode, times in zip(models, slowest.tolist(), strict=True)}


def ratio(times: dict[str, list[float]], rounds: Sequence[int]) -> float:
    medians = {mode: statistics.median(seconds[number] for number in rounds) for mode, seconds in times.items()}
    return medians.pop("auto") / min(medians.values())


def interval(times: dict[str, list[float]]) -> str:
    """Where 90% of the ratios lie when the rounds are drawn again, which shows how noisy the machine was."""
    rounds, draw = range(len(times["auto"])), random.Random(0)
    low, *_, high = statistics.quantiles([ratio(times, draw.choices(rounds, k=len(rounds))) for _ in range(1000)], n=20)
    return f"{low:.2f} to {high:.2f}"


def table(names: list[str], rounds: int) -> None:
    def show(*cells: str) -> None:
        if dist.get_rank() == 0:
            print("|", " | ".join(cells), "|", flush=True)

    show("Network", *STOCK, "AutoDDP", "To the fastest", "90% interval")
    show(*["---"] * 7)
    for name in names:
        times = step_times(name, rounds)
        medians = {mode: f"{1000 * statistics.median(seconds):.0f} ms" for mode, seconds in times.items()}
        cells = [medians.get(mode, "fails") for mode in (*STOCK, "auto")]
        show(name, *cells, f"{ratio(times, range(rounds)):.3f}", interval(times))


def over_a_link(megabits: int) -> None:
    """Run this command again as two workers, each in a namespace of its own."""

    def run(line: str) -> None:
        subprocess.run(line.split(), check=True)

    spaces = [f"ddp{os.getpid()}{side}" for side in "ab"]
    with ExitStack() as stack:
        for space in spaces:
            run(f"ip netns add {space}")
            stack.callback(run, f"ip netns delete {space}")
        run(f"ip link add link0 netns {spaces[0]} type veth peer name link0 netns {spaces[1]}")
        for rank, space in enumerate(spaces):
            run(f"ip -n {space} address add 10.0.0.{rank + 1}/24 dev link0")
            run(f"ip -n {space} link set link0 up")
            run(f"tc -n {space} qdisc add dev link0 root tbf rate {megabits}mbit burst 256kb latency 200ms")
        folder, workers = stack.enter_context(tempfile.TemporaryDirectory()), []
        for rank, space in enumerate(spaces):
            line = ["ip", "netns", "exec", space, sys.executable, *sys.argv, "--worker", str(rank), folder]
            workers.append(subprocess.Popen(line, env={**os.environ, "GLOO_SOCKET_IFNAME": "link0"}))
            stack.callback(workers[-1].kill)
        if any(worker.wait() for worker in workers):
            sys.exit("A worker failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=list(HEADLINE), default=list(HEADLINE))
    parser.add_argument("--rounds", type=int, default=60, help="timed steps for each wrapper")
    parser.add_argument("--link", type=int, metavar="MBIT", help="the link's rate, in megabits a second")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        join(int(options.worker[0]), options.worker[1])
        table(options.networks, options.rounds)
        dist.barrier()
    elif options.link:
        over_a_link(options.link)
    else:
        on_workers(table, options.networks, options.rounds)


if __name__ == "__main__":
    main()
