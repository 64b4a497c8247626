"""Proxies of `torch` and `torch.cuda` that only a template's own files import. Libraries get the real modules.

Templates take the number of GPUs for the number of workers, name their device by number, and ask every GPU for its
free memory. The proxies return the job's values, which are equal on all workers and need no other worker's GPU.
"""

import builtins
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from monai_ddp_ext import patches


def show_to(folder: Path, views: Mapping[str, ModuleType]) -> None:
    """From now on, a file under `folder` that imports one of these modules gets its view."""
    stock, inside = builtins.__import__, tuple(os.path.join(path, "") for path in (folder, folder.resolve()))

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module = stock(name, globals, locals, fromlist, level)
        if name.startswith("torch") and globals and str(globals.get("__file__")).startswith(inside):
            return views.get(module.__name__, module)
        return module

    patches.install("template_imports", setattr, builtins, "__import__", import_)


def torch_views(
    device: torch.device, workers: int, memory: tuple[int, int] | None, save: Callable[..., None]
) -> dict[str, ModuleType]:
    answers: dict[str, Any] = {"device_count": lambda: workers, "set_device": lambda device: None}
    if memory:
        answers["mem_get_info"] = lambda device=None: tuple(memory)
        if torch.cuda.device_count() < workers:
            answers["get_device_properties"] = lambda device=None: SimpleNamespace(total_memory=memory[1])
    cuda = _view(torch.cuda, **answers)
    return {"torch.cuda": cuda, "torch": _view(torch, cuda=cuda, device=_device_class(device), save=save)}


def _view(module: ModuleType, **replaced: Any) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(replaced, __getattr__=lambda name: getattr(module, name))
    return view


def _device_class(own: torch.device) -> type:
    """`torch.device`, with this worker's device for any GPU."""

    class Redirecting(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
            kind = args[0] if args else kwargs.get("type", kwargs.get("device"))
            return own if isinstance(kind, int) or str(kind).startswith("cuda") else torch.device(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, torch.device)

    return Redirecting("device", (), {})
