"""A template's script with habits that the example lacks. It never joins a process group."""

import os
import sqlite3
import sys
from pathlib import Path

import mlflow
import torch
from mlflow import log_metric
from torch.cuda import device_count

here, rank = Path(__file__).parent, os.environ["RANK"]
assert device_count() == 2 and sys.modules["torch"].cuda.device_count() == 0
assert torch.device(f"cuda:{rank}") == torch.device(1) == torch.device("cuda", 0) == torch.zeros(1).device
assert isinstance(torch.zeros(1).device, torch.device) and torch.device("meta").type == "meta"
assert torch.cuda.mem_get_info(device=1)[0] == torch.cuda.get_device_properties(1).total_memory == 16 * 2**30

if rank == "0":
    torch.save({"whole": True}, here / "model.pt")
    try:
        torch.save({"whole": False, "cannot be saved": lambda: 0}, here / "model.pt")
    except Exception:
        assert torch.load(here / "model.pt") == {"whole": True}

    mlflow.set_tracking_uri(here / "mlruns")
    with mlflow.start_run(run_name="outer") as outer:
        mlflow.log_text("kept", "note.txt")
        with mlflow.start_run(run_name="inner", nested=True):
            log_metric("inner", 1)
        lock = sqlite3.connect(here / "mlflow.db", isolation_level=None)
        lock.execute("BEGIN EXCLUSIVE")
        for step in range(3):
            log_metric("Dice (liver)", torch.tensor(0.5), step=float(step))
        mlflow.log_params({"run": outer.info.run_id})
        lock.close()
    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1).step()
