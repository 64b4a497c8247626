"""A toy training in each shape that bundles have, and ranks that run it as torchrun's would, but forked."""

import json
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import traceback
from pathlib import Path

import monai.bundle
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.handlers import ValidationHandler

from monai_ddp_ext.bundle import OVERLAY
from monai_ddp_ext.checkpoint.state import held_by
from monai_ddp_ext.compat.monai import callable_mode
from monai_ddp_ext.events import attached

HERE = "tests.bundle.toy"
SEEN = {}
TORCHRUN = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "monai.bundle", "run"]
JOIN = [
    "$import torch.distributed as dist",
    "$dist.init_process_group(backend='nccl')",
    "$torch.cuda.set_device(@device)",
]


class Net(torch.nn.Module):
    def __init__(self, unused=False):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.spare = torch.nn.Linear(1, 1) if unused else None
        for weights in self.parameters():
            torch.nn.init.constant_(weights, 0.5)

    def forward(self, image):
        return self.layer(image)


class Bypassing(SupervisedTrainer):
    def _iteration(self, engine, batch):
        self.network.layer(batch["image"]).sum().backward()
        self.optimizer.step()
        return {"loss": 0.0}


def load(case):
    number = float(case["name"].removeprefix("case"))
    return {**case, "image": torch.tensor([number / 4]), "label": torch.tensor([number % 3])}


def cases(numbers):
    return [{"name": f"case{number}"} for number in numbers]


class Probe:
    """Records into `SEEN` what a rank trained on. If the file `kill` exists, rank 1 dies once in epoch 2."""

    def __init__(self, kill=""):
        self.kill = Path(kill)

    def attach(self, trainer):
        SEEN.update(train=[], validate=[], epochs=[])
        trainer.add_event_handler(Events.STARTED, self.started)
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self.batch, "train")
        trainer.add_event_handler(Events.EPOCH_STARTED, self.epoch)
        trainer.add_event_handler(Events.COMPLETED, self.completed)

    def started(self, trainer):
        for handler in attached([trainer], ValidationHandler):
            handler.validator.add_event_handler(Events.GET_BATCH_COMPLETED, self.batch, "validate")

    def batch(self, engine, phase):
        SEEN[phase] += engine.state.batch["name"]

    def epoch(self, trainer):
        SEEN["epochs"].append(trainer.state.epoch)
        if trainer.state.epoch == 2 and os.environ.get("RANK") == "1" and self.kill.is_file():
            self.kill.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def completed(self, trainer):
        modules = [held for held in held_by(trainer).values() if isinstance(held, torch.nn.Module)]
        SEEN["weights"] = [
            value for each in modules for weights in each.parameters() for value in weights.flatten().tolist()
        ]
        SEEN["network"] = type(getattr(trainer, "network", None)).__name__
        SEEN["decision"] = getattr(getattr(trainer, "network", None), "decision", None)
        SEEN["handlers"] = {type(handler).__name__ for handler in attached([trainer], object)}
        for handler in attached([trainer], ValidationHandler):
            SEEN["error"] = handler.validator.state.metrics.get("error")


def part(target, **arguments):
    return {"_target_": target, **arguments}


