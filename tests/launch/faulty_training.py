"""A small training in plain torch that suffers one fault: `faulty_training.py FOLDER FAULT RANK MOMENT BEATS`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from monai_ddp_ext.launch import heartbeat

folder, fault, victim, moment, beats = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4], sys.argv[5]
rank = int(os.environ["RANK"])


def reach(now, phase=None):
    if phase and beats == "beats":
        heartbeat(phase)
    if now != moment or rank != victim:
        return
    (folder / "struck").write_text(str(time.time()))
    if fault == "exception":
        raise ValueError("a label is out of range")
    if fault == "full_disk":
        with open("/dev/full", "wb", buffering=0) as full:
            torch.save(torch.zeros(1000), full)
    os.kill(os.getpid(), getattr(signal, fault))


subprocess.Popen(["sleep", "600"], start_new_session=True)  # a grandchild that no process group holds
reach("start")
dist.init_process_group("gloo")
network = torch.nn.Linear(8, 1)  # torch's DDP would double the time of a round, by what it imports
loader = torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4, num_workers=1, persistent_workers=True)
for epoch in range(3):
    for step, batch in enumerate(loader):
        reach("mid_epoch" if (epoch, step) == (1, 2) else None, "train")
        network(batch).square().mean().backward()
        dist.all_reduce(network.weight.grad)
    with torch.no_grad():
        for batch in loader:
            reach("validation" if epoch == 1 else None, "validate")
            dist.all_reduce(network(batch).sum())
    reach("saving" if epoch == 1 else None, "save")
    torch.save(network.state_dict(), folder / f"weights_{rank}.pt")
    dist.barrier()
dist.destroy_process_group()
