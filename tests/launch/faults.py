"""Seeded rounds of the fault test, for `test_faults.py` and `benchmarks/launch_faults.py`."""

import json
import random
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from monai_ddp_ext.devices import Placement
from monai_ddp_ext.launch import Job, supervise

CAUSES = {
    "SIGKILL": "killed",
    "SIGBUS": "shared_memory",
    "SIGSTOP": "hang",
    "exception": "exception",
    "full_disk": "disk_full",
}
MOMENTS = ("start", "mid_epoch", "validation", "saving")
HANG_TIMEOUT = 2


@dataclass(frozen=True)
class Round:
    fault: str
    moment: str
    workers: int
    rank: int
    beats: bool


def rounds(seed, count):
    """Any 5 rounds in a row have every fault, and any 20 every fault at every moment."""
    rng = random.Random(seed)
    faults, moments = rng.sample(list(CAUSES), len(CAUSES)), rng.sample(MOMENTS, len(MOMENTS))
    for number in range(count):
        workers = rng.choice((2, 2, 3))
        yield Round(faults[number % 5], moments[number % 4], workers, rng.randrange(workers), rng.random() < 0.5)


def left_behind(folder):
    """The command lines of running processes that come from the job with this state folder."""
    processes = psutil.process_iter(["environ", "cmdline"])
    return [
        each.info["cmdline"]
        for each in processes
        if (each.info["environ"] or {}).get("MONAI_DDP_STATE_DIR") == str(folder)
    ]


def play(round_, folder):
    """Returns what was wrong with the outcome, and the seconds from the fault to the report."""
    script = Path(__file__).with_name("faulty_training.py")
    argv = [script, folder, round_.fault, round_.rank, round_.moment, "beats" if round_.beats else "silent"]
    supervise(Job(list(map(str, argv)), Placement.cpu(round_.workers), folder, hang_timeout=HANG_TIMEOUT))
    ended = time.time()
    report = json.loads((folder / "report.json").read_text())
    found = (report["status"], report["cause"], report["rank"], len(report["attempts"][0]["workers"]))
    expected = ("failed", CAUSES[round_.fault], round_.rank, round_.workers)
    wrong = [f"expected {expected}, found {found}: {report['evidence']}"] * (found != expected)
    wrong += [f"left behind: {command}" for command in left_behind(folder)]
    struck = folder / "struck"
    return wrong, ended - float(struck.read_text()) if struck.exists() else float("nan")
