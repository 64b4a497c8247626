"""The project's own bundle with a few small blocks of real MRI, and a way to make it fail."""

import json
import shutil
from pathlib import Path

from monai_ddp_ext.demo.cases import cut_cases

BUNDLE = Path(__file__).parents[2] / "apps" / "tissue_bundle"

FAULTS = '''
import os, pathlib, signal
import torch.distributed as dist
from ignite.engine import Events


class Faults:
    """If the bundle's folder has a file `kill` or `raise`, the last rank does so once in epoch 2."""

    def attach(self, trainer):
        trainer.add_event_handler(Events.EPOCH_STARTED(once=2), self.strike)

    def strike(self):
        if dist.is_initialized():
            dist.barrier()  # Rank 0 may still be writing the checkpoint of epoch 1.
        for fault in (pathlib.Path(__file__).parents[1] / name for name in ("kill", "raise")):
            if fault.exists() and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
                fault.unlink()
                if fault.name == "raise":
                    raise ValueError("the scanner is on fire")
                os.kill(os.getpid(), signal.SIGKILL)
'''


def copy_bundle(folder):
    """A copy with faults to plant, smaller patches, and eight cases in `studies`."""
    shutil.copytree(BUNDLE / "configs", folder / "configs")
    (folder / "scripts").mkdir()
    (folder / "scripts" / "__init__.py").write_text(FAULTS)
    for name in ("inference", "train"):
        config = json.loads((folder / "configs" / f"{name}.json").read_text()) | {"patch": 16}
        config.get("train", {}).get("handlers", []).insert(0, {"_target_": "scripts.Faults"})
        (folder / "configs" / f"{name}.json").write_text(json.dumps(config))
    cut_cases(folder / "studies", count=8, block=(16, 16, 16))
    return folder
