"""Noting which indices of which dataset each batch is drawn from. A batch itself may carry no file name."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.data import skipping

_REMEMBERED = 64  # more than a loader's thread runs ahead


@dataclass(frozen=True)
class Draw:
    dataset: "weakref.ref[Any]"
    indices: list[Any]
    is_first: bool
    """No batch of this dataset came before it."""
    batch_id: int = 0


class _Current(threading.local):
    batch: Any = None
    draw: Draw | None = None


current = _Current()
"""What this thread last took from a loader, until it asks for more."""
recent: deque[Draw] = deque(maxlen=_REMEMBERED)
_drawn_from: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def datasets() -> list[Any]:
    return list(_drawn_from.values())


def follow(thread_buffer: type) -> None:
    if not torch_compat.LOADER_INDICES.available():
        return
    from torch.utils.data.dataloader import _BaseDataLoaderIter as Iter

    next_index, reset, take = Iter._next_index, Iter._reset, Iter.__next__
    buffered = thread_buffer.__iter__  # type: ignore[attr-defined]

    @wraps(next_index)
    def noting_index(self: Any) -> Any:
        indices = next_index(self)
        _waiting(self).append(indices)
        return indices

    @wraps(reset)
    def forgetting_indices(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        _waiting(self).clear()
        vars(self)["ddp_ext_in_order"] = getattr(loader, "in_order", True)
        reset(self, loader, *args, **kwargs)

    @wraps(take)
    def take_batch(self: Any) -> Any:
        current.batch = current.draw = None
        if not recent:
            skipping.check_share()
        try:
            batch = take(self)
        except StopIteration:
            raise
        except Exception:
            failed_draw = _draw(self, None)  # noqa: F841 (`loading` reads it from this frame)
            raise
        current.batch, current.draw = batch, _draw(self, batch)
        return batch

    @wraps(buffered)
    def from_thread(self: Any) -> Iterator[Any]:
        current.batch = current.draw = None
        if not recent:  # Here too, since the loader's thread would swallow the error.
            skipping.check_share()
        for batch in buffered(self):
            current.batch = batch
            current.draw = next((draw for draw in reversed(list(recent)) if draw.batch_id == id(batch)), None)
            yield batch
            current.batch = current.draw = None

    for name, method in (("_next_index", noting_index), ("_reset", forgetting_indices), ("__next__", take_batch)):
        patches.install("batch_indices", setattr, Iter, name, method)
    patches.install("batch_indices", setattr, thread_buffer, "__iter__", from_thread)


def _waiting(iterator: Any) -> deque[Any]:
    """The indices that were sent to the loader's workers, and whose batch has not been taken yet."""
    return vars(iterator).setdefault("ddp_ext_indices", deque())


def _draw(iterator: Any, batch: Any) -> Draw | None:
    waiting, dataset = _waiting(iterator), getattr(iterator, "_dataset", None)
    indices = waiting.popleft() if waiting else None
    if not (vars(iterator).get("ddp_ext_in_order", True) and hasattr(dataset, "__weakref__")):
        return None
    draw = Draw(
        weakref.ref(dataset),
        indices.copy() if isinstance(indices, list) else [indices],
        id(dataset) not in _drawn_from,
        id(batch),
    )
    _drawn_from[id(dataset)] = dataset
    recent.append(draw)
    return draw
