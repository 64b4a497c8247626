"""Writing a checkpoint while the training goes on, and how often that is worth it."""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_LEAST_SECONDS, _MOST_SECONDS = 30.0, 280.0  # The rest of 5 minutes is for the step and the write that are under way.


def host_copy(content: Any) -> Any:
    """A deep copy with every tensor in host memory."""
    copies = {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in _tensors(content)}
    return copy.deepcopy(content, copies)


def seconds_between(cost: float) -> float:
    """For `checkpoint_every=auto`, from the seconds that a save costs the training. The 1% beats the 5 minutes."""
    return max(100 * cost, min(max(200 * cost, _LEAST_SECONDS), _MOST_SECONDS))


class BackgroundWriter:
    """One write at a time, so that there is at most one copy in memory."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self.cpu_seconds = 0.0
        """What the last write took from the cores that also train."""

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        self._thread = threading.Thread(target=self._run, args=(write,), name="monai-ddp checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Raises the write's error, such as a full disk."""
        if self._thread:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error:
            raise error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            self._error = error
        self.cpu_seconds = time.thread_time()


def _tensors(held: Any) -> Iterator[torch.Tensor]:
    if isinstance(held, torch.Tensor):
        if not torch.nn.parameter.is_lazy(held):
            yield held
    elif isinstance(held, Mapping | list | tuple):
        for part in held.values() if isinstance(held, Mapping) else held:
            yield from _tensors(part)
