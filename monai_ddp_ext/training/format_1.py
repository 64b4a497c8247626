"""Comparing a trainer with a checkpoint of format 1, which holds a few checksums in place of a fingerprint.

The formulas are those of the release that wrote it, and must stay as they are.
"""

import zlib
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import PurePath
from typing import Any

from ignite.engine import Engine
from torch import nn
from torch.optim import Optimizer

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.state import loader_of, named
from monai_ddp_ext.training.fingerprint import Fingerprint, checksum


def as_fingerprint(signature: Mapping[str, Any]) -> Fingerprint:
    return {topic: {"as an earlier version recorded it": checksum(value)} for topic, value in signature.items()}


def signature(engines: list[Engine], objects: Mapping[str, Any]) -> dict[str, Any]:
    """Every rank must call this."""
    trainer = engines[0]
    names = collectives.all_gather_object([_file_names(loader_of(engine)) for engine in engines])
    known = {
        name: held
        for name, held in objects.items()
        if name not in vars(trainer.state) and not name.startswith("EMAHandler_")
    }
    return {
        "number of epochs": trainer.state.max_epochs,
        "batch size": getattr(loader_of(trainer), "batch_size", None),
        "cases": [_digest(sorted(set().union(*shards))) for shards in zip_longest(*names, fillvalue=())],
        "network": _digest(
            [(name, tuple(weights.shape)) for name, weights in module.named_parameters()]
            for module in named(known, nn.Module).values()
        ),
        "optimizer": _digest(
            (type(each).__name__, [_floats(group) for group in each.param_groups])
            for each in named(known, Optimizer).values()
        ),
    }


def _file_names(loader: Any) -> set[str]:
    cases = getattr(getattr(loader, "dataset", None), "data", None)
    return {
        str([PurePath(value).name for value in case.values() if isinstance(value, str | PurePath)])
        for case in (cases if isinstance(cases, list) else ())
        if isinstance(case, Mapping)
    }


def _floats(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if isinstance(value, float | tuple)}


def _digest(items: Iterable[Any]) -> int:
    return zlib.crc32(repr(list(items)).encode())
