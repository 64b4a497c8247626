"""Building a bundle's network, and nothing else of it, for `monai-ddp inspect`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.inspection.probe import Shape, Subject
from monai_ddp_ext.options import suggest

_CONFIGS = [f"{name}.{suffix}" for name in ("train", "inference") for suffix in ("json", "yaml", "yml")]


def bundle_network(target: Path, key: str | None, overrides: Mapping[str, Any]) -> Subject:
    """`target` is a bundle's folder or one of its configs. `key` names the network in the config."""
    config = _find_config(target) if target.is_dir() else target
    root = config.parent.parent if config.parent.name == "configs" else config.parent
    sys.path.insert(0, str(root))
    try:
        parser = ConfigParser()
        parser.read_config(str(config))
        if (config.parent / "metadata.json").is_file():
            parser.read_meta(str(config.parent / "metadata.json"))
    except Exception as failure:
        raise UsageError(f"{config} or its metadata cannot be read: {failure}") from failure
    keys = [str(name) for name in parser.get() if name != parser.meta_key]
    key = key or next((name for name in ("network_def", "network") if name in keys), None)
    if key is None or key not in parser:
        likely = [name for name in keys if any(word in name for word in ("net", "model", "_def"))]
        raise UsageError(
            f"{config} has no '{key or 'network_def'}'.{suggest(key or '', keys)} "
            f"Name the network's key with --model, such as: {', '.join(likely or keys)}."
        )
    for name in overrides:
        if (head := name.replace("::", "#").partition("#")[0]) not in keys:
            raise UsageError(f"--set names '{head}', which is not in {config}.{suggest(head, keys)}")
    try:
        parser.update({"bundle_root": str(root), "device": "$torch.device('cpu')", **overrides})
        parser.globals["torch"] = torch
        network = parser.get_parsed_content(key)
    except Exception as failure:
        cause: BaseException = failure
        while cause.__cause__:
            cause = cause.__cause__
        raise UsageError(
            f"'{key}' in {config} could not be built ({type(cause).__name__}: {cause}). "
            f"--set changes an entry, as in --set {key}#pretrained=false."
        ) from failure
    if not isinstance(network, torch.nn.Module):
        raise UsageError(f"'{key}' in {config} is a {type(network).__name__}. Name the network's key with --model.")
    return Subject(network, _stated_shape(parser))


def _find_config(folder: Path) -> Path:
    configs = folder / "configs"
    for name in _CONFIGS:
        if (configs / name).is_file():
            return configs / name
    others = ", ".join(sorted(path.name for path in configs.iterdir())) or "nothing"
    raise UsageError(f"{configs} has no train or inference config. Give one of its files instead. It holds: {others}.")


def _stated_shape(parser: ConfigParser) -> Shape | None:
    """The first input's shape in the metadata, unless it is a formula such as "8*n"."""
    inputs = parser.get(f"{parser.meta_key}#network_data_format#inputs") or {}
    first = next((entry for entry in inputs.values() if isinstance(entry, dict)), {})
    sizes = [str(size) for size in (first.get("num_channels"), *(first.get("spatial_shape") or ()))]
    return tuple(map(int, sizes)) if len(sizes) > 1 and all(size.isdecimal() for size in sizes) else None
