"""What keeping the status costs: python -m benchmarks.status_cost"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from monai.networks.nets import UNet

from monai_ddp_ext.status import progress
from monai_ddp_ext.status.files import PAGE_FILE, read_status
from monai_ddp_ext.status.keeper import Keeper
from monai_ddp_ext.status.page import render

STEPS, EPOCHS = 1000, 1000


def step_seconds() -> float:
    """A small 3D U-Net on one thread."""
    torch.set_num_threads(1)
    network, image, times = UNet(3, 1, 2, (8, 16, 32), (2, 2)), torch.rand(2, 1, 48, 48, 48), []
    for _ in range(20):
        began = time.perf_counter()
        network(image).mean().backward()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def tell_a_million_steps() -> float:
    """The worker's seconds for each. One message in 50 steps is what steps of 10 ms would send."""
    progress.connect()
    progress.begin(EPOCHS, 0, is_resumed=False)
    began = time.thread_time()
    for epoch in range(1, EPOCHS + 1):
        progress.start_epoch(epoch, 0, STEPS)
        for step in range(STEPS):
            progress.got_batch()
            progress.before_backward()
            progress.after_backward()
            progress.end_step(lambda _, loss=1 / epoch: loss)
            progress.waited_for_others()
            if step % 50 == 0:
                progress.flush()
        progress.score("dice", 1 - 1 / epoch)
    return (time.thread_time() - began) / STEPS / EPOCHS


def main() -> None:
    step = step_seconds()
    with tempfile.TemporaryDirectory() as name:
        keeper = Keeper(folder := Path(name), folder)
        keeper.start_attempt(["CPU"], {})
        os.environ.update(keeper.variables(), RANK="0", LOCAL_RANK="0")
        worker = tell_a_million_steps()
        began = time.process_time()
        time.sleep(20)
        supervisor = (time.process_time() - began) / 20
        keeper.close({"status": "finished"})

        status, began = read_status(folder), time.perf_counter()
        assert status and status["epoch"] == EPOCHS and render(status)
        drawing, commands = time.perf_counter() - began, []
        for _ in range(5):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "monai_ddp_ext", "status", name], check=True, capture_output=True)
            commands.append(time.perf_counter() - began)
        print(f"worker: {worker * 1e6:.1f} µs a step, {worker / step:.3%} of a step of {step * 1e3:.0f} ms")
        print(f"supervisor: {supervisor:.2%} of one core")
        print(f"page after a million steps: {(folder / PAGE_FILE).stat().st_size / 1e3:.0f} kB, {drawing * 1e3:.1f} ms")
        print(f"monai-ddp status: {statistics.median(commands):.2f} s")


if __name__ == "__main__":
    main()
