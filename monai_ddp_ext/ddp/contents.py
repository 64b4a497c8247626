"""A network's parameters and buffers, cached because walking its modules in every step is slow."""

from collections.abc import Collection

import torch
from torch import nn


class Contents:
    def __init__(self, module: nn.Module, ignored: Collection[str]) -> None:
        self.module, self._ignored = module, ignored
        self.parameters = trained_parameters(module, ignored)
        self._kinds = self._list_kinds()
        self._index_layers()

    def _index_layers(self) -> None:
        layers = dict(self.module.named_modules())
        self._tables = [table for layer in layers.values() for table in (layer._parameters, layer._modules)]
        self._buffers = [(f"{name}." if name else "", layer._buffers) for name, layer in layers.items()]
        self._entries = self._list_entries()

    def outdated(self) -> bool:
        """Whether a parameter has been added, removed, replaced, cast or resized."""
        entries = self._list_entries()
        if list(map(id, entries)) != list(map(id, self._entries)):
            if not all(isinstance(entry, nn.Parameter | nn.Module | None) for entry in entries):
                return False  # torch.func.functional_call swaps in plain tensors for one call
            self._index_layers()
            now = trained_parameters(self.module, self._ignored)
            if set(map(id, now.values())) != set(map(id, self.parameters.values())):
                return True
        return self._list_kinds() != self._kinds

    def buffers(self) -> list[torch.Tensor]:
        found = {
            id(buffer): buffer
            for prefix, table in self._buffers
            if table
            for name, buffer in table.items()
            if buffer is not None and prefix + name not in self._ignored
        }
        return list(found.values())

    def _list_entries(self) -> list[object]:
        return [entry for table in self._tables if table for entry in table.values()]

    def _list_kinds(self) -> list[tuple[object, ...]]:
        return [(parameter.dtype, parameter.shape, parameter.stride()) for parameter in self.parameters.values()]


def trained_parameters(module: nn.Module, ignored: Collection[str]) -> dict[str, nn.Parameter]:
    """The parameters that can have a gradient, now or once unfrozen. A tied one appears once."""
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if name not in ignored and (parameter.is_floating_point() or parameter.is_complex())
    }
