"""Dividing a loader among the workers: equally for training, and each case once for validation.

An app may have divided it already, by its sampler or by giving each rank other data, or not at all. Every rank must
call these functions.
"""

import copy
import zlib
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from monai.data import partition_dataset
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from monai_ddp_ext import collectives
from monai_ddp_ext.data.cases import contents, listed_cases
from monai_ddp_ext.data.skipping import without_skipped
from monai_ddp_ext.errors import UsageError, stream_refusal


class TrainingShard:
    """This rank's `length` draws from any sampler, some repeated if it gives too few.

    If `divides`, all ranks have the same sampler, and take turns at what rank 0 draws from it.
    """

    def __init__(self, sampler: Any, length: int, divides: bool) -> None:
        self.sampler, self.length, self.divides = sampler, length, divides
        self._drawn: list[Any] | None = None

    def start_epoch(self, epoch: int) -> None:
        """A collective, which is why it is not part of `__iter__`: loaders call that in threads of their own."""
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        if self.divides:
            self._drawn = collectives.broadcast_object(list(self.sampler))

    def __iter__(self) -> Iterator[Any]:
        first, step = (collectives.rank(), collectives.size()) if self.divides else (0, 1)
        return islice(cycle(self._drawn or self.sampler), first, self.length * step, step)

    def __len__(self) -> int:
        return self.length


def own_cases(cases: list[Any], is_train: bool) -> list[Any]:
    """This rank's part of a data list, for an app that would otherwise cache every case on every rank."""
    cases = without_skipped(cases)
    if is_train and cases:  # Padded, as every worker must take equally many steps.
        cases = list(islice(cycle(cases), max(len(cases), collectives.size())))
        return partition_dataset(cases, num_partitions=collectives.size(), even_divisible=True)[collectives.rank()]
    return cases[collectives.rank() :: collectives.size()]


def shard_for_training(loader: Any) -> Any:
    """Make this rank's loader as long as every other's, in place."""
    if collectives.size() == 1 or training_shard(loader) is not None:
        return loader
    same_data = _same_data(loader)
    if not _has_sampler(loader):
        if same_data:
            raise stream_refusal(f"The training data, a {type(getattr(loader, 'dataset', loader)).__name__},")
        return loader
    sampler = _sampler(loader)
    lengths = collectives.all_gather_object(len(sampler))
    if any(lengths) and not all(lengths):
        raise UsageError(f"Worker {lengths.index(0)} has no training case. Use fewer workers.")
    divides = same_data and not _is_distributed(sampler) and len(set(lengths)) == 1
    length = -(-lengths[0] // collectives.size()) if divides else max(lengths)
    _set_sampler(loader, TrainingShard(sampler, length, divides))
    return loader


def training_shard(loader: Any) -> TrainingShard | None:
    sampler = _sampler(loader) if _has_sampler(loader) else None
    return sampler if isinstance(sampler, TrainingShard) else None


def shard_for_validation(loader: Any, in_order: bool = False) -> Any:
    """A loader with this rank's cases, which may be none. A stream stays as it is: every rank's scores are the same.

    With `in_order`, each rank gets neighbouring cases, so results that are gathered by rank keep their order.
    """
    if collectives.size() == 1 or not _has_sampler(loader):
        return loader
    sampler = _sampler(loader)
    if isinstance(sampler, TrainingShard):
        sampler = sampler.sampler
    if not _same_data(loader):
        indices = _first_held_here(loader.dataset) if _draws_cases(loader) else list(sampler)
    else:
        every = range(len(loader.dataset)) if isinstance(sampler, DistributedSampler) else sampler
        indices = list(every)
        if not _is_distributed(every):
            indices, rank, size = collectives.broadcast_object(indices), collectives.rank(), collectives.size()
            first, count = sum(len(indices[before::size]) for before in range(rank)), len(indices[rank::size])
            indices = indices[first : first + count] if in_order else indices[rank::size]
    loader = copy.copy(loader)
    _set_sampler(loader, indices)
    return loader


def _first_held_here(dataset: Any) -> list[int]:
    """The cases of a partition, less those with which it was padded from another rank's."""
    cases = listed_cases(dataset) or []
    is_named = len(cases) == len(dataset) and all(
        any(isinstance(part, str) for parts in case.values() for part in parts) for case in cases
    )
    by_rank = collectives.all_gather_object([repr(case) for case in cases] if is_named else [])
    earlier = set().union(*by_rank[: collectives.rank()])
    return [index for index in range(len(dataset)) if not (is_named and repr(cases[index]) in earlier)]


def _same_data(loader: Any) -> bool:
    return (
        len(set(collectives.all_gather_object(zlib.crc32(repr(contents(getattr(loader, "dataset", loader))).encode()))))
        == 1
    )


def _is_distributed(sampler: Any) -> bool:
    inner = getattr(sampler, "sampler", None)
    return any(hasattr(held, "num_replicas") for held in (sampler, inner))


def _has_sampler(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _draws_cases(loader: DataLoader[Any]) -> bool:
    """False if it was given a `batch_sampler`, which draws whole batches."""
    return loader.batch_size is not None or loader.batch_sampler is None


def _sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if _draws_cases(loader) else loader.batch_sampler


def _set_sampler(loader: DataLoader[Any], sampler: Any) -> None:
    """Through `vars`, since torch refuses the assignment, and a subclass cannot be built again from its attributes."""
    batches: Any = sampler
    if _draws_cases(loader):
        vars(loader)["sampler"] = sampler
        if (batches := copy.copy(loader.batch_sampler)) is not None:
            vars(batches)["sampler"] = sampler
    vars(loader)["batch_sampler"] = batches
