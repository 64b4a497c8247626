"""A user's own training: `script.py CASES STATE_DIR TRACKING_URI`."""

import logging
import sys
from pathlib import Path

import torch
from monai.data import DataLoader, Dataset, DistributedSampler
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, MeanDice, ValidationHandler, from_engine
from monai.losses import DiceCELoss
from monai.transforms import AsDiscreted, LoadImaged

from monai_ddp_ext import AutoDDP, worker_device
from monai_ddp_ext.handlers import MLFlowHandler, ResilienceHandler
from tests.matrix import toy


def main(studies, state_dir, tracking_uri):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    device = worker_device()
    torch.distributed.init_process_group("gloo")
    network = AutoDDP(toy.Net().to(device))
    cases = [
        {"image": str(Path(studies, name)), "label": str(Path(studies, "labels/final", name))} for name in toy.CASES
    ]
    load = LoadImaged(["image", "label"], ensure_channel_first=True)
    training, validation = Dataset(cases[toy.VALIDATED :], load), Dataset(cases[: toy.VALIDATED], load)
    evaluator = SupervisedEvaluator(
        device,
        DataLoader(validation),
        network,
        postprocessing=AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3),
        key_val_metric={"val_mean_dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
        val_handlers=[
            MLFlowHandler(tracking_uri, iteration_log=False),
            CheckpointSaver(state_dir, {"model": network}, save_key_metric=True, key_metric_filename="model.pt"),
        ],
    )
    SupervisedTrainer(
        device,
        toy.EPOCHS,
        DataLoader(training, sampler=DistributedSampler(training)),
        network,
        torch.optim.Adam(network.parameters(), 0.01),
        DiceCELoss(to_onehot_y=True, softmax=True),
        train_handlers=[
            toy.Watcher(),
            ValidationHandler(1, evaluator),
            MLFlowHandler(tracking_uri, output_transform=from_engine(["loss"], first=True), close_on_complete=True),
            ResilienceHandler(state_dir),
        ],
    ).run()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
