"""Turning the DistributedDataParallel that someone else's code builds into AutoDDP."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.after_import import after_import


def replace_ddp(mode: str, on_built: Callable[[Any], object]) -> None:
    """Patch the constructor, once torch is imported. Rebinding the name would miss earlier imports.

    A subclass stays what it is, since it may rely on torch's reducer. So does a wrapper that is copied or unpickled.
    """

    def patch(module: ModuleType) -> None:
        stock = module.DistributedDataParallel
        construct = stock.__init__

        @wraps(construct)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if type(self) is not stock:
                return construct(self, *args, **kwargs)
            from monai_ddp_ext.ddp import AutoDDP

            self.__class__ = AutoDDP
            AutoDDP.__init__(self, *args, mode=mode, **kwargs)
            on_built(self)

        patches.install("script_ddp", setattr, stock, "__init__", __init__)

    after_import("torch.nn.parallel.distributed", patch)
