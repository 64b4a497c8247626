"""AutoDDP's peak memory beside each stock DDP mode that is right for the network, on two CPU workers.

Goal: at most the least of those modes'. The figure is how far a new worker's resident memory rises, from before it
builds the network to its highest point in five steps of AdamW. It needs Linux and glibc.
"""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ddp_workers import HEADLINE, STOCK, on_workers, right_stock_modes, step

from monai_ddp_ext import AutoDDP

M_MMAP_THRESHOLD = -3


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak(name: str, wrap: Callable[..., Any]) -> float:
    build, size = HEADLINE[name]
    image = torch.randn(1, 1, *size)

    def train(model: torch.nn.Module, steps: int) -> None:
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            step(model, optimizer, image)

    # Freed tensors go back to the system at once, so resident memory follows what is in use.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 4096)
    train(build(), 1)  # loads the kernels
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    train(wrap(build()), 5)
    return resident("VmHWM") - before


def main() -> None:
    print("| Network |", " | ".join(STOCK), "| AutoDDP | To the least |\n|" + " --- |" * 6)
    for name, (build, size) in HEADLINE.items():
        stock = {
            mode: max(on_workers(peak, name, STOCK[mode])) for mode in on_workers(right_stock_modes, build, size)[0]
        }
        ours = max(on_workers(peak, name, AutoDDP))
        cells = [f"{stock[mode]:.1f} MiB" if mode in stock else "fails" for mode in STOCK]
        print(f"| {name} |", " | ".join(cells), f"| {ours:.1f} MiB | {ours / min(stock.values()):.2f} |", flush=True)


if __name__ == "__main__":
    main()
