"""A stock two-worker job that really fails: `failing_job.py FAULT` under torchrun, or `failing_job.py FAULT spawn`."""

import errno
import logging
import os
import resource
import signal
import socket
import sqlite3
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class Net(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0
        self.first, self.second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    def forward(self, x):
        self.steps += 1
        x = self.first(x)
        if self.fault == "unused" or (self.fault == "graph" and self.steps > 1):
            return x
        if self.fault == "twice":
            return checkpoint(self.second, checkpoint(self.second, x, use_reentrant=True), use_reentrant=True)
        return self.second(x)


class Dying(torch.utils.data.Dataset):
    def __init__(self, how):
        self.how = how

    def __len__(self):
        return 2

    def __getitem__(self, index):
        os.kill(os.getpid(), self.how)
        time.sleep(60)


def damaged_store(file, content):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    from mlflow import MlflowClient

    client = MlflowClient(Path("mlruns").absolute().as_uri())
    run = client.create_run("0").info.run_id
    client.log_metric(run, "train_loss", 0.5)
    Path("mlruns", "0", run, file).write_text(content)
    client.search_runs(["0"])


def locked_database():
    holder = sqlite3.connect("mlflow.db")
    holder.execute("BEGIN EXCLUSIVE")
    sqlite3.connect("mlflow.db", timeout=0).execute("CREATE TABLE metrics (value)")


def refused_by_mlflow():
    from mlflow import MlflowClient

    MlflowClient(Path("mlruns").absolute().as_uri()).create_run("0")


def refused_by_monai():
    from monai.handlers import MLFlowHandler

    MLFlowHandler(Path("mlruns").absolute().as_uri())


def missing_image():
    from monai.data import DataLoader, Dataset
    from monai.transforms import Compose, LoadImaged

    list(DataLoader(Dataset([{"image": "gone.nii.gz"}], Compose([LoadImaged("image")])), num_workers=1))


def too_few_cases():
    from monai.data import partition_dataset

    partition_dataset(["one case"], num_partitions=2)


def nan_gradient():
    with torch.autograd.detect_anomaly():
        (torch.zeros(1, requires_grad=True).sqrt() * 0).sum().backward()


def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dist.TCPStore("127.0.0.1", taken.getsockname()[1], is_master=True)


def hoarded_batches():
    """Each tensor from a loader's worker holds a descriptor for as long as it lives."""
    batches = iter(torch.utils.data.DataLoader(range(10_000), num_workers=1))
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    list(batches)


def share_loss():
    dist.barrier()


def survived():
    try:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError:
        logging.exception("The preview was not written")


FAULTS = {
    "bug": lambda: {}["label"],
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sigsegv": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "sigbus": lambda: os.kill(os.getpid(), signal.SIGBUS),
    "exit": lambda: os._exit(3),
    "stall": lambda: time.sleep(60),
    "loader_bus": lambda: list(torch.utils.data.DataLoader(Dying(signal.SIGBUS), num_workers=1)),
    "loader_killed": lambda: list(torch.utils.data.DataLoader(Dying(signal.SIGKILL), num_workers=1)),
    "disk": lambda: Path("/dev/full").write_bytes(b"weights"),
    "save": lambda: torch.save(torch.zeros(10**5), "/dev/full"),
    "ram": lambda: torch.empty(2**58, dtype=torch.uint8),
    "nccl": lambda: torch.zeros(1).cuda(),
    "few_cases": too_few_cases,
    "nan": nan_gradient,
    "port": busy_port,
    "empty_metric": lambda: damaged_store("metrics/train_loss", ""),
    "torn_metric": lambda: damaged_store("metrics/train_loss", "1700000000000 0.5 50.0\n"),
    "empty_meta": lambda: damaged_store("meta.yaml", ""),
    "locked": locked_database,
    "mlflow_refuses": refused_by_mlflow,
    "monai_refuses": refused_by_monai,
    "transform": missing_image,
    "ancdata": hoarded_batches,
    "survived": survived,
}


def train(rank, fault):
    from ignite.engine import Engine, Events

    logging.basicConfig(level=logging.INFO, format="[%(asctime)s] [%(levelname)s] (%(name)s) - %(message)s")
    rendezvous = {"init_method": Path("rendezvous").absolute().as_uri()} if "spawn" in sys.argv else {}
    timeout = {"timeout": timedelta(seconds=10)} if fault == "lone_handler" else {}
    dist.init_process_group("gloo", rank=rank, world_size=2, **rendezvous, **timeout)
    group = dist.new_group(timeout=timedelta(seconds=3)) if fault == "stall" else None
    net = DistributedDataParallel(Net(fault), process_group=group, static_graph=fault == "graph")

    def step(engine, batch):
        if rank == 1 and engine.state.iteration == 2 and fault in FAULTS:
            FAULTS[fault]()
        loss = net(batch).sum()
        loss.backward()
        logging.info(f"Epoch: 1/1, Iter: {engine.state.iteration}/4 -- train_loss: {loss.item():.4f}")

    engine = Engine(step)
    if rank == 0 and fault == "lone_handler":
        engine.add_event_handler(Events.ITERATION_COMPLETED, share_loss)
    engine.run([torch.ones(1, 2)] * 4)
    dist.destroy_process_group()


if __name__ == "__main__" or sys.argv[1] == "no_guard":
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(train, args=(sys.argv[1],), nprocs=2)
    else:
        train(int(os.environ["RANK"]), sys.argv[1])
