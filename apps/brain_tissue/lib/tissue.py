"""The network, and how it is trained and served."""

from typing import Any

import torch
from monai import transforms
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.networks.nets import UNETR
from monailabel.interfaces.tasks.infer_v2 import InferType
from monailabel.tasks.infer.basic_infer import BasicInferTask
from monailabel.tasks.train.basic_train import BasicTrainTask, Context
from monailabel.transform.post import Restored

LABELS = {"grey_matter": 1, "white_matter": 2}
CLASSES = len(LABELS) + 1
PATCH = (16, 16, 16)


def small_unetr() -> UNETR:
    """Small enough for a CPU. As in every UNETR, some parameters get no gradient, and so stock DDP stops on it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return UNETR(1, CLASSES, PATCH, feature_size=8, hidden_size=32, mlp_dim=64, num_heads=2, norm_name="batch")


def load(*keys: str) -> list[Any]:
    return [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.ScaleIntensityRangePercentilesd("image", lower=0, upper=99.5, b_min=0, b_max=1),
        # Grey and white matter lie in the upper half.
        transforms.ScaleIntensityRanged("image", a_min=0.5, a_max=1, b_min=-2, b_max=2, clip=True),
    ]


def windows() -> SlidingWindowInferer:
    return SlidingWindowInferer(PATCH, sw_batch_size=32, overlap=0)


class TissueTrain(BasicTrainTask):
    def __init__(self, model_dir: str, network: torch.nn.Module, **kwargs: Any) -> None:
        self._network = network
        config = {"max_epochs": 15, "val_split": 0.25, "dataset": ["CacheDataset", "Dataset"]}
        super().__init__(model_dir, "Train grey and white matter segmentation", config=config, amp=False, **kwargs)

    def network(self, context: Context) -> torch.nn.Module:
        return self._network

    def optimizer(self, context: Context) -> torch.optim.Optimizer:
        return torch.optim.AdamW(context.network.parameters(), lr=0.01)

    def loss_function(self, context: Context) -> torch.nn.Module:
        return DiceCELoss(to_onehot_y=True, softmax=True, batch=True)

    def train_pre_transforms(self, context: Context) -> list[Any]:
        keys = ("image", "label")
        return [
            *load(*keys),
            transforms.SpatialPadd(keys, PATCH),
            transforms.RandSpatialCropSamplesd(keys, PATCH, num_samples=6),
            transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
            transforms.SelectItemsd(keys),
        ]

    def val_pre_transforms(self, context: Context) -> list[Any]:
        return [*load("image", "label"), transforms.SelectItemsd(("image", "label"))]

    def train_post_transforms(self, context: Context) -> list[Any]:
        return [transforms.AsDiscreted(("pred", "label"), argmax=(True, False), to_onehot=CLASSES)]

    def val_inferer(self, context: Context) -> SlidingWindowInferer:
        return windows()


class TissueInfer(BasicInferTask):
    def __init__(self, path: str, network: torch.nn.Module) -> None:
        super().__init__(path, network, InferType.SEGMENTATION, LABELS, 3, "Grey and white matter in T1 MRI")

    def pre_transforms(self, data: Any = None) -> list[Any]:
        return load("image")

    def inferer(self, data: Any = None) -> SlidingWindowInferer:
        return windows()

    def post_transforms(self, data: Any = None) -> list[Any]:
        return [transforms.AsDiscreted("pred", argmax=True), Restored("pred", ref_image="image")]
