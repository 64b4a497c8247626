"""Seeding each epoch, batch and step, so that a resumed training draws the same random numbers as one left alone."""

import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from monai.data.utils import set_rnd
from monai.transforms import Randomizable
from torch.utils.data import Dataset


def seed_epoch(loader: Any, step_function: Any, *identity: int) -> None:
    """Seed all that the next pass through `loader` draws from. Its workers take their seeds from torch's generator."""
    seeds = iter(np.random.SeedSequence(identity).generate_state(8).tolist())
    random.seed(next(seeds))
    np.random.seed(next(seeds))
    torch.manual_seed(next(seeds))
    Randomizable.R.seed(next(seeds))  # Shared by every transform that has no generator of its own.
    set_rnd(step_function, next(seeds))  # DeepEdit's simulated clicks.
    if getattr(loader, "generator", None) is not None:
        loader.generator.manual_seed(next(seeds))
    _set_rnd(getattr(loader, "dataset", None), next(seeds), next(seeds))


def seed_for(*identity: int) -> int:
    return int(np.random.SeedSequence(identity).generate_state(1)[0])


def seed_globals(seed: int, with_gpu: bool = True) -> None:
    """Quick enough for every step, which `torch.manual_seed` is not: it visits every kind of device."""
    random.seed(seed)
    np.random.seed(seed ^ 1)  # Python's and NumPy's generators are of one kind.
    torch.default_generator.manual_seed(seed ^ 2)
    if with_gpu and torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


class Generators:
    """Those of the MONAI transforms inside an object, found once, to be seeded often.

    MONAI's `set_rnd` makes new generators, which takes milliseconds. It also gives some the same seed on purpose, such
    as those that crop an image and its label. So it is called once, and each keeps a mark of the seed that it got.
    """

    def __init__(self, holder: Any) -> None:
        before = [(owner, owner.R) for owner in _randomizable(holder, set())]
        _set_rnd(holder, 1, 1_000_000)
        self._marked = [(owner, zlib.crc32(owner.R.get_state()[1])) for owner, old in before if owner.R is not old]
        self._shares = any(owner.R is Randomizable.R for owner, _ in before)

    def seed(self, seed: int) -> None:
        for owner, mark in self._marked:
            owner.R.seed(seed ^ mark)
        if self._shares:
            Randomizable.R.seed(seed ^ 3)


def _set_rnd(holder: Any, seed: int, transform_seed: int) -> None:
    set_rnd(holder, seed)
    if isinstance(holder, Randomizable):  # `set_rnd` stops at a dataset that is random itself, as SmartCacheDataset is.
        set_rnd(getattr(holder, "transform", None), transform_seed)


def _randomizable(held: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(held, list | tuple):
        parts = held if held and (callable(held[0]) or isinstance(held[0], Dataset)) else ()  # Not a list of cases.
    elif id(held) in seen or isinstance(held, torch.Tensor | type) or not (callable(held) or isinstance(held, Dataset)):
        return
    else:
        seen.add(id(held))
        if isinstance(getattr(held, "R", None), np.random.RandomState):
            yield held
        parts = list(getattr(held, "__dict__", {}).values())
    for part in parts:
        yield from _randomizable(part, seen)
