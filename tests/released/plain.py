"""Small trainings without a supervisor, which both `make_files.py` and the tests run."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer
from monai.handlers import LrScheduleHandler

from monai_ddp_ext.handlers import ResilienceHandler

EPOCHS = 4


class Interrupted(Exception):
    pass


def train(state_dir, interrupt_in=None, learning_rate=0.1, first_case=0):
    """Returns the epochs that it began, and its last weights. These depend on every state that a checkpoint holds."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(2, 4), torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
    )
    for weights in network.parameters():  # The same on every machine, as they go into each epoch's seed.
        weights.data = (torch.arange(weights.numel()).reshape(weights.shape) % 5 + 1) / 8
    optimizer = torch.optim.SGD(network.parameters(), learning_rate, momentum=0.5)
    cases = [{"name": f"case_{number}"} for number in range(first_case, first_case + 8)]
    loader = DataLoader(Dataset(cases, load), batch_size=4, shuffle=True)
    handlers = [LrScheduleHandler(torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)), ResilienceHandler(state_dir)]
    trainer = SupervisedTrainer("cpu", EPOCHS, loader, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers)
    epochs = []

    @trainer.on(Events.EPOCH_STARTED)
    def _():
        epochs.append(trainer.state.epoch)
        if trainer.state.epoch == interrupt_in:
            raise Interrupted

    trainer.run()
    return epochs, [value for each in network.state_dict().values() for value in each.flatten().tolist()]


def load(case):
    number = int(case["name"].removeprefix("case_"))
    return {"image": torch.tensor([number / 4, number % 3]), "label": torch.tensor([number % 2 / 1])}


class PartlyUsed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
        for weights in self.parameters():
            torch.nn.init.ones_(weights)

    def forward(self, image):
        return self.used(image)


def step(network):
    """Takes 0.25 off each weight of a `PartlyUsed` that is in use."""
    optimizer = torch.optim.SGD(network.parameters(), 0.25)
    optimizer.zero_grad()
    network(torch.ones(2)).sum().backward()
    optimizer.step()


@contextmanager
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
