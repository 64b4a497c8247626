"""Watching one rank's real forward and backward passes. It runs no collective."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle, unserializable_hook

from monai_ddp_ext.ddp.analysis.graph import Visibility, differentiable_tensors, leaves_behind, outputs_in
from monai_ddp_ext.ddp.analysis.usage import Fact, Trait, pack_flags
from monai_ddp_ext.ddp.backward import BackwardListener, current_task, remove_hooks

# A graph walk is slow and only improves the explanation, so limit it for graphs that never repeat.
_MOST_WALKS = 32


class _Root(NamedTuple):
    """An output that a backward pass went through."""

    forward: int
    visibility: Visibility
    node: Node


class Observer(BackwardListener):
    """Records which parameters get gradients, and tells a backward pass that is to be synchronised from a local one.

    A pass is synchronised if it follows a forward pass made outside `no_sync`, or goes through the output of one.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], trainable: frozenset[str]) -> None:
        super().__init__()
        self.names, self.parameters = list(parameters), list(parameters.values())
        self.trainable = np.array([name in trainable for name in self.names], bool)
        self.traits = 0  # for the next usage flags
        self.first_counts: np.ndarray | None = None
        self.accumulating = False  # the last forward pass ran under no_sync
        self._awaiting = False  # a forward pass outside no_sync has had no synchronised backward pass yet
        self.output_hidden = False  # no tensor was found in the last output, so any pass may use it
        self.inputs: Any = None  # of the forward pass that is running
        self._forwards = 0
        self._unaveraged = np.zeros(len(self.names), bool)
        self._behind_outputs = self._behind_wrapped_outputs = np.zeros(len(self.names), bool)
        self._hidden: dict[tuple[bytes, bool], np.ndarray] = {}
        self._leaf_hooks: list[RemovableHandle] = []
        self.always = [0] * len(self.names)
        self._clear()
        with all_trainable(self.parameters), torch.enable_grad():
            # While these live, all gradients are accumulated on one CUDA stream, where a bucket can read them.
            self.accumulators = [get_gradient_edge(parameter).node for parameter in self.parameters]
            self.hooks = [self.hook_parameter(index) for index in range(len(self.names))]
        self.detach = weakref.finalize(self, remove_hooks, self.hooks)

    def hook_parameter(self, index: int) -> RemovableHandle:
        hook = unserializable_hook(partial(on_gradient, weakref.ref(self), index))
        return self.parameters[index].register_post_accumulate_grad_hook(hook)

    def forwarded(self, output: Any, synchronised: bool) -> None:
        """Register a forward pass that recorded a graph."""
        self.forget_failed_pass()
        inputs, self.inputs = self.inputs, None
        self._forwards += 1
        self._awaiting |= synchronised
        self.accumulating = not synchronised
        self.output_hidden = False
        remove_hooks(self._leaf_hooks)
        if not any(parameter.requires_grad for parameter in self.parameters):
            return
        with torch._C.DisableTorchFunctionSubclass():
            outputs = outputs_in(output)
            self.output_hidden = not outputs
            if self.output_hidden and not isinstance(output, torch.Tensor):
                # Hook the inputs instead, to notice a backward pass that reaches no parameter.
                outputs = [(tensor, Visibility.UNSEEN) for tensor in differentiable_tensors(inputs)]
            for tensor, visibility in outputs:
                hook = tensor.register_hook(weakly(self._on_output, self._forwards, visibility, synchronised))
                if tensor.is_leaf:
                    self._leaf_hooks.append(hook)
            if self.first_counts is None and len(outputs) > 1 and not self.output_hidden:
                self._behind_outputs = self.behind(get_gradient_edge(tensor).node for tensor, _ in outputs)
                self._behind_wrapped_outputs = self.behind(
                    get_gradient_edge(tensor).node
                    for tensor, visibility in outputs
                    if visibility == Visibility.SEARCHED
                )

    def started(self) -> None:
        self.synchronised = (self._awaiting or self.output_hidden) and not self.accumulating

    def _on_output(self, forward: int, visibility: Visibility, synchronised: bool, _: torch.Tensor | None) -> None:
        self.enter()
        self.synchronised |= synchronised
        # False under torch.autograd.grad, which fills no .grad and which ranks may call unequally often.
        self.reached |= torch.autograd._is_checkpoint_valid()
        self.roots.append(_Root(forward, visibility, torch._C._current_autograd_node()))
        if self.synchronised and self.reached:
            self.opened()

    def entered_by_gradient(self) -> None:
        self.enter()
        if self.arrivals or self.roots:
            self.nested, self.thresholds = True, self.always

    def opened(self) -> None:
        """It is now certain that this pass is synchronised."""

    def arrived(self, index: int) -> None:
        """A parameter has got more gradients than its entry in `thresholds`, in a synchronised pass."""

    def pass_over(self) -> None:
        """End a pass that stays local."""
        if self.arrivals and self.accumulating and self.first_counts is None:
            self.traits |= Trait.ACCUMULATES_FIRST
        self.failed()

    def failed(self) -> None:
        self._unaveraged[self.arrivals] = True
        self._clear()

    def _clear(self) -> None:
        self.synchronised = self.reached = self.nested = False
        self.arrivals: list[int] = []
        self.counts = [0] * len(self.names)
        self.thresholds = self.always
        self.roots: list[_Root] = []

    def report(self, stale: list[int]) -> np.ndarray:
        """End a synchronised pass, and return this rank's usage flags for it."""
        counts = np.array(self.counts)
        used = counts > 0
        gradients = [parameter.grad for parameter in self.parameters]
        held = np.array([gradient is not None for gradient in gradients])
        dense = np.array([gradient is not None and not gradient.is_sparse for gradient in gradients])
        late = self.traits & Trait.LATE
        fresh = held if late else held & (used | self._unaveraged)
        facts = (
            fresh * Fact.FRESH
            | dense * Fact.DENSE
            | used * Fact.USED
            | self.missed(used) * Fact.MISSED
            | (~self.trainable & used) * Fact.UNFROZEN
            | (counts > 1) * Fact.TWICE
            | self.hidden(used) * Fact.HIDDEN
        )
        facts[stale] |= Fact.STALE
        if self.first_counts is not None:
            facts |= ((counts != self.first_counts) | (fresh & ~used)) * Fact.CHANGED
        elif self.arrivals:
            self.first_counts = counts
            facts |= (self._behind_outputs & ~used) * Fact.DROPPED
            facts |= (self._behind_wrapped_outputs & ~used) * Fact.STRANDED
            if all(root.visibility != Visibility.PLAIN for root in self.roots):
                self.traits |= Trait.OUTPUT_WRAPPED
        if not late:
            self.traits |= (not self._awaiting) * Trait.REPEATED | (not self.arrivals) * Trait.IDLE
        flags = pack_flags(facts, self.arrivals, self.traits)
        self._awaiting, self.traits = False, 0
        self._unaveraged[:] = False
        self._clear()
        return flags

    def missed(self, used: np.ndarray) -> np.ndarray:
        return self.trainable & ~used

    def hidden(self, used: np.ndarray) -> np.ndarray:
        key = used.tobytes(), self.nested
        if key not in self._hidden and len(self._hidden) < _MOST_WALKS:
            self._hidden[key] = used & ~self.visible()
        return self._hidden.get(key, np.zeros_like(used))

    def visible(self) -> np.ndarray:
        """The parameters that torch's own search would find: it starts from the last forward pass's outputs."""
        last = max((root.forward for root in self.roots), default=0)
        return self.behind(
            root.node for root in self.roots if root.forward == last and root.visibility != Visibility.UNSEEN
        )

    def behind(self, nodes: Iterable[Node]) -> np.ndarray:
        leaves = leaves_behind(nodes)
        return np.array([id(parameter) in leaves for parameter in self.parameters])


def on_gradient(reference: Callable[[], Observer | None], index: int, _: Any) -> None:
    """Runs for every parameter in every step, so it is one flat function, and leaves rare work to `arrived`."""
    observer = reference()
    if observer is None:
        return
    if current_task() != observer.task:
        observer.entered_by_gradient()
    observer.arrivals.append(index)
    observer.counts[index] = count = observer.counts[index] + 1
    if count > observer.thresholds[index] and observer.synchronised:
        observer.arrived(index)


def weakly(method: Callable[..., None], *bound: Any) -> Callable[..., None]:
    """`method` as a hook that does not keep its object alive."""
    owner, function = method.__self__, method.__func__  # type: ignore[attr-defined]
    return unserializable_hook(partial(_call, weakref.ref(owner), function, *bound))


def _call(reference: "weakref.ref[Any]", function: Callable[..., None], *args: Any) -> None:
    if (owner := reference()) is not None:
        function(owner, *args)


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
