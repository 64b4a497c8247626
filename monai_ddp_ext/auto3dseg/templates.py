"""Find templates on disk, and load their algo classes."""

import os
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from monai_ddp_ext.auto3dseg.memory import usable_memory
from monai_ddp_ext.devices import inventory
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import suggest

ALGO_FILE = Path("scripts", "algo.py")
_USUAL_PLACES = ("", "algorithm_templates", "auto3dseg/algorithm_templates")


def is_template(folder: Path) -> bool:
    return (folder / ALGO_FILE).is_file()


def templates_in(folder: Path) -> list[Path]:
    return sorted(filter(is_template, folder.glob("[!.]*")))


def list_templates(templates_dir: str | Path, names: str | Sequence[str] | None) -> list[Path]:
    """The named templates in a folder, which may also be one template or a checkout that holds them."""
    root = Path(os.path.abspath(os.path.expanduser(str(templates_dir).strip())))
    # A work folder's algos look like templates too, so what lies in `algorithm_templates` comes first.
    places = (templates_in(root / place) for place in reversed(_USUAL_PLACES))
    found = [root] if is_template(root) else next(filter(None, places), [])
    if not found:
        problem = f"no folder in it has {ALGO_FILE}" if root.is_dir() else "there is no such folder"
        raise UsageError(
            f"There are no Auto3DSeg templates in {templates_dir}: {problem}. Give a local copy of "
            "auto3dseg/algorithm_templates, from the repository Project-MONAI/research-contributions."
        )
    known = {folder.name.lower(): folder for folder in found}
    wanted = re.findall(r"[^\s,;]+", (names if isinstance(names, str) else ",".join(names or ())).lower())
    for name in wanted:
        if name not in known:
            raise UsageError(f"{root} has no template '{name}'.{suggest(name, known)} It has: {', '.join(known)}.")
    return [known[name] for name in wanted] or found


@cache
def stock_class(folder: Path) -> type:
    """The algo class of the template in `folder`."""
    from monai.apps.auto3dseg import BundleAlgo

    # Import under a unique package name: two folders may hold different templates called "segresnet".
    package = ModuleType(f"auto3dseg_template_{zlib.crc32(os.fsencode(folder)):08x}")
    package.__path__ = [str(folder)]
    sys.modules[package.__name__] = package
    module = import_module(f"{package.__name__}.scripts.algo")
    if ask_cuda := getattr(module, "get_mem_from_visible_gpus", None):
        vars(module)["get_mem_from_visible_gpus"] = partial(_free_memory, ask_cuda)

    classes = [found for found in vars(module).values() if isinstance(found, type) and issubclass(found, BundleAlgo)]
    named = [found for found in classes if found.__name__.lower() == f"{folder.name.lower()}algo"]
    leaves = [found for found in classes if not any(found in other.__mro__[1:] for other in classes)]
    if len(candidates := set(named or leaves) - {BundleAlgo}) != 1:
        raise UsageError(
            f"{folder / ALGO_FILE} must define one subclass of BundleAlgo, named {folder.name.capitalize()}Algo."
        )
    return candidates.pop()


def _free_memory(ask_cuda: Callable[[], list[int]]) -> list[int]:
    """Asking CUDA would leave a context on every GPU while the workers train, and finds nothing without a GPU."""
    sizes = usable_memory(inventory().gpus)
    return [size.free for size in sizes] if sizes else ask_cuda()
