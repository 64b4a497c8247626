"""A MONAI trainer that takes milliseconds, with a choice of data, settings and handlers."""

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer
from monai.handlers import LrScheduleHandler
from torch import nn

from monai_ddp_ext.handlers import ResilienceHandler


class Crash(Exception):
    pass


def load(case):
    return {"image": torch.tensor([1.0, 2.0]), "label": torch.ones(2)}


def numbered(numbers):
    return Dataset([{"image": torch.full((2,), n / 8), "label": torch.ones(2)} for n in numbers])


def build(folder, data=None, *, epochs=6, loss=None, optimizer=None, scheduler=None, network=None, **loading):
    torch.manual_seed(0)
    network = network() if network else nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = optimizer(network) if optimizer else torch.optim.Adam(network.parameters(), 0.01)
    trainer = SupervisedTrainer(
        "cpu",
        epochs,
        DataLoader(numbered(range(8)) if data is None else data, batch_size=4, **loading),
        network,
        optimizer,
        loss or nn.MSELoss(),
        train_handlers=[LrScheduleHandler(scheduler(optimizer), print_lr=False)] if scheduler else [],
        decollate=False,
    )
    trainer.epochs_run = []
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: trainer.epochs_run.append(trainer.state.epoch))
    ResilienceHandler(folder).attach(trainer)
    return trainer


def crash(trainer, epoch=4):
    @trainer.on(Events.EPOCH_STARTED(once=epoch))
    def fail():
        raise Crash

    with pytest.raises(Crash):
        trainer.run()


def first_epoch(trainer):
    trainer.run()
    return trainer.epochs_run[0]
