"""Rounds of a tiny training in this process. The network is one number, and the score says how near it is to 1."""

import uuid
from dataclasses import replace

import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, MeanAbsoluteError, ValidationHandler, from_engine

from monai_ddp_ext import collectives
from monai_ddp_ext.instrument.engines import instrument_trainer
from monai_ddp_ext.options import Options
from monai_ddp_ext.publishing.publisher import Publisher
from monai_ddp_ext.publishing.round import Round
from monai_ddp_ext.publishing.store import ModelStore
from monai_ddp_ext.training.context import WorkerContext


class Net(torch.nn.Module):
    def __init__(self, value=0.0, size=1):
        super().__init__()
        self.value = torch.nn.Parameter(torch.full((size,), float(value)))

    def forward(self, image):
        return image * self.value.mean()


class Nearness(MeanAbsoluteError):
    def compute(self):
        return 1 - super().compute()


def load(case):
    if "bad" in case["image"]:
        raise EOFError("the file is cut short")
    return {"image": torch.ones(1, 2), "label": torch.ones(1, 2) * case.get("target", 1.0)}


def loader(cases):
    cases = [{"image": f"/studies/{case}.nii.gz"} if isinstance(case, str) else case for case in cases]
    return DataLoader(Dataset(cases, load))


class Lab:
    """As a bundle does, the saver writes straight to the served file."""

    def __init__(self, folder):
        self.served, self.state_dir = folder / "my app" / "model" / "net.pt", folder / "state"
        self.served.parent.mkdir(parents=True)
        (folder / "my app" / "main.py").touch()
        self.store = ModelStore(self.served)

    def put(self, value, path=None, size=1):
        torch.save(Net(value, size).state_dict(), path or self.served)

    @property
    def value(self):
        return round(torch.load(self.served)["value"][0].item(), 4)

    @property
    def numbers(self):
        return [version.number for version in self.store.read().versions]

    def build(self, values, val=("v1", "v2"), on_trainer=None, saver=None, evaluator=None, **settings):
        """A trainer whose network has `values[n]` after epoch n + 1. `on_trainer` are the arguments of its saver."""
        network = Net()
        best = {"save_key_metric": True, "key_metric_filename": self.served.name, **(saver or {})}
        saving = CheckpointSaver(str(self.served.parent), {"model": network}, **(on_trainer or best))
        savers = [saving] if collectives.rank() == 0 else []
        metric = {"key_val_metric": {"near": Nearness(output_transform=from_engine(["pred", "label"]))}}
        self.evaluator = SupervisedEvaluator(
            "cpu", loader(val), network, val_handlers=[] if on_trainer else savers, **metric | (evaluator or {})
        )
        trainer = SupervisedTrainer(
            "cpu",
            len(values),
            loader(["t1", "t2", "t3"]),
            network,
            torch.optim.SGD(network.parameters(), 0),
            torch.nn.MSELoss(),
            train_handlers=[ValidationHandler(2 if on_trainer else 1, self.evaluator), *(savers if on_trainer else [])],
        )

        @trainer.on(Events.ITERATION_COMPLETED)
        def take_value():
            if (value := values[trainer.state.epoch - 1]) is None:
                raise ValueError("the scanner is on fire")
            network.value.data.fill_(value)

        self.round = replace(Round(self.served, self.state_dir, "safe", "Net"), **settings)
        context = WorkerContext(self.state_dir, uuid.uuid4().hex, options=Options(cases="off"))
        instrument_trainer(trainer, context)
        Publisher(self.round, context).attach(trainer)
        return trainer

    def train(self, *values, **settings):
        """Returns the closing lines."""
        self.build(values, **settings).run()
        return self.said()

    def said(self):
        return "\n".join(self.round.take_outcome().lines) if collectives.rank() == 0 else None