def nested(folder):
    """One step an epoch on one worker or two, so both must end with the same weights."""

    def loading(name, numbers):
        return {
            "dataset": part("Dataset", data=f"@{name}_cases", transform=part(f"{HERE}.load", _mode_=callable_mode())),
            "dataloader": part("DataLoader", dataset=f"@{name}#dataset", batch_size=numbers, shuffle=name == "train"),
        }

    error = part("MeanAbsoluteError", output_transform="$monai.handlers.from_engine(['pred', 'label'])")
    common = {"device": "@device", "network": "@network"}
    return {
        "imports": ["$import os"],
        "bundle_root": str(folder),
        "output_dir": "$@bundle_root + '/eval'",
        "epochs": 3,
        "lr": 0.1,
        "unused": False,
        "train_cases": cases(range(6)),
        "validate_cases": cases(range(10, 13)),
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network_def": part(f"{HERE}.Net", unused="@unused"),
        "network": "$@network_def.to(@device)",
        "optimizer": part("torch.optim.SGD", params="$@network.parameters()", lr="@lr", momentum=0.5),
        "train": {
            **loading("train", 6),
            "handlers": [
                part(f"{HERE}.Probe", kill="$@bundle_root + '/kill'"),
                part("ValidationHandler", validator="@validate#evaluator", interval=1),
                part("StatsHandler", output_transform="$monai.handlers.from_engine(['loss'], first=True)"),
            ],
            "trainer": part(
                "SupervisedTrainer",
                max_epochs="@epochs",
                train_data_loader="@train#dataloader",
                optimizer="@optimizer",
                loss_function=part("torch.nn.MSELoss"),
                train_handlers="@train#handlers",
                **common,
            ),
        },
        "validate": {
            **loading("validate", 1),
            "evaluator": part(
                "SupervisedEvaluator", val_data_loader="@validate#dataloader", key_val_metric={"error": error}, **common
            ),
        },
        "initialize": ["$monai.utils.set_determinism(seed=1)"],
        "run": ["$@train#trainer.run()"],
    }


def flat(config):
    """The same with keys such as `train_dataloader`, as the zoo's templates have."""
    text = json.dumps(config).replace("train#trainer", "trainer").replace("validate#evaluator", "evaluator")
    config = json.loads(text.replace("train#", "train_").replace("validate#", "validate_"))
    for section in ("train", "validate"):
        for key, value in config.pop(section, {}).items():
            config[key if key in ("trainer", "evaluator") else f"{section}_{key}"] = value
    return config


def multi_gpu():
    return {
        "device": "$torch.device('cuda:' + os.environ['LOCAL_RANK'])",
        "network": part(
            "torch.nn.parallel.DistributedDataParallel", module="$@network_def.to(@device)", device_ids=["@device"]
        ),
        "train#dataloader#sampler": part("DistributedSampler", dataset="@train#dataset"),
        "train#dataloader#shuffle": False,
        "train#trainer#train_handlers": "$@train#handlers[: -1 if dist.get_rank() > 0 else None]",
        "validate#dataloader#sampler": part(
            "DistributedSampler", dataset="@validate#dataset", even_divisible=False, shuffle=False
        ),
        "initialize": JOIN,
        "finalize": ["$dist.destroy_process_group()"],
    }


# What the stock stack needs on top of `multi_gpu` to run without a GPU.
ON_GLOO = {
    "device": "cpu",
    "network#device_ids": "$None",
    "initialize#1": "$dist.init_process_group('gloo')",
    "initialize#2": "$None",
}


def write(folder, *configs):
    (folder / "configs").mkdir(parents=True, exist_ok=True)
    paths = [folder / "configs" / f"config_{number}.json" for number in range(len(configs))]
    for path, config in zip(paths, configs, strict=True):
        path.write_text(json.dumps(config))
    return [str(path) for path in paths]


def _rank(function, rank, world, port, result):
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MONAI_DDP_DEVICE="cpu")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        function()
    except BaseException:
        SEEN["failure"] = traceback.format_exc()
    result.write_bytes(pickle.dumps(SEEN))


def launched(world, function):
    """Each rank's `SEEN`, with any traceback as "failure"; None for a rank that died. One rank has no launcher."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, str(rank)) for rank in range(world)]
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(function, n, world, port, path)) for n, path in enumerate(results)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
            process.kill()
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def stock(world, files, **arguments):
    return launched(world, lambda: monai.bundle.run(config_file=files, **arguments))


def overlaid(world, files, **arguments):
    return stock(world, [*files, str(OVERLAY)], **arguments)


def finished(ranks):
    for seen in ranks:
        assert "failure" not in seen, seen["failure"]
    return ranks
