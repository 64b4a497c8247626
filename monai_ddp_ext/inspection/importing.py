"""Building a network from an import path."""

import difflib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.inspection.probe import Subject

_NETS = "monai.networks.nets"

# For arguments of MONAI's networks that have no default.
_USUAL = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 2,
    "img_size": 32,
    "patch_size": 16,
    "channels": (16, 32, 64),
    "strides": (2, 2),
}


def network_at(path: str, arguments: Mapping[str, Any]) -> Subject:
    """`path` is `package.module.Name`, `package.module:Name`, `file.py:Name` or a name in `monai.networks.nets`."""
    found = _resolve(path)
    if isinstance(found, nn.Module):
        if arguments:
            raise UsageError(f"{path} is a network that is built already, so it takes no --set.")
        return Subject(found)
    if not callable(found):
        raise UsageError(f"{path} is a {type(found).__name__}. Name a network, its class, or a function that makes it.")
    missing = [name for name in _required(found) if name not in arguments]
    usual = _USUAL if found.__module__.startswith(_NETS) else {}
    assumed = {name: usual[name] for name in missing if name in usual}
    if missing := [name for name in missing if name not in assumed]:
        raise UsageError(f"{path} needs arguments. Add: {' '.join(f'--set {name}=VALUE' for name in missing)}")
    try:
        network = found(**assumed, **arguments)
    except Exception as failure:
        raise UsageError(f"{path} could not be built ({type(failure).__name__}: {failure}). Check --set.") from failure
    if not isinstance(network, nn.Module):
        raise UsageError(f"{path} makes a {type(network).__name__}, not a torch.nn.Module.")
    notes = [f"Built with {', '.join(f'{name}={value}' for name, value in assumed.items())}; --set changes that."]
    return Subject(network, notes=tuple(notes if assumed else ()))


def _resolve(path: str) -> Any:
    file, _, name = path.rpartition(":")
    if path.isidentifier():
        path = f"{_NETS}.{path}"
    elif file.endswith(".py"):
        script = Path(file).expanduser().resolve()
        if not script.is_file():
            raise UsageError(f"The file {script} does not exist.")
        sys.path.insert(0, str(script.parent))
        path = f"{script.stem}:{name}"
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(path)
    except Exception as failure:
        hint = ""
        if isinstance(failure, AttributeError) and failure.name:
            names = {name.lower(): name for name in reversed(dir(failure.obj))}  # a class wins over its module
            nearest = difflib.get_close_matches(failure.name.lower(), names, n=1)
            hint = f" Did you mean '{names[nearest[0]]}'?" if nearest else ""
        raise UsageError(
            f"'{path}' cannot be imported ({type(failure).__name__}: {failure}).{hint} Give the folder of a bundle or "
            "of a MONAI Label app, or an import path such as monai.networks.nets.UNETR or model.py:Net."
        ) from failure


def _required(factory: Callable[..., Any]) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(factory).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
