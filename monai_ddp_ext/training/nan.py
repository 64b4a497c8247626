"""Noticing that a training has broken down numerically, before its network is validated, published or saved."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

# Skipped steps in a row. The first few are a GradScaler's way to find its scale, but no scale cures a NaN loss.
_MOST_SKIPS, _MOST_SKIPS_WITH_NAN_LOSS = 31, 4


class NanCheck:
    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._placeholders: set[str] = set()
        self._infinite: set[str] = set()  # parameters that are so on purpose
        self._sums: list[float] = []
        self._scales: dict[int, float] = {}
        self._skips = 0.0
        self._loss_was_finite = False

    def watch(self, name: str, module: nn.Module) -> None:
        """Call it before the first step. A buffer that is NaN then is meant to be, unless it is a statistic."""
        self._modules[name] = module
        self._placeholders |= {key for key in _holding(name, module, "buffers") if ".running_" not in key}
        self._infinite |= set(_holding(name, module, "parameters", torch.isinf))

    def bad_weights(self, with_buffers: bool = True) -> str | None:
        """Under a GradScaler, NaN never reaches the parameters, but it does reach BatchNorm's statistics."""
        for kind in ("parameters", "buffers") if with_buffers else ("parameters",):
            found = [key for name, module in self._modules.items() for key in _holding(name, module, kind)]
            if found := [key for key in found if key not in self._placeholders]:
                more = f" and {len(found) - 1} more" * (len(found) > 1)
                return f"the {'weights' if kind == 'parameters' else kind} ({found[0]}{more}) are NaN"
        for name, module in self._modules.items():
            trained = {
                f"{name}.{key}" for key, each in module.named_parameters() if each.requires_grad
            } - self._infinite
            for key in trained.intersection(_holding(name, module, "parameters", torch.isinf)):
                return f"the weights ({key}) are infinite"
        return None

    def skipped_steps(self, scalers: Iterable[Any], output: Any = None) -> str | None:
        """Call it before the first epoch and after each. `output` is the last step's, with its loss."""
        scalers = [scaler for scaler in scalers if scaler.is_enabled()]
        if not scalers:
            return None
        sums = [float(parameter.detach().sum()) for _, parameter in _tensors(self._modules.values(), "parameters")]
        before, self._scales = self._scales, {id(scaler): scaler.get_scale() for scaler in scalers}
        if 0 in self._scales.values():
            return "the GradScaler has skipped so many steps that its scale is 0"
        if sums == self._sums:  # Each skipped step has lowered the scale once.
            self._skips += max(_times_lowered(scaler, before.get(id(scaler))) for scaler in scalers)
            self._loss_was_finite |= loss_is_finite(output)
        else:
            self._sums, self._skips, self._loss_was_finite = sums, 0, False
        if round(self._skips) > (_MOST_SKIPS if self._loss_was_finite else _MOST_SKIPS_WITH_NAN_LOSS):
            return f"the GradScaler has skipped the last {round(self._skips)} steps"
        return None


def nan_error(problem: str, when: str) -> FloatingPointError:
    return FloatingPointError(f"Non-finite loss or gradient: {problem} {when}.")


def _tensors(modules: Iterable[nn.Module], kind: str) -> Iterator[tuple[str, torch.Tensor]]:
    for module in modules:
        for key, tensor in getattr(module, f"named_{kind}")():
            if not nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and tensor.layout == torch.strided:
                yield key, tensor


def _holding(name: str, module: nn.Module, kind: str, test: Callable[..., Any] = torch.isnan) -> list[str]:
    """By default only NaN counts: masks and observers hold infinities on purpose."""
    flags = {key: test(tensor).any() for key, tensor in _tensors([module], kind) if not tensor.is_meta}
    return [f"{name}.{key}" for key, flag in flags.items() if flag]


def _times_lowered(scaler: Any, earlier: float | None) -> float:
    return math.log(scaler.get_scale() / earlier, scaler.get_backoff_factor()) if earlier else 0


def loss_is_finite(output: Any, may_wait: bool = True) -> bool:
    """True if no loss can be found, or if reading it means waiting for a GPU and that is not allowed."""
    if isinstance(output, Mapping):
        return all(loss_is_finite(value, may_wait) for key, value in output.items() if "loss" in str(key))
    if isinstance(output, list | tuple):
        return all(loss_is_finite(each, may_wait) for each in output)
    if isinstance(output, torch.Tensor) and output.numel() == 1 and (may_wait or output.is_cpu):
        output = output.item()
    return not isinstance(output, float) or math.isfinite(output)
