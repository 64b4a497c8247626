"""Knowing when a backward pass starts and ends, although re-entrant checkpointing runs passes inside it."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch.utils.hooks import RemovableHandle

from monai_ddp_ext.errors import UsageError

if TYPE_CHECKING:
    from monai_ddp_ext.ddp.reducer.coordinator import Coordinator

current_task = torch._C._current_graph_task_id
after_backward: Callable[..., None] = torch.autograd.Variable._execution_engine.queue_callback
NO_TASK = -1


class BackwardListener(ABC):
    """A subclass calls `enter` from autograd hooks, and gets one `started` and one `ended` for the outermost pass."""

    _serials = itertools.count()

    def __init__(self) -> None:
        self.serial = next(self._serials)
        self.task = NO_TASK
        self._open: set[int] = set()
        self._relays: list[RemovableHandle] = []

    @abstractmethod
    def started(self) -> None:
        """A backward pass has reached this listener."""

    @abstractmethod
    def failed(self) -> None:
        """The pass has raised an error, perhaps on this rank alone."""

    @abstractmethod
    def ended(self) -> "Coordinator | None":
        """The pass is over. Must not block. Return the coordinator that finishes it, or None for a local pass."""

    def enter(self) -> None:
        """Register the running autograd task. Hooks may skip the call while `current_task()` equals `task`."""
        self.task = current_task()
        if not self._open and not self._relays:
            self.started()
        if self.task == NO_TASK:  # Older torch runs a compiled backward pass outside any task.
            raise UsageError(
                f"AutoDDP does not support compiled autograd on torch {torch.__version__}, in any mode. Turn it off "
                "(torch.compile works without it), or upgrade torch."
            )
        remove_hooks(self._relays)
        task = _tasks.get(self.task)
        if task is None:
            task = _tasks[self.task] = _Task(self.task)
            after_backward(task.end)
        task.listeners.add(self)
        self._open.add(task.id)

    def forget_failed_pass(self) -> None:
        """Reset a pass that is still marked open because it raised between two autograd tasks."""
        if (self._open or self._relays) and current_task() == NO_TASK:
            self._open.clear()
            remove_hooks(self._relays)
            self.failed()

    def _close(self, task: int) -> bool:
        """Whether `task` was the last open one."""
        if task not in self._open:
            return False
        self._open.remove(task)
        self.task = NO_TASK
        return not self._open

    def _relay(self) -> bool:
        """If the task that ends is nested, arrange to enter the enclosing one."""
        # A current node means that this task is nested in it. Its successors run in the enclosing task.
        node = torch._C._current_autograd_node()
        if node is not None:
            successors = [successor for successor, _ in node.next_functions if successor is not None]
            self._relays = [successor.register_prehook(lambda _: self.enter()) for successor in successors]
        return bool(self._relays)


class _Task:
    """One autograd task. Only its callback refers to it, so `__del__` without `end` means that the pass raised."""

    def __init__(self, number: int) -> None:
        self.id = number
        self.listeners: set[BackwardListener] = set()

    def end(self) -> None:
        conclude([listener for listener in self.listeners if listener._close(self.id) and not listener._relay()])

    def __del__(self) -> None:
        for listener in self.listeners:
            if listener._close(self.id):
                listener.failed()


_tasks: "weakref.WeakValueDictionary[int, _Task]" = weakref.WeakValueDictionary()


def conclude(listeners: Iterable[BackwardListener]) -> None:
    """End a pass for several networks. All send before any waits, since ranks may reach them in different orders."""
    with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
        ordered = sorted(listeners, key=lambda listener: listener.serial)
        due = sorted(filter(None, {listener.ended() for listener in ordered}), key=lambda coordinator: coordinator.key)
        for coordinator in due:
            coordinator.start_exchange()
        for coordinator in due:
            coordinator.finish_exchange()


def remove_hooks(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
