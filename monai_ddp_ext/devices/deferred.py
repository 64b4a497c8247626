"""Bind an unmodified script to its GPU without running ahead of it.

Scripts set variables such as `CUDA_VISIBLE_DEVICES` and `OMP_NUM_THREADS` before they import torch, so we neither
import torch nor start CUDA for them.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from monai_ddp_ext.devices.binding import worker_device
from monai_ddp_ext.errors import UsageError


def bind_when_cuda_starts() -> None:
    if "torch.cuda" in sys.modules:
        sys.modules["torch.cuda"]._lazy_call(_bind)
    else:
        sys.meta_path.insert(0, _AfterCudaImport())


def _bind() -> None:
    try:
        worker_device()
    except UsageError:  # the script has narrowed the mask itself
        return


class _AfterCudaImport:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "torch.cuda" else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_bind(module: ModuleType) -> None:
                load(module)
                module._lazy_call(_bind)

            spec.loader.exec_module = load_and_bind
        return spec
