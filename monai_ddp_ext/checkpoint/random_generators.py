"""Seeding an epoch, so that a resumed training draws the same random numbers as one left alone."""

import random

import numpy as np
import torch
from ignite.engine import Engine
from monai.data import SmartCacheDataset
from monai.data.utils import set_rnd
from monai.transforms import Randomizable
from torch.utils.data import IterableDataset

from monai_ddp_ext.checkpoint.state import loader_of


def seed_epoch(engine: Engine, *identity: int) -> None:
    """Seed all that this engine's next epoch draws from. Loader workers take their seeds from torch's generator."""
    seeds = iter(np.random.SeedSequence(identity).generate_state(8).tolist())
    random.seed(next(seeds))
    np.random.seed(next(seeds))
    torch.manual_seed(next(seeds))
    Randomizable.R.seed(next(seeds))  # Shared by every transform that has no generator of its own.
    set_rnd(engine._process_function, next(seeds))  # DeepEdit's simulated clicks.

    loader = engine.state.dataloader
    if getattr(loader, "generator", None) is not None:
        loader.generator.manual_seed(next(seeds))
    dataset = getattr(loader, "dataset", None)
    set_rnd(dataset, next(seeds))
    # `set_rnd` stops at a dataset that is random itself, as SmartCacheDataset is.
    set_rnd(getattr(dataset, "transform", None), next(seeds))


def unrepeatable(trainer: Engine) -> list[str]:
    """What carries a state of its own from one epoch into the next, which seeding does not reset."""
    loader, length = loader_of(trainer), trainer.state.epoch_length
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDataset):
        return ["an IterableDataset may not give the same cases again"]
    reasons = {
        "persistent loader workers keep their random generators": getattr(loader, "persistent_workers", False),
        "the SmartCacheDataset begins its replacements again": isinstance(dataset, SmartCacheDataset)
        and len(dataset) < len(dataset.data),
        "an epoch is not one pass through the loader": hasattr(loader, "__len__") and length not in (None, len(loader)),
    }
    return [reason for reason, holds in reasons.items() if holds]
