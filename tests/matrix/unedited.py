"""A script that knows nothing of monai-ddp-ext: `unedited.py CASES`."""

import sys
from pathlib import Path

import torch
from monai.data import DataLoader, Dataset, DistributedSampler
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss
from monai.transforms import LoadImaged

from tests.matrix import toy

torch.distributed.init_process_group("gloo")
studies = Path(sys.argv[1])
cases = [{"image": str(studies / name), "label": str(studies / "labels/final" / name)} for name in toy.CASES]
dataset = Dataset(cases[toy.VALIDATED :], LoadImaged(["image", "label"], ensure_channel_first=True))
network = torch.nn.parallel.DistributedDataParallel(toy.Net())
SupervisedTrainer(
    "cpu",
    toy.EPOCHS,
    DataLoader(dataset, sampler=DistributedSampler(dataset), num_workers=1),
    network,
    torch.optim.Adam(network.parameters(), 0.01),
    DiceCELoss(to_onehot_y=True, softmax=True),
    train_handlers=[toy.Watcher()],
).run()
torch.distributed.destroy_process_group()
