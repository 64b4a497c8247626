"""Data loaders that need less RAM, or no shared memory. Under `ResilienceHandler` they give the same batches."""

import os
import pickle
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker

from monai_ddp_ext import patches
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.memory.worker import current


def install() -> None:
    stock = DataLoader.__iter__

    @wraps(stock)
    def iterate(self: DataLoader[Any]) -> Any:
        if self.num_workers and not vars(self).get("ddp_ext_fitted"):
            vars(self)["ddp_ext_fitted"] = True
            _fit(self)
        return stock(self)

    patches.install("smaller_loaders", setattr, DataLoader, "__iter__", iterate)


def _fit(loader: DataLoader[Any]) -> None:
    remedies = current.remedies()
    if remedies.no_loader_workers:
        loader.num_workers = loader.timeout = 0
    elif not isinstance(loader.dataset, IterableDataset):  # which divides its cases among the workers itself
        loader.num_workers = max(1, int(loader.num_workers * remedies.ram_share))
    if remedies.pipes and torch_compat.LOADER_WORKER.available():
        loader.collate_fn = _ThroughPipe(loader.collate_fn)


class _ThroughPipe:
    """Wraps a `collate_fn`. A loader's queue moves tensors to shared memory, but passes bytes through its pipe."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate, self._parent = collate, os.getpid()

    def __call__(self, items: Any) -> Any:
        if os.getpid() == self._parent:
            return self._collate(items)
        info = worker._worker_info
        _set_worker_info(None)  # Or torch would stack them in shared memory.
        try:
            return _Pickled(pickle.dumps(self._collate(items), pickle.HIGHEST_PROTOCOL))
        finally:
            _set_worker_info(info)


def _set_worker_info(info: Any) -> None:
    patches.install("smaller_loaders", setattr, worker, "_worker_info", info)


class _Pickled:
    """Arrives as the batch itself."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)
