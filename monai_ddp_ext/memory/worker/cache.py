"""Letting MONAI's caches hold only the cases that fit in RAM.

A lower `cache_rate` would do for a `CacheDataset`, but it shortens a `SmartCacheDataset`'s epochs, and changes where
lazy resampling is applied. So a case that does not fit keeps its place in the cache, and is loaded when it is read.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from multiprocessing.managers import ListProxy
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_ddp_ext import notices, patches
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.diagnose.preflight import GIB, MIB, size
from monai_ddp_ext.memory.worker import current

logger = logging.getLogger(__name__)

_RESERVE_PER_WORKER = 2 * GIB  # for CUDA's libraries, the loader's workers and the batches
_LOOK_EVERY = 8 * MIB  # Reading the free memory takes as long as loading a small case.


class NotCached(NamedTuple):
    case: int


class PartialCache(list[Any]):
    def __init__(self, items: list[Any], dataset: Any) -> None:
        super().__init__(items)
        self._dataset: Any = weakref.ref(dataset)  # A cycle would keep one fold's cache alive during the next.

    def __getstate__(self) -> Any:
        return {"dataset": self._dataset()}

    def __setstate__(self, state: Any) -> None:
        self._dataset = weakref.ref(state["dataset"])

    def __getitem__(self, position: Any) -> Any:
        held = super().__getitem__(position)
        return self._dataset()._load_cache_item(held.case) if isinstance(held, NotCached) else held

    def holds(self, position: int) -> bool:
        return not isinstance(super().__getitem__(position), NotCached)


class _Room:
    """What this process's caches may take. It is read from the system, so it counts the other workers' caches too."""

    def __init__(self) -> None:
        self.at_start = current.free_ram()
        self.promised = 0  # to caches that fill during the first epoch
        share = current.remedies().ram_share
        self._reserve = min(self.at_start / 4, _RESERVE_PER_WORKER * current.local_workers())
        if share < 1:
            self._reserve = self.at_start * (1 - 0.75 * share)

    def left(self) -> float:
        return current.free_ram() - self._reserve - self.promised


_rooms: "weakref.WeakKeyDictionary[Any, _Room]" = weakref.WeakKeyDictionary()  # one, shared by the living datasets


def _room_for(dataset: Any) -> _Room:
    return _rooms.setdefault(dataset, next(iter(_rooms.values()), None) or _Room())


class _Filling:
    """Stands for a dataset's `_load_cache_item` while its threads fill the cache."""

    def __init__(self, dataset: Any, count: int) -> None:
        self._load, self._count, self._room = dataset._load_cache_item, count, _room_for(dataset)
        self._at_once = (dataset.num_workers or 1) * current.local_workers()
        self._most = int(count * current.remedies().ram_share)
        self._lock = threading.Lock()
        self._kept = self._loaded = self._bytes = self._largest = self._unchecked = 0
        self._seconds = 0.0
        self.ran_out = self._is_on_gpu = False

    def __call__(self, index: int) -> Any:
        if self._kept >= self._most:
            return NotCached(index)
        began = time.monotonic()
        item = self._load(index)
        with self._lock:
            self._seconds += time.monotonic() - began
            return item if self._admits(item) else NotCached(index)

    def _admits(self, item: Any) -> bool:
        if not self._is_on_gpu and any(map(_is_on_gpu, _arrays(item))):
            self._is_on_gpu = True
            notices.send(memory_facts={"has_gpu_cache": True})
            if current.remedies().no_gpu_cache:
                self._most = 0
        own = _bytes_in_ram(item)
        self._loaded, self._bytes, self._largest = self._loaded + 1, self._bytes + own, max(self._largest, own)
        self._unchecked += own
        if self._kept < self._most and self._unchecked >= _LOOK_EVERY:
            self._unchecked = 0
            # Loading a case takes a few copies of it, and so does each random transform.
            if self._room.left() < 2 * self._largest * self._at_once:
                self._most, self.ran_out = self._kept, True
        self._kept += (is_kept := self._kept < self._most)
        return is_kept

    def say(self) -> None:
        needed = self._bytes // self._loaded * self._count * current.local_workers()
        _say(needed, self._room, self._kept, self._count, self._seconds / self._loaded)


