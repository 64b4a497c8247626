"""Parts that a template's config can name, to watch its workers and to make them fail."""

import os
import signal
import zlib
from pathlib import Path

import torch
from monai.networks.nets import SegResNet


class WithSpareHead(SegResNet):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.spare = torch.nn.Linear(2, 2)


class Watched(torch.optim.AdamW):
    """Writes a checksum of its weights before its first step and after each, and each step's number and rate.

    `FAULT` is "kind:rank:step", and strikes in the first attempt only.
    """

    def __init__(self, params, lr=0.01, **_):
        super().__init__(params, lr)
        self.steps = 0

    def step(self, closure=None):
        attempt, rank = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
        kind, _, when = os.environ.get("FAULT", "").partition(":")
        if attempt == "0" and when == f"{rank}:{self.steps}":
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        with (Path(os.environ["WATCH"]) / f"weights-{attempt}-{rank}").open("a") as log:
            if not self.steps:
                print(self.checksum(), file=log)
            super().step(closure)
            print(self.checksum(), file=log)
        with (Path(os.environ["WATCH"]) / f"steps-{attempt}-{rank}").open("a") as log:
            print(int(max(state["step"] for state in self.state.values())), self.param_groups[0]["lr"], file=log)
        self.steps += 1

    def checksum(self):
        return zlib.crc32(b"".join(each.detach().cpu().numpy().tobytes() for each in self.param_groups[0]["params"]))
