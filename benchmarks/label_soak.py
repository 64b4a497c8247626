"""Train through a real MONAI Label server for an hour, with random kills, stalls, stops and store damage.

    python -m benchmarks.label_soak [--minutes 60] [--seed 0]

Steps mostly sleep, so the load is light. Exits with 1 if a point was lost or doubled, a process was left, or memory or
the working files grew. Results and logs are meant to grow, but rank 0's log not beyond the server's own.
"""

import argparse
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil

from monai_ddp_ext.demo.history import write_damaged_store
from tests.label.hosting import TinyServer

STEP_SECONDS, STEPS_AN_EPOCH, SECONDS_BETWEEN_FAULTS = 1.0, 3, 120
GROWTH_ALLOWED = 1.1
FAULTS = ("kill", "kill", "kill", "stall", "stall", "lock_database", "tear_and_stop")
# These hold the results, and grow with them.
RESULTS = ("mlflow.db", "mlruns", "events_", "stats_")
LOGS = "logs"


class Soak:
    def __init__(self, server: TinyServer, seed: int) -> None:
        self.server, self.random = server, random.Random(seed)
        self.folder = server.folder("two")
        self.metric = write_damaged_store(self.folder / "mlruns", "two")
        self.faults: Counter[str] = Counter()
        self.bag: list[str] = []
        self.seen: set[psutil.Process] = set()
        self.samples: list[dict[str, float]] = []
        self.next_fault = time.monotonic() + SECONDS_BETWEEN_FAULTS

    def watch(self) -> None:
        time.sleep(3)
        workers = self.server.workers()
        self.seen.update(workers.values())
        if len(workers) < 2:
            return
        with suppress(psutil.Error, OSError):
            self.sample(workers[0])
            if time.monotonic() > self.next_fault:
                self.cause_fault(workers[self.random.randrange(2)])
                self.next_fault = time.monotonic() + self.random.uniform(0.2, 1.8) * SECONDS_BETWEEN_FAULTS

    def sample(self, worker: psutil.Process) -> None:
        working = [entry for entry in self.folder.iterdir() if not entry.name.startswith((*RESULTS, LOGS))]
        files = [path for entry in working for path in (entry, *entry.rglob("*")) if path.is_file()]
        if time.time() - worker.create_time() > 60:  # Past its imports.
            self.samples.append(
                {
                    "worker memory, MB": worker.memory_info().rss / 1e6,
                    "supervisor memory, MB": worker.parent().memory_info().rss / 1e6,
                    "working files, kB": sum(path.stat().st_size for path in files) / 1e3,
                }
            )

    def cause_fault(self, worker: psutil.Process) -> None:
        self.bag = self.bag or self.random.sample(FAULTS, len(FAULTS))
        fault = self.bag.pop()
        self.faults[fault] += 1
        print(time.strftime("%H:%M:%S"), fault, flush=True)
        if fault == "kill":
            worker.kill()
        elif fault == "stall":
            worker.suspend()
        elif fault == "lock_database" and (self.folder / "mlflow.db").exists():
            with closing(sqlite3.connect(self.folder / "mlflow.db", timeout=60)) as database:
                database.execute("BEGIN EXCLUSIVE")
                time.sleep(45)
        elif fault == "tear_and_stop":
            with self.metric.open("a") as file:
                file.write("1700000")
            self.server.call("DELETE", "/train/")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    epochs = int(options.minutes * 60 * 0.85 / (STEP_SECONDS * (STEPS_AN_EPOCH + 1)))  # Restarts take the rest.
    request = {"max_epochs": epochs, "val_split": 0.25, "seconds_a_step": STEP_SECONDS}
    folder, started = Path(tempfile.mkdtemp(prefix="soak_")), time.monotonic()
    print(f"{epochs} epochs. The log: {folder / 'server.log'}", flush=True)
    with TinyServer(folder, {"ddp_ext.max_restarts": "1000"}) as server:
        soak = Soak(server, options.seed)
        while (status := server.train("two", request, soak.watch)["status"]) == "STOPPED":
            pass
        left = [process for process in soak.seen if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
        old, *new = server.runs("two")

    print(f"{status} after {(time.monotonic() - started) / 60:.0f} minutes, with {dict(soak.faults)}")
    print(f"MLflow runs: {[run.status for run in new]}; processes left: {len(left)}")
    good = status == "DONE" and [run.status for run in new] == ["FINISHED"] and not left
    good &= len(old.curves["train_mean_dice"]) == 5
    for key, count in (("Loss", epochs * STEPS_AN_EPOCH), ("train_mean_dice", epochs), ("val_mean_dice", epochs)):
        steps = [step for step, _ in new[-1].curves[key]]
        lost, doubled = len(set(range(1, count + 1)) - set(steps)), len(steps) - len(set(steps))
        print(f"{key}: {count} points, {lost} lost, {doubled} doubled")
        good &= not lost and not doubled
    kept, shown = (soak.folder / LOGS / "worker_0.log").stat().st_size, (folder / "server.log").stat().st_size
    print(f"rank 0's log, kB: {kept / 1e3:.0f}, beside the server's {shown / 1e3:.0f}")
    good &= kept <= shown
    quarter = len(soak.samples) // 4
    for name in soak.samples[0]:
        # The first quarter is left out: the app keeps five periodic checkpoints, and takes that long to write them.
        early = statistics.median(sample[name] for sample in soak.samples[quarter : 2 * quarter])
        late = statistics.median(sample[name] for sample in soak.samples[-quarter:])
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        good &= late <= early * GROWTH_ALLOWED
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
