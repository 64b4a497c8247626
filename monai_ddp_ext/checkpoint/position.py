"""A loader's position within an epoch.

Each batch is loaded under a seed of its own. So the position is just a number: skipping to it loads nothing, and it
does not matter which of the loader's workers gets a batch, or how far ahead they are.
"""

import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice
from pathlib import PureWindowsPath
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.random_generators import Generators, seed_for, seed_globals
from monai_ddp_ext.data.cases import is_path, listed_cases

_generators: dict[int, tuple[int, Generators]] = {}  # By dataset: the epoch's seed, and what was found in it then.


class SeededIndices(list[Any]):
    """A batch's indices. The loader goes through them just before it loads each, wherever that is."""

    def __init__(self, indices: Iterable[Any], seeds: tuple[int, int], origin: tuple[int, int], dataset: Any) -> None:
        super().__init__(indices)
        self._seeds, self._origin, self._dataset = seeds, origin, dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.copy(), self._seeds, self._origin, None)  # A loader's worker has its own dataset.

    def __iter__(self) -> Iterator[Any]:
        (epoch_seed, seed), (process, thread), worker = self._seeds, self._origin, get_worker_info()
        dataset = worker.dataset if self._dataset is None and worker else self._dataset
        if _generators.get(id(dataset), (None,))[0] != epoch_seed:
            _generators.clear()
            _generators[id(dataset)] = found = epoch_seed, Generators(dataset)
        else:
            found = _generators[id(dataset)]
        found[1].seed(seed)
        if os.getpid() != process or threading.get_ident() == thread:  # A loader's thread shares them with the step.
            seed_globals(seed, with_gpu=os.getpid() == process)
        return super().__iter__()


class ResumableBatches:
    """Takes the place of a loader's `batch_sampler`. It changes only the one pass that follows `start_epoch`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._batches: Any = loader.batch_sampler
        self._dataset = loader.dataset
        self._next_pass: Iterator[Any] | None = None
        self._drawn: list[list[Any]] = []
        self._first_step = 0
        self._seen_before: set[int] = set()

    @classmethod
    def of(cls, loader: Any) -> "ResumableBatches | None":
        """None for a loader that draws no batches of indices."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        if loader.batch_sampler is not None and not isinstance(loader.batch_sampler, cls):
            # Through `vars`, since torch refuses the assignment. Persistent workers would keep the old one.
            vars(loader).update(batch_sampler=cls(loader), _iterator=None)
        return vars(loader)["batch_sampler"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_batches"), name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        batches, self._next_pass = self._next_pass, None  # In a generator, since torch also asks without reading.
        yield from self._batches if batches is None else batches

    def start_epoch(self, seed: int, step: int = 0, seen: set[int] | None = None) -> int:
        """Begin after `step` steps or, if that cannot be done, after the cases in `seen`. Returns the first step.

        With `seen`, every rank must call this.
        """
        batches = iter(self._batches)
        batches = chain(list(islice(batches, 1)), batches)  # Samplers shuffle at the first batch: now, under our seed.
        self._drawn, self._first_step, self._seen_before = [], 0, seen or set()
        if seen is None:
            self._drawn = list(islice(batches, step))
        else:
            batches = iter(left := self._without(list(islice(batches, len(self))), seen))
            self._first_step = step = len(self) - len(left)
        self._next_pass = self._seeded(batches, seed, step, (os.getpid(), threading.get_ident()))
        return step

    def seen(self, step: int) -> set[int]:
        """A checksum of each case in this epoch's first `step` batches."""
        names = self._names()
        drawn = (index for batch in self._drawn[: step - self._first_step] for index in batch)
        return self._seen_before | {names(index) for index in drawn}

    def _seeded(self, batches: Iterator[Any], seed: int, step: int, origin: tuple[int, int]) -> Iterator[Any]:
        for number, batch in enumerate(batches, step):
            self._drawn.append(batch)
            is_plain = type(batch) is list
            yield SeededIndices(batch, (seed, seed_for(seed, number)), origin, self._dataset) if is_plain else batch

    def _without(self, batches: list[Any], seen: set[int]) -> list[Any]:
        """As many on every rank, so some are repeated."""
        names, size = self._names(), len(batches[0])
        left = [index for batch in batches for index in batch if names(index) not in seen]
        steps = max(1, *collectives.all_gather_object(-(-len(left) // size)))
        indices = cycle(left or batches[0])
        return [list(islice(indices, size)) for _ in range(steps)]

    def _names(self) -> Any:
        """By file name, since an index means another case once the list is divided in another way."""
        cases = listed_cases(self._dataset) or []

        def name(index: Any) -> int:
            values = [] if not isinstance(index, int) or index >= len(cases) else list(cases[index].values())
            parts = [PureWindowsPath(each).parts[-2:] if is_path(each) else each for held in values for each in held]
            return zlib.crc32(repr(parts or index).encode(errors="backslashreplace"))

        return name


def unrepeatable(loader: Any, epoch_length: int | None) -> list[str]:
    """What carries a state of its own from one step into the next, which seeding does not reset."""
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return ["an IterableDataset may not give the same cases again"]
    if hasattr(loader, "__len__") and epoch_length not in (None, len(loader)):
        return ["an epoch is not one pass through the loader"]
    return []
