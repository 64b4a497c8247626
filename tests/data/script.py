"""A user's loop on a divided list: `script.py FOLDER [CHANNELS]`. Each rank writes the images that it trained on."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from monai.data import CacheDataset, DataLoader, partition_dataset
from monai.losses import DiceLoss
from monai.transforms import LoadImaged

from monai_ddp_ext import AutoDDP

folder, channels = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
dist.init_process_group("gloo")
cases = json.loads((folder / "cases.json").read_text())
own = partition_dataset(cases, num_partitions=dist.get_world_size(), even_divisible=True)[dist.get_rank()]
loader = DataLoader(CacheDataset(own, LoadImaged(["image", "label"], ensure_channel_first=True), progress=False))
network = AutoDDP(torch.nn.Conv3d(channels, 3, 1))
optimizer, seen = torch.optim.SGD(network.parameters(), 0.1), []
for batch in loader:
    optimizer.zero_grad()
    DiceLoss(to_onehot_y=True, softmax=True)(network(batch["image"]), batch["label"]).backward()
    optimizer.step()
    seen += batch["image"].meta["filename_or_obj"]
(folder / f"seen_{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
