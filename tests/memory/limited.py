"""A script that knows nothing of monai-ddp-ext: `limited.py CASES MIB_A_CASE KEYS LOADER_WORKERS [MIB_AT_STEP_3]`."""

import sys
import zlib
from pathlib import Path

import torch
from ignite.engine import Events
from monai.data import CacheDataset, DataLoader, DistributedSampler
from monai.engines import SupervisedTrainer
from monai.transforms import RandGaussianNoised, Transform


class Load(Transform):
    def __call__(self, number):
        generator = torch.Generator().manual_seed(number)
        more = {f"more_{key}": torch.ones(mib * 2**18 // keys) for key in range(keys)}
        return {"image": torch.rand(1, 4, generator=generator), "label": torch.rand(1, 4, generator=generator), **more}


count, mib, keys, workers, *late = map(int, sys.argv[1:])
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
dataset = CacheDataset(range(count), [Load(), RandGaussianNoised("image", 1)], progress=False, copy_cache=False)
network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
loader = DataLoader(dataset, sampler=DistributedSampler(dataset), num_workers=workers)
trainer = SupervisedTrainer("cpu", 2, loader, network, torch.optim.Adam(network.parameters()), torch.nn.MSELoss())
trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: torch.ones(sum(late) * 2**18))
trainer.run()
Path("weights").write_text(str(zlib.crc32(network.module.weight.detach().numpy().tobytes())))
torch.distributed.destroy_process_group()
