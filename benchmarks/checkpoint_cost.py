"""How long a save within an epoch blocks a step, beside `torch.save` with `fsync`: 100 million parameters with Adam.

Goal: at most a quarter. It also gives what each step pays for being resumable, and for naming a failing case.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
from monai.data import DataLoader, Dataset, ThreadBuffer
from monai.engines import SupervisedTrainer
from monai.transforms import Compose, RandFlipd, RandScaleIntensityd, RandShiftIntensityd
from torch import nn

from monai_ddp_ext import Resumable
from monai_ddp_ext.data.failing import batches
from monai_ddp_ext.handlers import ResilienceHandler
from monai_ddp_ext.handlers.loss_check import LossCheck
from monai_ddp_ext.options import Options
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.nan import NanCheck


def blocking(folder: Path, rounds: int) -> None:
    network = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(100)))
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.ones(1, 1000)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    os.environ |= WorkerContext(folder, "benchmark", options=Options(checkpoint_every=1e-9)).as_variable()
    training, ours, stock, ended = Resumable(folder, network=network, optimizer=optimizer), [], [], None
    for _ in training.epochs(1):
        for _ in training.batches(range(rounds + 1)):
            if ended:
                ours.append(time.perf_counter() - ended)
            for thread in threading.enumerate():  # So that neither write slows the other.
                if "checkpoint" in thread.name:
                    thread.join()
            began = time.perf_counter()
            with (folder / "stock.pt").open("wb") as file:
                torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            stock.append((ended := time.perf_counter()) - began)
    ours_s, stock_s = statistics.median(ours), statistics.median(stock)
    print(f"A save blocks {ours_s:.2f} s; torch.save with fsync {stock_s:.2f} s; ratio {ours_s / stock_s:.2f}")


def step_seconds(attach: object, steps: int = 2000) -> float:
    keys = ["image", "label"]
    chain = [RandFlipd(keys, 0.5), RandScaleIntensityd("image", 0.1, 0.5), RandShiftIntensityd("image", 0.1, prob=0.5)]
    loader = DataLoader(Dataset([dict.fromkeys(keys, torch.ones(1, 4))] * steps, Compose(chain)))
    network = nn.Conv1d(1, 1, 1)
    trainer = SupervisedTrainer("cpu", 1, loader, network, torch.optim.SGD(network.parameters(), 0), nn.MSELoss())
    trainer.logger.disabled = True
    if callable(attach):
        attach(trainer)
    began = time.process_time()
    trainer.run()
    return (time.process_time() - began) / steps


def each_step(folder: Path, rounds: int) -> None:
    def least(attach: object = None) -> float:
        return min(step_seconds(attach) for _ in range(rounds))

    os.environ |= WorkerContext(folder, "benchmark", options=Options(cases="off")).as_variable()
    stock, resumable = least(), least(lambda trainer: ResilienceHandler(folder).attach(trainer))
    batches.follow(ThreadBuffer)
    naming = least(LossCheck(NanCheck).attach)
    print(f"A bare step takes {1000 * stock:.2f} ms.")
    print(
        f"Being resumable adds {1000 * (resumable - stock):.2f} ms, and naming cases {1000 * (naming - stock):.2f} ms."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    options = parser.parse_args()
    for measure in (each_step, blocking):
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            measure(Path(scratch), options.rounds)
