"""A pinned mode: torch's reducer runs, and this guard raises `WrongMode` where it would fail or be wrong."""

import weakref
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.utils.hooks import RemovableHandle

from monai_ddp_ext.ddp.agreement import Agreement, Record
from monai_ddp_ext.ddp.analysis.observer import on_gradient
from monai_ddp_ext.ddp.analysis.policy import decide, objections
from monai_ddp_ext.ddp.analysis.usage import History, Step, Trait
from monai_ddp_ext.ddp.backward import after_backward
from monai_ddp_ext.ddp.contents import Contents
from monai_ddp_ext.ddp.reducer.coordinator import Coordinator, GroupLink
from monai_ddp_ext.errors import DDPExtError


class WrongMode(DDPExtError, RuntimeError):
    """The pinned mode cannot give this network's gradients. `needed` is the torch mode that can, if there is one."""

    def __init__(self, message: str, needed: str | None = None) -> None:
        super().__init__(message)
        self.needed = needed


class Guard(Agreement):
    def __init__(self, contents: Contents, record: Record, link: GroupLink, reducer: dist.Reducer | None) -> None:
        self._mode = str(record.pinned)
        super().__init__(contents, record, link)
        self.paused = False  # inside join(), where ranks that have finished exchange no flags
        self._reducer = reducer
        self._visible = np.zeros(len(self.names), bool)
        self._accepted: History | None = None
        self._walked_roots = -1
        self._hidden_now = np.zeros(len(self.names), bool)
        self.visited = np.zeros(len(self.names), bool)

    def hook_parameter(self, index: int) -> RemovableHandle:
        if self._mode != "default":
            return super().hook_parameter(index)
        return self.accumulators[index].register_prehook(partial(_on_visit, weakref.ref(self), index))

    def check_accumulation(self) -> None:
        """Call before a forward pass under no_sync: as the first one, it crashes static_graph inside torch."""
        if self._mode == "static_graph" and self.first_counts is None and not self.paused:
            self._refuse(History(traits=Trait.ACCUMULATES_FIRST), "find_unused")

    def pause_for(self, hook: JoinHook) -> JoinHook:
        """Pause the guard until the `join()` that `hook` belongs to has ended."""
        self.paused = True
        return _Resuming(hook, self)

    def started(self) -> None:
        super().started()
        self._walked_roots = -1

    def opened(self) -> None:
        if not self.paused:
            super().opened()

    def arrived(self, index: int) -> None:
        """Runs just before torch's hook. If that would raise, remove it, so that the pass ends on all ranks."""
        self.opened()
        if self._reducer and not self.paused and self._trips_torch(index):
            self._reducer._remove_autograd_hooks()
        if self.thresholds is self.always and not (self.nested and self._mode == "find_unused"):
            self.thresholds = self._harmless_counts().tolist()

    def _harmless_counts(self) -> np.ndarray:
        """How many gradients each parameter can get before `_trips_torch` may hold."""
        if self._mode == "static_graph" and self.first_counts is not None:
            return self.first_counts
        return self._visible & ~self._hidden_now if self._mode == "find_unused" else np.ones(len(self.names), int)

    def _trips_torch(self, index: int) -> bool:
        if self._mode == "static_graph":
            return self.first_counts is not None and self.counts[index] > self.first_counts[index]
        if self._mode == "find_unused" and (self.nested or not self._visible[index]):
            if self._walked_roots != len(self.roots):
                self._walked_roots = len(self.roots)
                self._visible = self.visible() if self.nested else self._visible | self.visible()
            self._hidden_now[index] = not self._visible[index]
        return self.counts[index] > 1 or bool(self._hidden_now[index])

    def missed(self, used: np.ndarray) -> np.ndarray:
        # torch accepts a parameter that autograd visits but gives no gradient.
        return super().missed(used | self.visited)

    def hidden(self, used: np.ndarray) -> np.ndarray:
        return self._hidden_now if self._mode == "find_unused" else super().hidden(used)

    def ended(self) -> Coordinator | None:
        if self.paused and self.synchronised:
            self.report([])
        due = super().ended()
        self.visited[:] = False
        return due

    def complete(self, step: Step) -> None:
        history = self.record.history
        if history is not self._accepted:  # Checking it is slow, so do that only when it has changed.
            if self.record.decision and objections(history, self._mode):
                self._refuse(history, decide(history).mode)
            self._accepted = history
        if self.link.size > 1:
            self.share_buffers()
            if self._reducer:
                # torch would run this collective in the next forward pass, which only one rank may make.
                after_backward(self._reducer._rebuild_buckets)

    def _refuse(self, history: History, needed: str | None) -> None:
        reasons = "; ".join(objections(history, self._mode, limit=30))
        remedy = f'Use mode "{needed}", or "auto"' if needed else 'None of torch\'s modes can. Use mode "auto"'
        raise WrongMode(
            f'The pinned DDP mode "{self._mode}" cannot train {self.record.network}: {reasons}. '
            f"{remedy}, which is right for any graph.",
            needed,
        )


def _on_visit(reference: "weakref.ref[Guard]", index: int, gradients: tuple[Any, ...]) -> None:
    """Unlike a hook on the parameter, this also runs when autograd brings it no gradient."""
    if gradients[0] is not None:
        on_gradient(reference, index, None)
    elif (guard := reference()) is not None:
        guard.visited[index] = True


class _Resuming(JoinHook):
    def __init__(self, hook: JoinHook, guard: Guard) -> None:
        self._hook, self._guard = hook, guard

    def main_hook(self) -> None:
        self._hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._hook.post_hook(is_last_joiner)
        self._guard.paused = False
