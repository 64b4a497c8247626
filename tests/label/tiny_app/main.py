"""An app that trains in a second. Its models differ only in name, so that `conf` can give each its worker count."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from ignite.engine import Events
from monai import transforms
from monai.inferers import SimpleInferer
from monai.losses import DiceCELoss
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.tasks.infer_v2 import InferType
from monailabel.tasks.infer.basic_infer import BasicInferTask
from monailabel.tasks.train.basic_train import BasicTrainTask
from monailabel.transform.post import Restored

MODELS = ("one", "two", "three", "v1.2")
KEYS = ("image", "label")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(
            torch.nn.Conv3d(1, 4, 3, padding=1),
            torch.nn.BatchNorm3d(4),
            torch.nn.Dropout(0.1),
            torch.nn.Conv3d(4, 3, 1),
        )
        self.forgotten = torch.nn.Linear(1, 1)

    def forward(self, image):
        return self.body(image)


def load(keys):
    return [transforms.LoadImaged(keys, ensure_channel_first=True), transforms.NormalizeIntensityd("image")]


class Train(BasicTrainTask):
    def __init__(self, folder, network, faults, **kwargs):
        self._network, self.faults = network, faults
        self.make_loss = lambda: DiceCELoss(to_onehot_y=True, softmax=True)  # Plain pickle cannot send this.
        super().__init__(folder, amp=False, config={"max_epochs": 2}, **kwargs)

    def network(self, context):
        if context.request.get("frozen"):
            self._network.body[1].momentum = 0
        return self._network

    def optimizer(self, context):
        return torch.optim.Adam(context.network.parameters(), lr=0 if context.request.get("frozen") else 0.02)

    def loss_function(self, context):
        return self.make_loss()

    def train_pre_transforms(self, context):
        return [*load(KEYS), transforms.RandSpatialCropd(KEYS, 8), transforms.RandGaussianNoised("image", prob=0.5)]

    def val_pre_transforms(self, context):
        return load(KEYS)

    def train_post_transforms(self, context):
        return [transforms.AsDiscreted(("pred", "label"), argmax=(True, False), to_onehot=3)]

    def val_inferer(self, context):
        return SimpleInferer()

    def finalize(self, context):
        super().finalize(context)
        for engine, phase in ((context.trainer, "train"), (context.evaluator, "validate")):
            if engine:
                engine.add_event_handler(Events.ITERATION_COMPLETED, self.misbehave, phase, context)

    def misbehave(self, phase, context):
        """Each file in `faults/` is one fault, which happens once."""
        time.sleep(context.request.get("seconds_a_step", 0))
        for path in Path(self.faults).glob(f"rank{context.local_rank}_{phase}_{context.trainer.state.epoch}.json"):
            kind = json.loads(path.read_text())
            path.unlink()
            if kind == "raise":
                raise ValueError("the scanner is on fire")
            if kind == "wait":
                time.sleep(3600)
            os.kill(os.getpid(), getattr(signal, kind, signal.SIGTERM))  # Windows has no SIGKILL.


class Infer(BasicInferTask):
    def pre_transforms(self, data=None):
        return load("image")

    def post_transforms(self, data=None):
        return [transforms.AsDiscreted("pred", argmax=True), Restored("pred", ref_image="image")]


class TinyApp(MONAILabelApp):
    def path(self, *parts):
        return os.path.join(self.app_dir, "model", *parts)

    def init_infers(self):
        labels = {"grey": 1, "white": 2}
        return {name: Infer(self.path(f"{name}.pt"), Net(), InferType.SEGMENTATION, labels, 3, "") for name in MODELS}

    def init_trainers(self):
        faults = self.path("faults")
        return {name: Train(self.path(name), Net(), faults, publish_path=self.path(f"{name}.pt")) for name in MODELS}
