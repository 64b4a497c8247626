"""A training that uses all that an exact resume must restore, as a MONAI trainer and as a loop of one's own."""

import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import torch
from ignite.engine import Events
from ignite.metrics import RunningAverage
from monai import data, transforms
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import MeanAbsoluteError, SmartCacheHandler, ValidationHandler
from torch import nn

from monai_ddp_ext import AutoDDP, Resumable, collectives
from monai_ddp_ext.handlers import ResilienceHandler
from monai_ddp_ext.options import Options
from monai_ddp_ext.training.context import WorkerContext

EPOCHS, CASES = 3, 12


@dataclass
class Toy:
    folder: object
    every: object = "auto"
    dataset: object = data.Dataset
    loader: object = data.DataLoader
    loading: dict = field(default_factory=dict)
    on_step: object = None  # called with the number of steps done
    on_validation: object = None
    accumulation: int = 4  # so it also spans the end of an epoch

    def build(self):
        torch.manual_seed(0)
        self.log = SimpleNamespace(steps=[], cases=[], loaded=[], scores=[], ending=None)
        cases = [{"name": f"c{n}", "image": torch.randn(1, 8), "label": torch.randn(1, 8)} for n in range(CASES)]
        self.network = nn.Sequential(nn.Conv1d(1, 3, 1), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Conv1d(3, 1, 1))
        self.model = AutoDDP(self.network) if collectives.size() > 1 else self.network
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.05)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        chain = [transforms.RandGaussianNoised("image", prob=0.7), transforms.RandFlipd(["image", "label"], 0.5, 0)]
        chain += [self._note] if self.loader is data.ThreadDataLoader else [self._note, _from_global_generators]
        dataset = self.dataset(cases[collectives.rank() :: collectives.size()], transforms.Compose(chain))
        self.batches = self.loader(dataset, batch_size=2, shuffle=True, **self.loading)
        self.context = replace(WorkerContext.inherited(self.folder), options=Options(checkpoint_every=self.every))

    def _note(self, case):
        self.log.loaded.append(case["name"])
        return case

    def step(self, number, batch):
        self.log.steps.append(number)
        self.log.cases += batch["name"]
        self.model.train()
        updates = number % self.accumulation == 0
        with torch.enable_grad() if updates or self.model is self.network else self.model.no_sync():
            prediction = self.model(batch["image"])
            loss = (prediction - batch["label"]).square().mean()
            self.scaler.scale(loss).backward()
        if updates:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        if self.on_step:
            self.on_step(number)
        return {"pred": prediction.detach(), "label": batch["label"], "loss": loss.item()}

    def as_trainer(self):
        self.build()
        validation = data.DataLoader([{"image": torch.ones(1, 8)}] * 2)
        evaluator = SupervisedEvaluator("cpu", validation, self.network, decollate=False)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._validate)
        dataset = self.batches.dataset
        self.trainer = trainer = SupervisedTrainer(
            *("cpu", EPOCHS, self.batches, self.model, self.optimizer, nn.MSELoss()),
            iteration_update=lambda engine, batch: self.step(engine.state.iteration, batch),
            key_train_metric={"error": MeanAbsoluteError(output_transform=lambda out: (out["pred"], out["label"]))},
            train_handlers=[ValidationHandler(1, evaluator)]
            + ([SmartCacheHandler(dataset)] if isinstance(dataset, data.SmartCacheDataset) else []),
            decollate=False,
        )
        RunningAverage(output_transform=lambda out: out["loss"]).attach(trainer, "loss")
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: self.scheduler.step())
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.log.scores.append(dict(trainer.state.metrics)))
        handler = ResilienceHandler(self.folder, state={"scheduler": self.scheduler, "own_scaler": self.scaler})
        handler._context = self.context
        handler.attach(trainer)
        trainer.run()

    def as_loop(self):
        self.build()
        totals = {}
        objects = {"network": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        training = Resumable(self.folder, **objects, scaler=self.scaler, totals=totals)
        training._context = self.context
        for epoch in training.epochs(EPOCHS):
            self.scheduler.step()
            totals["loss"] = 0
            for batch in training.batches(self.batches):
                totals["loss"] += self.step(epoch * len(self.batches) + training.step + 1, batch)["loss"]
            self._validate()
            self.log.scores.append(dict(totals) if collectives.rank() == 0 else None)

    def _validate(self):
        if self.on_validation:
            self.on_validation(self.log.steps[-1])

    def run(self, form):
        """What it did, and how it ended."""
        try:
            getattr(self, form)()
        except (SystemExit, KeyboardInterrupt, Crash) as ending:
            self.log.ending = repr(ending)
        self.log.weights = [each.tolist() for each in self.network.state_dict().values()]
        return self.log


class Crash(Exception):
    pass


def _from_global_generators(case):
    return {**case, "image": case["image"] + random.random() + np.random.rand() + torch.rand(())}
