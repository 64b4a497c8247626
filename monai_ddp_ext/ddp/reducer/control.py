"""Exchanging small arrays between ranks on the CPU, so that no GPU is waited for."""

from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_process_group_store


class ControlGroup:
    """gloo connections between the ranks of `group`, which find each other through that group's store.

    It does not come from `new_group`, which ranks outside `group` would have to call too.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._store, self._timeout = _get_process_group_store(group), timeout

    def connect(self) -> None:
        """Connect all ranks now. At the first exchange it could be too late: rank 0 may host the store, and exit."""
        self.all_gather(np.zeros(1))

    def start_all_gather(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """`array` has one shape on all ranks. The returned function waits, and gives a row for each rank."""
        if self.size == 1:
            return lambda: array[None]
        rows = np.empty((self.size, *array.shape), array.dtype)
        # Kept, since a gloo thread that frees the last tensor needs the GIL, and aborts a process that is exiting.
        self._work = work = self._backend.allgather([list(map(torch.from_numpy, rows))], [torch.from_numpy(array)])

        def wait() -> np.ndarray:
            work.wait()
            return rows

        return wait

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        return self.start_all_gather(array)()

    def union(self, numbers: list[int]) -> list[int]:
        """All ranks' `numbers`, which are not negative, sorted."""
        longest = self.all_gather(np.array([len(numbers)], np.int64)).max()
        padded = np.array(numbers + [-1] * (longest - len(numbers)), np.int64)
        return sorted(set(self.all_gather(padded).ravel().tolist()) - {-1})

    @cached_property
    def _backend(self) -> Any:
        store = dist.PrefixStore("monai_ddp_ext/control", self._store)
        return dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
