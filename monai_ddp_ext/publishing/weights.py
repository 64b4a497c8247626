"""Putting a model file's weights into the network for a while."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

NOT_FINITE = "has NaN or infinite weights"
_COMPILED = "_orig_mod"


class Unusable(Exception):
    """A file cannot be scored. The message completes a sentence about it."""


def bare(network: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and `torch.compile`."""
    if isinstance(network, DistributedDataParallel | DataParallel):
        return bare(network.module)
    children = dict(network.named_children())
    return bare(children[_COMPILED]) if _COMPILED in children else network


def read_weights(path: Path, network: nn.Module) -> Mapping[str, Any]:
    """The file's state dict, on its own or under any key."""
    try:
        content = torch.load(path, map_location="cpu")  # as inference does
    except (MemoryError, PermissionError):
        raise
    except Exception as failure:  # A damaged file makes torch fail in many ways.
        raise Unusable(f"cannot be read ({type(failure).__name__})") from None
    if not isinstance(content, Mapping):
        raise Unusable("holds no state dict")
    keys = network.state_dict().keys()
    choices = [each for each in (content.get("model"), content, *content.values()) if isinstance(each, Mapping)]
    for each in choices:
        if isinstance(each, dict) and any(str(key).startswith(f"{_COMPILED}.") for key in each):
            nn.modules.utils.consume_prefix_in_state_dict_if_present(each, f"{_COMPILED}.")
    weights = max(choices, key=lambda each: len(keys & each.keys()))
    # Masks and observers hold infinities on purpose, so other buffers do not count.
    trained = {name for name, _ in network.named_parameters()} | {name for name in keys if ".running_" in f".{name}"}
    tensors = [weights[name] for name in trained & weights.keys() if isinstance(weights[name], torch.Tensor)]
    if not all(each.isfinite().all() for each in tensors if each.layout == torch.strided and each.is_floating_point()):
        raise Unusable(NOT_FINITE)
    return weights


@contextmanager
def loaded(path: Path, network: nn.Module, strict: bool) -> Iterator[None]:
    """The network itself takes the weights, since inferers and detectors hold it too. Afterwards it is as it was."""
    weights, own = read_weights(path, network), network.state_dict()
    if any(map(nn.parameter.is_lazy, own.values())):
        raise Unusable("cannot be scored before the network's lazy layers are built")
    if not own.keys() & weights.keys():
        raise Unusable("no longer fits the network (it has none of its layers)")
    for name, value in own.items():
        shape = getattr(weights.get(name), "shape", None)
        if shape is not None and isinstance(value, torch.Tensor) and shape != value.shape:
            raise Unusable(f"no longer fits the network ({name} is {list(shape)}, not {list(value.shape)})")
        own[name] = value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
    modes = {module: module.training for module in network.modules()}
    try:
        try:
            network.load_state_dict(weights, strict=strict)
        except RuntimeError:
            raise Unusable("no longer fits the network (it has other layers)") from None
        yield
    finally:
        network.load_state_dict(own)
        for module, is_training in modes.items():
            module.training = is_training
