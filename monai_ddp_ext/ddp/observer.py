"""Watching one rank's real forward and backward passes. It runs no collective."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from monai_ddp_ext.ddp.backward import BackwardListener, current_task
from monai_ddp_ext.ddp.graph import leaves_behind, tensors_in
from monai_ddp_ext.ddp.observation import Fact, Trait, write_note

# Walking the graph is slow, and only explains. A graph that never repeats itself is walked this many times.
_MOST_WALKS = 32


@dataclass(eq=False)
class _Forward:
    synchronised: bool
    outputs: int
    wrapped: bool


class Observer(BackwardListener):
    """Records which parameters get gradients, and tells a backward pass that is to be synchronised from a local one.

    A pass is synchronised if it follows a forward pass made outside `no_sync`, or goes through the output of one.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], trainable: frozenset[str]) -> None:
        super().__init__()
        self.names, self.parameters = list(parameters), list(parameters.values())
        self.trainable = np.array([name in trainable for name in self.names], bool)
        self.armed = False
        self.traits = 0
        self._unaveraged = np.zeros(len(self.names), bool)
        self._first_counts: np.ndarray | None = None
        self._hidden: dict[tuple[bytes, bool], np.ndarray] = {}
        self._leaf_hooks: list[RemovableHandle] = []
        self._clear()
        with all_trainable(self.parameters), torch.enable_grad():
            hooks = [
                parameter.register_post_accumulate_grad_hook(weakly(self._on_gradient, index))
                for index, parameter in enumerate(self.parameters)
            ]
            # While these live, all gradients are accumulated on one CUDA stream, where a bucket can read them.
            self.accumulators = [get_gradient_edge(parameter).node for parameter in self.parameters]
        self.detach = weakref.finalize(self, remove_hooks, hooks)

    def forwarded(self, output: Any, synchronised: bool) -> None:
        """Note a forward pass that recorded a graph."""
        self.forget_failed_pass()
        self.armed = synchronised
        remove_hooks(self._leaf_hooks)
        if not any(parameter.requires_grad for parameter in self.parameters):
            return
        with torch._C.DisableTorchFunctionSubclass():
            tensors = tensors_in(output)
            plain = {id(leaf) for leaf in tree_leaves(output)}
            wrapped = not tensors or any(id(tensor) not in plain for tensor in tensors)
            forward = _Forward(synchronised, len(tensors), wrapped)
            for position, tensor in enumerate(tensors):
                hook = tensor.register_hook(weakly(self._on_output, forward, position))
                if tensor.is_leaf:
                    self._leaf_hooks.append(hook)

    def started(self) -> None:
        self._unaveraged[self.arrivals] = True
        self._clear()
        self.synchronised = self.armed

    def _clear(self) -> None:
        self.synchronised = False
        self.arrivals: list[int] = []
        self.counts = [0] * len(self.names)
        self.reached = False
        self.roots: list[Node] = []
        self._outputs: dict[_Forward, set[int]] = {}
        self._nested = False

    def _on_output(self, forward: _Forward, position: int, gradient: torch.Tensor | None) -> None:
        self.enter()
        self.synchronised |= forward.synchronised
        # False under torch.autograd.grad, which fills no .grad and which ranks may call unequally often.
        self.reached |= torch.autograd._is_checkpoint_valid()
        self.roots.append(torch._C._current_autograd_node())
        used = self._outputs.setdefault(forward, set())
        if gradient is not None:
            used.add(position)

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        if current_task() != self.task:
            self.enter()
            self._nested |= bool(self.arrivals or self.roots)
        self.arrivals.append(index)
        self.counts[index] += 1
        if self.synchronised:
            self.arrived(index)

    def arrived(self, index: int) -> None:
        """A parameter has got a gradient in a synchronised pass."""

    def pass_over(self) -> None:
        """End a pass that stays local."""
        if self.arrivals and self._first_counts is None and self._outputs:
            self.traits |= Trait.ACCUMULATES_FIRST
        self._unaveraged[self.arrivals] = True
        self._clear()

    def report(self, stale: list[int]) -> np.ndarray:
        """End a synchronised pass, and return this rank's note on it."""
        counts = np.array(self.counts)
        used = counts > 0
        gradients = [parameter.grad for parameter in self.parameters]
        held = np.array([gradient is not None for gradient in gradients])
        dense = np.array([gradient is not None and not gradient.is_sparse for gradient in gradients])
        fresh = held if self.traits & Trait.LATE else held & (used | self._unaveraged)
        if self._first_counts is None:
            self._first_counts = counts
        facts = (
            fresh * Fact.FRESH
            | dense * Fact.DENSE
            | used * Fact.USED
            | (self.trainable & ~used) * Fact.MISSED
            | (~self.trainable & used) * Fact.UNFROZEN
            | (counts > 1) * Fact.TWICE
            | self._find_hidden(used) * Fact.HIDDEN
            | ((counts != self._first_counts) | (fresh & ~used)) * Fact.CHANGED
        )
        facts[stale] |= Fact.STALE
        traits = self.traits
        if not self.armed and not traits & Trait.LATE:
            traits |= Trait.REPEATED
        if any(len(reached) < forward.outputs for forward, reached in self._outputs.items()):
            traits |= Trait.OUTPUT_DROPPED
        if not self._outputs or any(forward.wrapped for forward in self._outputs):
            traits |= Trait.OUTPUT_WRAPPED
        note = write_note(facts, self.arrivals, traits)
        self.armed, self.traits = False, 0
        self._unaveraged[:] = False
        self._clear()
        return note

    def _find_hidden(self, used: np.ndarray) -> np.ndarray:
        key = used.tobytes(), self._nested
        if key not in self._hidden and len(self._hidden) < _MOST_WALKS:
            visible = leaves_behind(self.roots)
            self._hidden[key] = used & np.array([id(parameter) not in visible for parameter in self.parameters])
        return self._hidden.get(key, np.zeros_like(used))


def weakly(method: Callable[..., None], *bound: Any) -> Callable[..., None]:
    """`method` as a hook that does not keep its object alive."""
    return partial(_call, weakref.ref(method.__self__), method.__func__, *bound)  # type: ignore[attr-defined]


def _call(reference: "weakref.ref[Any]", function: Callable[..., None], *args: Any) -> None:
    if (owner := reference()) is not None:
        function(owner, *args)


def remove_hooks(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


@contextmanager
def all_trainable(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Unfreeze for a moment: torch neither hooks nor compares a frozen parameter, and any may be unfrozen later."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
