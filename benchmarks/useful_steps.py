"""The share of time spent on useful steps while workers are killed: `python benchmarks/useful_steps.py`.

The same MONAI trainer runs on two workers in two ways: with ResilienceHandler under `monai-ddp run`, and with MONAI's
CheckpointSaver and CheckpointLoader under torchrun, saving each epoch. Steps sleep, so both run at the same time. The
second starts once the first has restarted, so that they do not import at the same moment.

Time counts from the first kill to the last. Useful steps are those that no restart repeats, at the length of their
sleep. With few kills, their place in the epoch matters: on average, saving each epoch loses half of one to a kill.

It takes 7 minutes. A short trial: `--period 40 --periods 1 --epoch 15`.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

STEP_SECONDS = 0.25
OURS, PEER = "monai-ddp run, ResilienceHandler", "torchrun, CheckpointSaver"
LAUNCHERS = {
    OURS: ["monai_ddp_ext", "run"],
    PEER: ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
}
TRAINING = """
import os, sys, time
from pathlib import Path
import torch, torch.distributed as dist
from ignite.engine import Events
from monai.data import DataLoader, Dataset, DistributedSampler
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointLoader, CheckpointSaver

is_ours, steps, seconds = sys.argv[1] == "True", int(sys.argv[2]), float(sys.argv[3])
dist.init_process_group("gloo")
data = Dataset([{"image": torch.full((8,), n / steps), "label": torch.ones(8)} for n in range(2 * steps)])
network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.Adam(network.parameters())
loader = DataLoader(data, sampler=DistributedSampler(data))
trainer = SupervisedTrainer("cpu", 10**6, loader, network, optimizer, torch.nn.MSELoss(), decollate=False)
if is_ours:
    from monai_ddp_ext.handlers import ResilienceHandler

    ResilienceHandler("state").attach(trainer)
else:
    state = {"network": network, "optimizer": optimizer, "trainer": trainer}
    if saved := sorted(Path("state").glob("*.pt"), key=os.path.getmtime):
        CheckpointLoader(str(saved[-1]), state).attach(trainer)
    CheckpointSaver("state", state, save_interval=1, n_saved=2).attach(trainer)

@trainer.on(Events.ITERATION_STARTED)
def step():
    if dist.get_rank() == 1:
        with open("steps", "a") as log:
            print(os.getpid(), trainer.state.iteration, time.time(), file=log)
    time.sleep(seconds)

trainer.run()
"""


class Step(NamedTuple):
    pid: int
    number: int
    began: float


class Kill(NamedTuple):
    time: float
    during: Step
    next: Step


def steps_in(folder: Path) -> list[Step]:
    rows = map(str.split, (folder / "steps").read_text().split("\n")[:-1])
    return [Step(int(pid), int(number), float(began)) for pid, number, began in rows]


def first_step(job: subprocess.Popen[bytes], folder: Path, killed: set[int]) -> Step:
    """That of a worker which has not been killed."""
    deadline = time.monotonic() + 300
    while job.poll() is None and time.monotonic() < deadline:
        if step := next((step for step in steps_in(folder) if step.pid not in killed), None):
            return step
        time.sleep(0.2)
    raise RuntimeError(f"No step came:\n{(folder / 'output').read_text()[-3000:]}")


def train_and_kill(name: str, args: argparse.Namespace, restarted: threading.Event) -> list[Kill]:
    flags = ["--nproc-per-node=2", f"--max-restarts={args.periods + 1}"]
    script = ["train.py", str(name == OURS), str(round(args.epoch / STEP_SECONDS)), str(STEP_SECONDS)]
    # With torchrun's shared store, restarted gloo workers can read the addresses of the dead ones.
    env = os.environ | ({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if name == PEER else {})
    kills: list[Kill] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "train.py").write_text(TRAINING)
        (folder / "steps").touch()
        with (folder / "output").open("w") as output:
            command = [sys.executable, "-m", *LAUNCHERS[name], *flags, *script]
            job = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        try:
            start = first_step(job, folder, set()).began + 1.1
            for number in range(args.periods + 1):
                time.sleep(max(0, start + number * args.period - time.time()))
                during, now = steps_in(folder)[-1], time.time()
                os.kill(during.pid, signal.SIGKILL)
                killed = {during.pid, *(kill.during.pid for kill in kills)}
                kills.append(Kill(now, during, first_step(job, folder, killed)))
                restarted.set()
        finally:
            restarted.set()
            job.terminate()
            job.wait()
    return kills


def row(name: str, kills: list[Kill]) -> str:
    useful = (kills[-1].next.number - kills[0].next.number) * STEP_SECONDS / (kills[-1].time - kills[0].time)
    lost = statistics.mean((kill.during.number - kill.next.number) * STEP_SECONDS for kill in kills[1:])
    waits = ", ".join(f"{kill.next.began - kill.time:.1f}" for kill in kills)
    return f"| {name} | {useful:.0%} | {lost:.0f} s | {waits} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--period", type=float, default=120, help="seconds between kills")
    parser.add_argument("--periods", type=int, default=3)
    parser.add_argument("--epoch", type=float, default=75, help="seconds; 75 is 300 steps")
    args = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        runs = {}
        for name in LAUNCHERS:
            restarted = threading.Event()
            runs[name] = pool.submit(train_and_kill, name, args, restarted)
            restarted.wait()
    print(f"A kill every {args.period:g} s, epochs of {args.epoch:g} s, steps of {STEP_SECONDS} s.\n")
    print("| | Useful steps | Repeated after a kill, mean | From each kill to the next step |\n|---|---|---|---|")
    for name, run in runs.items():
        print(row(name, run.result()))


if __name__ == "__main__":
    main()
