"""Where a config keeps its parts, whatever it calls them, and whether it can be trained."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from monai_ddp_ext.bundle.config import (
    MISSING,
    Config,
    get,
    is_expression,
    literal_path,
    missing_key,
    origin,
    references,
    shown,
    target,
    walk,
)
from monai_ddp_ext.errors import UsageError, stream_refusal
from monai_ddp_ext.options import Options, parse_options

OURS = "ddp_ext"
"""The overlay's key."""

_SUPERVISED_NEEDS = ("device", "max_epochs", "train_data_loader", "network", "optimizer", "loss_function")


def trainers(config: Config) -> list[str]:
    found = [key for key, value in walk(config) if _is_engine(value, "Trainer", "train_data_loader")]
    usual = [origin(config, key) for key in ("train::trainer", "trainer")]
    return found or [key for key in usual if target(get(config, key)) or is_expression(get(config, key))][:1]


def evaluators(config: Config) -> list[str]:
    return [key for key, value in walk(config) if _is_engine(value, "Evaluator", "val_data_loader")]


def validators(config: Config) -> list[str]:
    """The evaluators that a `ValidationHandler` runs."""
    return [origin(config, f"{key}::validator") for key, value in walk(config) if target(value) == "ValidationHandler"]


def _is_engine(value: Any, kind: str, loader: str) -> bool:
    return bool(target(value)) and (target(value).endswith(kind) or loader in value) and "_mode_" not in value


def require_trainer(config: Config) -> None:
    if not (found := trainers(config)):
        raise UsageError(
            "This config cannot be trained: it has no key 'train#trainer' or 'trainer', and no other key holds a "
            "MONAI trainer. List the bundle's training config first. For a loop of its own, use `monai-ddp run`."
        )
    for key in found:
        trainer = get(config, key)
        if target(trainer) == "SupervisedTrainer" and not trainer["_target_"].startswith("scripts"):
            for name in _SUPERVISED_NEEDS:
                if name not in trainer:
                    raise UsageError(f"This config cannot be trained: it has no key '{shown(key)}#{name}'.")


def only_evaluates(config: Config, run: str) -> bool:
    return (
        get(config, run) is not MISSING
        and _uses(config, run, evaluators(config))
        and not _uses(config, run, trainers(config))
    )


def _uses(config: Config, run: str, parts: list[str]) -> bool:
    return any(f"{part}::".startswith(f"{key}::") for key in needed_keys(config, [run]) for part in parts)


def check_sections(
    config: Config, run: str, others: Iterable[str], added_later: Collection[str] | None, evaluates: bool = False
) -> None:
    """Refuse a run that could only fail or do nothing. `added_later` are keys still to come; None if any may be."""
    if get(config, run) is MISSING:
        raise UsageError(f"There is nothing to run: {missing_key(config, run)} Name the section with --run_id.")
    if not evaluates:
        require_trainer(config)
    used = needed_keys(config, [run, *others])
    if added_later is not None and os.environ.get("MONAI_ALLOW_MISSING_REFERENCE", "0") == "0":
        for key, user in used.items():
            if user and get(config, key) is MISSING and key.partition("::")[0] not in added_later:
                raise UsageError(f"'{shown(user)}' refers to '@{shown(key)}', but {missing_key(config, key)}")
    found = trainers(config)
    if not (evaluates or _uses(config, run, found)):
        raise UsageError(
            f"This config would not train: its '{run}' does not use '{shown(found[0])}'. "
            "Name a section that does with --run_id, or use `python -m monai.bundle run`."
        )


def needed_keys(config: Config, sections: list[str]) -> dict[str, str]:
    """Each key that evaluating the sections needs, and the key that refers to it."""
    used, waiting = dict.fromkeys(sections, ""), list(sections)
    while waiting:
        start = waiting.pop()
        for key, value in walk(get(config, start), start):
            for referred in references(key, value):
                if referred not in used:
                    used[referred] = key
                    waiting.append(referred)
    return used


def check_divisible(config: Config) -> None:
    """Refuse, for several workers, a stream of cases that the config makes no move to divide."""
    if any(isinstance(value, str) and "DistributedDataParallel" in value for _, value in walk(config)):
        return
    for trainer in trainers(config):
        dataset = origin(config, origin(config, f"{trainer}::train_data_loader") + "::dataset")
        if target(get(config, dataset)).endswith(("IterableDataset", "ShuffleBuffer", "GridPatchDataset")):
            raise stream_refusal(f"'{shown(dataset)}'")


def overlay_options(config: Config, given: dict[str, Any] | None = None) -> Options:
    """The settings under the overlay's key, with `given` over them."""
    typed = {name: value for name, value in config[OURS].items() if name not in ("hook", "state_dir", "tracking")}
    parse_options(typed, prefix=f"{OURS}#")
    return parse_options({**typed, **(given or {})}, prefix="--")


def bundle_folder(config_folder: Path) -> Path:
    folder = config_folder.absolute()
    return folder.parent if folder.name == "configs" else folder


def state_folder(config: Config, bundle: Path) -> Path:
    """The same folder each time for one output folder, so not under an `output_dir` that is named by the clock."""
    if chosen := literal_path(config, f"{OURS}::state_dir"):
        return Path(chosen).expanduser().absolute()
    if config[OURS].get("state_dir"):
        raise UsageError(f"{OURS}#state_dir must be a path, or paths joined with +, not {config[OURS]['state_dir']!r}.")
    output = literal_path(config, "output_dir") or Path(literal_path(config, "bundle_root") or bundle, "eval")
    return Path(output, OURS).absolute()
