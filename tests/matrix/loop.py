"""A user's own loop: `loop.py CASES STATE_DIR`."""

import sys
from pathlib import Path

import torch
from monai.data import DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.transforms import LoadImaged

from monai_ddp_ext import Resumable
from tests.matrix import toy

studies, state_dir = sys.argv[1:]
cases = [{"image": str(Path(studies, name)), "label": str(Path(studies, "labels/final", name))} for name in toy.CASES]
dataset = Dataset(cases[toy.VALIDATED :], LoadImaged(["image", "label"], ensure_channel_first=True))
loader = DataLoader(dataset, shuffle=True, num_workers=1)
torch.manual_seed(0)
network = toy.Net()
optimizer = torch.optim.Adam(network.parameters(), 0.01)

training = Resumable(state_dir, network=network, optimizer=optimizer)
for epoch in training.epochs(toy.EPOCHS):
    for batch in training.batches(loader):
        optimizer.zero_grad()
        DiceCELoss(to_onehot_y=True, softmax=True)(network(batch["image"]), batch["label"]).backward()
        optimizer.step()
        toy.on_step(epoch * len(loader) + training.step + 1, network)
