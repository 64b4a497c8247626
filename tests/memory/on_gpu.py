"""The network of `less_memory.py` and its capped device, for a MONAI Label task and a bundle."""

import os
import zlib
from pathlib import Path

from ignite.engine import Events
from monai.handlers import ValidationHandler
from monai.inferers import SlidingWindowInferer
from monai.transforms import RandSpatialCropd

from monai_ddp_ext.events import attached
from tests.gpu import capped
from tests.gpu.workers import less_memory
from tests.matrix import label_task, toy

CAP = "MEMORY_CAP"


class Net(less_memory.Net):
    def __init__(self):
        super().__init__()
        super().to(capped.device())

    def to(self, _):
        return self


class OnDevice:
    """A worker without CUDA chooses the CPU, so this moves the engines."""

    def attach(self, trainer):
        capped.set_cap(int(os.environ[CAP]) * less_memory.ACTIVATION)
        trainer.add_event_handler(Events.STARTED, self.started)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self.record)

    def started(self, trainer):
        self.evaluator = attached([trainer], ValidationHandler)[0].validator
        trainer.state.device = self.evaluator.state.device = capped.device()

    def record(self, trainer):
        weights = zlib.crc32(b"".join(each.cpu().numpy().tobytes() for each in trainer.network.state_dict().values()))
        Path(os.environ[toy.JOB], "result").write_text(f"{weights} {self.evaluator.state.metrics['val_mean_dice']}")


class Task(label_task.Task):
    def network(self, context):
        return Net()

    def train_pre_transforms(self, context):
        return [*self.val_pre_transforms(context), RandSpatialCropd(["image", "label"], less_memory.PATCH)]

    def val_pre_transforms(self, context):
        return super().train_pre_transforms(context)

    def train_post_transforms(self, context):
        return less_memory.postprocessing(capped.device())

    def val_inferer(self, context):
        return SlidingWindowInferer(less_memory.PATCH, 4, overlap=0)

    def train_handlers(self, context):
        return [*super().train_handlers(context), OnDevice()]

    def _device(self, context):
        super()._device(context)
        return capped.device()
