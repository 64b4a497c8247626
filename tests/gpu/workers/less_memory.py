"""A script that knows nothing of monai-ddp-ext, and whose training and validation both need more than the cap.

`less_memory.py BATCH_SIZE [CAP]`. The cap counts activations of one layer for one patch. A step holds about 25 of them
for each sample, or 4 with the activations in RAM. Four windows hold 8, and a whole validation case about 10.
"""

import json
import sys
from pathlib import Path

import torch
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import MeanDice, ValidationHandler, from_engine
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.transforms import AsDiscreted, Compose, EnsureTyped
from torch import nn

from tests.gpu import capped

CHANNELS, LAYERS, CLASSES = 16, 24, 3
PATCH = 96 if torch.cuda.is_available() else 16
ACTIVATION = CHANNELS * PATCH**3 * 4  # bytes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv3d(1, CHANNELS, 1), nn.Conv3d(CHANNELS, CLASSES, 1)
        self.layers = nn.ModuleList(nn.Conv3d(CHANNELS, CHANNELS, 1) for _ in range(LAYERS))
        for layer in self.layers:  # or so deep a network would give one answer for every voxel
            nn.init.orthogonal_(layer.weight)

    def forward(self, image):
        features = self.first(image)
        for layer in self.layers:
            features = layer(features)
        return self.last(features.tanh())


def postprocessing(device):
    """As in MONAI Label's sample apps, it begins by moving the prediction to the GPU."""
    return [EnsureTyped("pred", device=device), AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=CLASSES)]


def cases(count, edge):
    images = [torch.rand(1, edge, edge, edge, generator=torch.Generator().manual_seed(n)) for n in range(count)]
    return Dataset([{"image": MetaTensor(image * 3), "label": MetaTensor((image * 3).floor())} for image in images])


def main(batch_size, cap=None):
    device = capped.device()
    if cap:
        capped.set_cap(cap * ACTIVATION)
    torch.backends.cudnn.allow_tf32 = False  # Its rounding depends on the kernel, and that on the memory left.
    network = Net().to(device)
    evaluator = SupervisedEvaluator(
        device,
        DataLoader(cases(1, 3 * PATCH)),
        network,
        inferer=SlidingWindowInferer(PATCH, sw_batch_size=4, overlap=0),
        postprocessing=Compose(postprocessing(device)),
        key_val_metric={"dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
    )
    SupervisedTrainer(
        device,
        2,
        DataLoader(cases(2 * batch_size, PATCH), batch_size=batch_size, shuffle=True),
        network,
        torch.optim.SGD(network.parameters(), 0.01, momentum=0.9),
        DiceCELoss(to_onehot_y=True, softmax=True),
        train_handlers=[ValidationHandler(1, evaluator)],
    ).run()
    weights = torch.cat([each.detach().cpu().flatten() for each in network.parameters()])
    Path("result.json").write_text(json.dumps({"dice": evaluator.state.metrics["dice"], "weights": weights.tolist()}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
