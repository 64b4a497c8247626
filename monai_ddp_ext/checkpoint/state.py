"""What a training consists of: the objects to save, and the facts that tell it from another training."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint
from ignite.metrics import Metric
from monai.handlers import EarlyStopHandler, LrScheduleHandler
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import collectives
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.events import attached


def stateful_objects(engines: list[Engine], extra: Mapping[str, Any]) -> dict[str, Any]:
    """By a name that is the same on every rank: what the engines hold, their handlers' state, then `extra`."""
    objects = {name: held for name, held in vars(engines[0]).items() if _has_state(held) and name != "data_loader"}
    for number, engine in enumerate(engines):
        objects[f"best_{number}"] = _BestScore(engine)
    seen: Counter[str] = Counter()
    for handler in attached(engines, object):
        held = _state_of(handler)
        if _has_state(held):
            kind = type(held).__name__
            objects[f"{kind}_{seen[kind]}"] = held
            seen[kind] += 1
    objects.update(extra)
    return {name: held.module if isinstance(held, DistributedDataParallel) else held for name, held in objects.items()}


def _state_of(handler: object) -> object:
    if isinstance(handler, LrScheduleHandler):
        return handler.lr_scheduler
    if isinstance(handler, EarlyStopHandler):
        monai_compat.EARLY_STOPPING.require(handler)
        return handler._handler
    # Metrics start anew each epoch, and `SafeSaver` keeps what a saver knows.
    return None if isinstance(handler, Metric | Checkpoint) else handler


def _has_state(held: object) -> bool:
    return hasattr(held, "state_dict") and hasattr(held, "load_state_dict") and not isinstance(held, Engine)


class _BestScore:
    """An engine's last metrics, and MONAI's record of its best."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def state_dict(self) -> dict[str, Any]:
        state = vars(self.engine.state)
        return {name: state[name] for name in ("metrics", "best_metric", "best_metric_epoch") if name in state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.engine.state).update(state)


def signature(engines: list[Engine], objects: Mapping[str, Any]) -> dict[str, Any]:
    """The facts that must be the same for a checkpoint to be resumed, by the name that a message gives them.

    None depends on the number of workers. Every rank must call this.
    """
    loaders = [getattr(engine, "data_loader", engine.state.dataloader) for engine in engines]
    cases = collectives.all_gather_object([_case_names(loader) for loader in loaders])
    return {
        "number of epochs": engines[0].state.max_epochs,
        "batch size": getattr(loaders[0], "batch_size", None),
        "cases": [_digest(sorted(set().union(*shards))) for shards in zip(*cases, strict=True)],
        "network": _digest(
            [(name, tuple(weights.shape)) for name, weights in module.named_parameters()]
            for module in objects.values()
            if isinstance(module, torch.nn.Module)
        ),
        "optimizer": _digest(
            (type(optimizer).__name__, [_plain(settings) for settings in optimizer.param_groups])
            for optimizer in objects.values()
            if isinstance(optimizer, torch.optim.Optimizer)
        ),
    }


def _case_names(loader: object) -> set[str]:
    """Cases by their files' names, without folders: apps unpack the same cases to a new folder for each start."""
    cases = getattr(getattr(loader, "dataset", None), "data", None)
    return {
        str([PurePath(value).name for value in case.values() if isinstance(value, str | PurePath)])
        for case in (cases if isinstance(cases, list) else ())
        if isinstance(case, Mapping)
    }


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if isinstance(value, float | tuple)}


def _digest(items: Iterable[Any]) -> int:
    return zlib.crc32(repr(list(items)).encode())
