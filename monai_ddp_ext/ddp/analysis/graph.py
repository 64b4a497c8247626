"""Looking into a network's output: its tensors, and the parameters that autograd can see behind them."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from types import ModuleType
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.nn.parallel.distributed import _find_tensors
from torch.utils._pytree import tree_leaves

_DEPTH = 8


class Visibility(Enum):
    """How torch's own DDP treats a tensor in the output."""

    PLAIN = auto()  # in lists, tuples and dicts: DDP can pass it through its own autograd node
    SEARCHED = auto()  # in a dataclass, say: DDP only starts its search for used parameters there
    UNSEEN = auto()


def outputs_in(output: Any) -> list[tuple[torch.Tensor, Visibility]]:
    if isinstance(output, torch.Tensor):
        return [(output, Visibility.PLAIN)] if output.requires_grad else []
    visibilities = {id(tensor): Visibility.SEARCHED for tensor in _find_tensors(output)}
    visibilities.update((id(leaf), Visibility.PLAIN) for leaf in tree_leaves(output))
    return [(tensor, visibilities.get(id(tensor), Visibility.UNSEEN)) for tensor in differentiable_tensors(output)]


def differentiable_tensors(output: Any) -> list[torch.Tensor]:
    """Find tensors that require grad in containers and attributes. Gradients stay right if one is missed."""
    found: list[torch.Tensor] = []
    seen: dict[int, Any] = {}
    level = [output]
    for _ in range(_DEPTH):
        below: list[Any] = []
        for item in level:
            if id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, torch.Tensor):
                found += [item] if item.requires_grad else []
            elif isinstance(item, Mapping):
                below += item.values()
            elif isinstance(item, list | tuple | set | frozenset):
                below += item
            elif not isinstance(item, torch.nn.Module | type | ModuleType):
                below += getattr(item, "__dict__", {}).values()
                below += [getattr(item, name, None) for name in getattr(type(item), "__slots__", ())]
        level = below
    return found


def leaves_behind(roots: Iterable[Node]) -> set[int]:
    """The `id` of each leaf tensor in the graph under `roots`."""
    seen = set(roots)
    stack, leaves = list(seen), set()
    while stack:
        node = stack.pop()
        if not node.next_functions and hasattr(node, "variable"):
            leaves.add(id(node.variable))
        for successor, _ in node.next_functions:
            if successor is not None and successor not in seen:
                seen.add(successor)
                stack.append(successor)
    return leaves