def install(module: ModuleType) -> None:
    cached, smart = module.CacheDataset, module.SmartCacheDataset
    if not monai_compat.CACHE.available(smart.__new__(smart)):
        return
    for owner, name, wrap in (
        (cached, "_fill_cache", _filling),
        (cached, "set_data", _setting_data),
        (smart, "_replace_cache_thread", _replacing),
    ):
        stock = getattr(owner, name)
        patches.install("cache_what_fits", setattr, owner, name, wraps(stock)(wrap(stock)))


def _filling(stock: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def fill(self: Any, *args: Any, **kwargs: Any) -> list[Any]:
        if self.cache_num <= 0:
            return stock(self, *args, **kwargs)
        notices.send(memory_facts={"has_cache": True})
        filling = vars(self)["_load_cache_item"] = _Filling(self, self.cache_num)
        try:
            items = stock(self, *args, **kwargs)
        finally:
            del vars(self)["_load_cache_item"]
        if filling.ran_out:
            filling.say()
        return PartialCache(items, self) if any(isinstance(item, NotCached) for item in items) else items

    return fill


def _replacing(stock: Callable[..., None]) -> Callable[..., None]:
    def replace(self: Any, index: int) -> None:
        """A new case is held only if the one that it replaces was."""
        is_left_out = isinstance(self._cache, PartialCache) and not self._cache.holds(index)
        if is_left_out and monai_compat.SMART_REPLACEMENTS.available(self):
            self._replacements[index] = NotCached(self._replace_data_idx[index])
        else:
            stock(self, index)

    return replace


def _setting_data(stock: Callable[..., None]) -> Callable[..., None]:
    def set_data(self: Any, data: Any) -> None:
        stock(self, data)
        if self.runtime_cache not in (False, None) and self.cache_num > 0 and not self.hash_as_key:
            notices.send(memory_facts={"has_cache": True})
            _fit_runtime_cache(self)

    return set_data


def _fit_runtime_cache(dataset: Any) -> None:
    """It fills in the first epoch, in any process, so its size is set now, from the first case."""
    remedies, count, room = current.remedies(), dataset.cache_num, _room_for(dataset)
    is_in_shared_memory = isinstance(dataset._cache, ListProxy)
    dataset.cache_num = 0 if is_in_shared_memory and remedies.pipes else int(count * remedies.ram_share)
    began, one = time.monotonic(), 0
    with suppress(Exception):  # The training will meet this case's error itself.
        one = dataset.cache_num and _bytes_in_ram(dataset._load_cache_item(0))
    one *= 1 if isinstance(dataset.runtime_cache, ListProxy) else current.local_workers()  # Ranks pass one list around.
    if one and (fitting := max(0, int(room.left() // one) - 2)) < dataset.cache_num:
        dataset.cache_num = fitting
        _say(one * count, room, fitting, count, time.monotonic() - began)
    room.promised += one * dataset.cache_num


def _say(needed: int, room: _Room, kept: int, count: int, seconds: float) -> None:
    """Once, though the validation cases, which come next, will not fit either."""
    if "cache" in current.changes:
        return
    workers = current.local_workers()
    where, whose = (f" on {workers} workers", "a worker's") if workers > 1 else ("", "its")
    text = (
        f"Caching a dataset{where} would take about {size(needed)}, and {size(room.at_start)} of RAM was free for all "
        f"caches and the training. So {kept} of {whose} {count} cases are cached, and the rest are loaded each time, "
        f"which takes {seconds:.2g} s a case."
    )
    current.note({"cache": text})
    if current.is_first_on_node():
        logger.warning("%s", text)


def _arrays(item: Any) -> Iterator[torch.Tensor | np.ndarray]:
    if isinstance(item, torch.Tensor | np.ndarray):
        yield item
    elif isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _arrays(part)


def _is_on_gpu(array: torch.Tensor | np.ndarray) -> bool:
    return isinstance(array, torch.Tensor) and not array.is_cpu


def _bytes_in_ram(item: Any) -> int:
    return sum(array.nbytes for array in _arrays(item) if not _is_on_gpu(array))
