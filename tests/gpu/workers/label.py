"""Call a hardened MONAI Label train task as the server would. It starts its own two workers."""

import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from ignite.engine import Events
from monai import transforms
from monai.inferers import SimpleInferer
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monailabel.tasks.train.basic_train import BasicTrainTask

from monai_ddp_ext.label import harden
from tests.gpu.workers.results import record_network

KEYS = ("image", "label")


class Task(BasicTrainTask):
    def network(self, context):
        network = UNet(3, 1, 3, channels=(4, 8), strides=(2,), norm="batch")
        network.unused = torch.nn.Linear(1, 1)  # Stock DDP would stop at this.
        return network

    def optimizer(self, context):
        return torch.optim.Adam(context.network.parameters(), lr=0.02)

    def loss_function(self, context):
        return DiceCELoss(to_onehot_y=True, softmax=True)

    def train_pre_transforms(self, context):
        return [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            transforms.EnsureTyped(KEYS, device=context.device),  # The sample apps also cache on the GPU.
        ]

    def train_post_transforms(self, context):
        return [transforms.AsDiscreted(("pred", "label"), argmax=(True, False), to_onehot=3)]

    def val_inferer(self, context):
        return SimpleInferer()

    def finalize(self, context):
        super().finalize(context)
        context.trainer.add_event_handler(Events.COMPLETED, lambda: record_network(context.network))


def main(gpus):
    logging.basicConfig(level=logging.INFO)
    here = Path.cwd()
    labels = sorted(here.glob("studies/labels/final/*"))
    cases = [{"image": str(here / "studies" / label.name), "label": str(label)} for label in labels]
    paths = {"publish_path": str(here / "published.pt"), "stats_path": str(here / "stats.json")}
    task = Task(str(here / "model"), amp=True, **paths)
    task = harden({"kit": task}, {"ddp_ext.workers": "2", "ddp_ext.max_restarts": "0"})["kit"]
    request = {"model": "kit", "gpus": gpus, "max_epochs": 2, "val_split": 0.375, "tracking": "mlflow"}
    task({**request, "dataset": "CacheDataset", "dataloader": "ThreadDataLoader"}, SimpleNamespace(datalist=cases.copy))


if __name__ == "__main__":
    main(sys.argv[1])
