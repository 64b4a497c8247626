"""A user's script that knows nothing of us: two unseeded folds. `folds.py OUT [FOLD:STEP to stop at] [own]`."""

import json
import os
import random
import signal
import sys
from pathlib import Path

assert not {"torch", "numpy", "monai", "ignite"} & sys.modules.keys()


def main(out, stop="", own=""):
    import torch
    from ignite.engine import Events
    from monai.data import DataLoader, Dataset, DistributedSampler
    from monai.engines import SupervisedTrainer

    torch.distributed.init_process_group("gloo")
    rank, result = torch.distributed.get_rank(), {"cases": [], "steps": [], "weights": []}

    def on_step(trainer, fold):
        result["steps"].append(f"{fold}:{trainer.state.iteration}")
        if result["steps"][-1] == stop:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        for fold in range(2):
            numbers = random.sample(range(1000), 8)
            data = Dataset([{"image": torch.full((2,), n / 1000), "label": torch.ones(2)} for n in numbers])
            layers = torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2)
            network = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
            loader = DataLoader(data, sampler=DistributedSampler(data))
            optimizer = torch.optim.Adam(network.parameters())
            trainer = SupervisedTrainer("cpu", 2, loader, network, optimizer, torch.nn.MSELoss(), decollate=False)
            trainer.add_event_handler(Events.ITERATION_COMPLETED, on_step, fold)
            if own:
                from monai_ddp_ext.handlers import ResilienceHandler

                ResilienceHandler(f"own_{fold}").attach(trainer)
            result["cases"].append(numbers)
            trainer.run()
            assert trainer.data_loader is loader and trainer.network is network
            result["weights"].append([each.tolist() for each in network.parameters()])
    finally:
        if rank == 0:
            Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
