"""An app's own train task, for MONAI Label."""

import torch
from monai.inferers import SimpleInferer
from monai.losses import DiceCELoss
from monai.transforms import AsDiscreted, LoadImaged
from monailabel.tasks.train.basic_train import BasicTrainTask

from tests.matrix import toy


class Task(BasicTrainTask):
    def network(self, context):
        return toy.Net()

    def optimizer(self, context):
        return torch.optim.Adam(context.network.parameters(), 0.01)

    def loss_function(self, context):
        return DiceCELoss(to_onehot_y=True, softmax=True)

    def train_pre_transforms(self, context):
        return [LoadImaged(["image", "label"], ensure_channel_first=True)]

    def train_post_transforms(self, context):
        return [AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3)]

    def val_inferer(self, context):
        return SimpleInferer()

    def train_handlers(self, context):
        return [*super().train_handlers(context), toy.Watcher()]
