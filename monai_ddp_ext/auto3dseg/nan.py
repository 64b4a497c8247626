"""Stop a template's loop on NaN. It hands us nothing, so its networks are found as they are called."""

import gc
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from monai_ddp_ext import patches
from monai_ddp_ext.training.nan import NanCheck, nan_error


class NanWatch:
    """Checks when a validation begins, and when `check` is called."""

    def __init__(self) -> None:
        self._nan = NanCheck()
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._networks: set[int] = set()  # the outermost of those
        self._scalers: list[Any] | None = None
        self._has_trained = False  # since the last check
        patches.install("template_nan", register_module_forward_pre_hook, self._before_forward)

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if id(module) not in self._seen and torch.is_grad_enabled() and any(True for _ in module.parameters()):
            self._seen.update({id(layer): layer for layer in module.modules()})
            network = module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module
            self._networks |= {id(module), id(network)}
            self._nan.watch(type(network).__name__, network)
        if id(module) not in self._networks:
            return
        if module.training:
            self._has_trained = True
        elif self._has_trained and not torch.is_grad_enabled():
            self.check("before a validation")

    def check(self, when: str) -> None:
        self._has_trained = False
        if self._scalers is None and self._seen:
            self._scalers = [each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler)]
        if problem := self._nan.bad_weights() or self._nan.skipped_steps(self._scalers or ()):
            raise nan_error(problem, when)
