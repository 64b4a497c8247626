"""Cause each failure under a stock launcher. `python -m tests.diagnose.make_logs [FAULT...]` rewrites `logs/`.

The fault `everyday` stands for all of `everyday.py`, and writes one file for the MONAI that is on the path.
"""

import os
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path

HERE = Path(__file__).parent
EITHER = {0, 1}

# fault, launcher, cause, the ranks that may be blamed
JOBS = [
    ("unused", "spawn", "unused_parameters", EITHER),
    ("twice", "torchrun", "ready_twice", EITHER),
    ("graph", "torchrun", "graph_changed", EITHER),
    ("bug", "torchrun", "exception", {1}),
    ("sigkill", "torchrun", "killed", {1}),
    ("sigsegv", "spawn", "killed", {1}),
    ("sigbus", "torchrun", "shared_memory", {1}),
    ("exit", "torchrun", "unknown", {1}),
    ("stall", "torchrun", "hang", {None}),
    ("loader_bus", "torchrun", "shared_memory", {1}),
    ("loader_killed", "torchrun", "killed", {1}),
    ("disk", "spawn", "disk_full", {1}),
    ("save", "torchrun", "disk_full", {1}),
    ("ram", "torchrun", "host_out_of_memory", {1}),
    ("nccl", "torchrun", "backend_unavailable", {1}),
    ("few_cases", "torchrun", "empty_batch", {1}),
    ("nan", "torchrun", "non_finite_loss", {1}),
    ("port", "torchrun", "port_in_use", {1}),
    ("empty_metric", "torchrun", "mlflow_store_damaged", {1}),
    ("torn_metric", "torchrun", "mlflow_store_damaged", {1}),
    ("empty_meta", "torchrun", "mlflow_store_damaged", {1}),
    ("locked", "torchrun", "database_locked", {1}),
    ("mlflow_refuses", "torchrun", "mlflow_file_store_refused", {1}),
    ("monai_refuses", "torchrun", "mlflow_file_store_refused", {1}),
    ("transform", "torchrun", "bad_case", {1}),
    ("ancdata", "torchrun", "open_files", {1}),
    ("lone_handler", "torchrun", "collective_mismatch", {0}),
    ("no_guard", "spawn", "missing_main_guard", EITHER),
    ("survived", "torchrun", None, {None}),
]


def stored(fault):
    return HERE / "logs" / f"{fault}.txt"


def run(fault, launcher):
    job = [str(HERE / "failing_job.py"), fault]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    return output_of([*job, "spawn"] if launcher == "spawn" else [*torchrun, *job])


def stored_everyday():
    """Each log, by MONAI's release and the fault's name."""
    return {
        (path.stem.partition("_")[2], name): log
        for path in sorted(HERE.glob("logs/everyday_*.txt"))
        for name, log in re.findall(r"^==== (.*)\n((?:(?!==== ).*\n)*)", path.read_text(), re.MULTILINE)
    }


def output_of(arguments):
    """What Python prints, without the names of this machine and its folders."""
    with tempfile.TemporaryDirectory() as folder:
        log = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout
    for name, neutral in {
        str(distribution("monai").locate_file("")): "/env/site-packages",
        sysconfig.get_path("purelib"): "/env/site-packages",
        sysconfig.get_path("stdlib"): "/env/lib",
        os.path.relpath(sysconfig.get_path("purelib"), Path(sys.prefix).parent): "/env/site-packages",
        sys.prefix: "/env",
        str(HERE): "/project",
        folder: "/project",
        socket.gethostname(): "node1",
    }.items():
        log = log.replace(name, neutral)
    return log


if __name__ == "__main__":
    for fault, launcher, *_ in JOBS:
        if fault in sys.argv or len(sys.argv) == 1:
            stored(fault).write_text(run(fault, launcher))
    if "everyday" in sys.argv or len(sys.argv) == 1:
        stored(f"everyday_monai_{version('monai')}").write_text(output_of([str(HERE / "everyday.py")]))
