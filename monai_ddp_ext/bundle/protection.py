"""Adapting a parsed config, in a worker, before any of it is evaluated. The bundle's files stay as they are."""

import copy
import os
import random
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from monai.bundle import ConfigParser

from monai_ddp_ext import collectives, patches
from monai_ddp_ext.bundle import engines, shape
from monai_ddp_ext.bundle.config import Config, get, is_expression, origin, target, walk
from monai_ddp_ext.bundle.saved_config import redact_saved_config
from monai_ddp_ext.bundle.shape import OURS
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.data import skipping
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.fingerprint import Fingerprint, checksum
from monai_ddp_ext.training.record import unfinished_seed
from monai_ddp_ext.training.settings import settings_of
from monai_ddp_ext.variables import DEVICE, STORE_POLICY

_PARTS = "ddp_ext_parts"
_ENGINES = engines.__name__
_DDP = "DistributedDataParallel"
_FIRST_GPU = re.compile(
    r"""torch\.device\(\s*["']cuda(:0)?["'](\s+if torch\.cuda\.is_available\(\) else ["']cpu["'])?\s*\)"""
)
_INCIDENTAL = (OURS, "_meta_", "device", "run_name", "save_execute_config", "execute_config")


def protect(
    parser: ConfigParser,
    config_folder: Path | None,
    folder: Path | None = None,
    facts: Fingerprint | None = None,
    evaluates: bool = False,
) -> None:
    """Give the config this worker's device, `AutoDDP`, shards and our handlers. Every rank must call this."""
    parser.resolve_macro_and_relative_ids()
    config: Config = parser.config
    if not evaluates:
        shape.require_trainer(config)
    options, bundle = shape.overlay_options(config), shape.bundle_folder(config_folder or Path())
    if options.cases == "skip" and not skipping.is_on():
        raise UsageError(f"{OURS}#cases cannot be skip without a supervisor. Train with `monai-ddp bundle run`.")
    sys.path.insert(1, str(bundle))  # MONAI does so only after `initialize`, which may build the trainer.
    config[OURS].pop("hook", None)
    os.environ[STORE_POLICY] = options.store
    tracking = config[OURS].pop("tracking", {})
    trainers, evaluators, validators = shape.trainers(config), shape.evaluators(config), shape.validators(config)
    trainers = [] if evaluates else trainers
    context = WorkerContext.inherited(folder or shape.state_folder(config, bundle))
    context = replace(context, options=options, fingerprint=_fingerprint(config, bundle) | (facts or {}))
    if "RANK" in os.environ:
        _join(context, on_cpu=config.get("device") == "cpu")
    context = replace(context, seed=_seed_alike(context))

    parts: Config = {
        "wrap": _function("monai_ddp_ext.AutoDDP", mode=options.mode),
        "shard": _function("monai_ddp_ext.data.sharding.shard_for_training"),
        "store": _function(f"{_ENGINES}.prepare_tracking", policy=options.store),
    }
    config[_PARTS] = parts
    for number in range(len(trainers)):
        own_dir = context.state_dir / f"trainer_{number}" if len(trainers) > 1 else context.state_dir
        settings = {"handlers": copy.deepcopy(tracking.get("trainer", [])), "context": len(engines.contexts)}
        engines.contexts.append(replace(context, state_dir=own_dir))
        parts[f"trainer_{number}"] = _function(f"{_ENGINES}.protect_trainer", **settings)
    for number, key in enumerate(evaluators):
        settings = {"handlers": copy.deepcopy(tracking.get("validator", []))}
        if evaluates:
            part = _function(f"{_ENGINES}.protect_evaluation", context=len(engines.contexts), **settings)
            engines.contexts.append(context)
        else:
            part = _function(f"{_ENGINES}.protect_evaluator", is_validator=key in validators, **settings)
        parts[f"evaluator_{number}"] = part

    if "RANK" in os.environ:
        _use_own_device(parser)
        _use_auto_ddp(parser, options.mode)
    for key, value in list(walk(config)):
        if target(value) == "DistributedSampler" and "even_divisible" in value:
            value["even_divisible"] = True  # As training needs it. Validation gets shards of ours.
        elif target(value) == "MLFlowHandler" and value["_target_"].startswith(("MLFlowHandler", "monai")):
            value["_target_"] = "monai_ddp_ext.handlers.MLFlowHandler"
            _pass_through(parser, key, "store")
    for number, key in enumerate(trainers):
        _pass_through(parser, origin(config, f"{key}::train_data_loader"), "shard")
        _pass_through(parser, key, f"trainer_{number}")
    for number, key in enumerate(evaluators):
        _pass_through(parser, key, f"evaluator_{number}")
    parser.parse(reset=True)
    redact_saved_config(parser)


def _fingerprint(config: Config, bundle: Path) -> Fingerprint:
    """The config with its overrides, and the bundle's own code."""
    settings = {key: value for key, value in config.items() if key not in _INCIDENTAL}
    code = {path.relative_to(bundle).as_posix(): checksum(path.read_bytes()) for path in bundle.glob("scripts/**/*.py")}
    return {"config": settings_of(settings), "code": code}


def _join(context: WorkerContext, on_cpu: bool) -> None:
    """Join the group, and make harmless the calls with which a bundle would do so itself."""
    if on_cpu:
        os.environ.setdefault(DEVICE, "cpu")
    if context.init_process_group().type == "cpu":
        patches.install("bundle_set_device", setattr, torch.cuda, "set_device", lambda device: None)
    join = dist.init_process_group

    def join_unless_joined(*args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            join(*args, **kwargs)

    patches.install("bundle_process_group", setattr, dist, "init_process_group", join_unless_joined)


def _seed_alike(context: WorkerContext) -> int:
    """A config that splits its cases at random must split them alike on every rank, and again when it is resumed."""

    def choose() -> int:
        may_resume = context.attempt or context.options.resume == "auto"
        earlier = unfinished_seed(context.state_dir) if may_resume else None
        return next(seed for seed in (earlier, context.seed, random.getrandbits(31)) if seed is not None)

    seed = collectives.on_rank_0(choose)
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(seed)
    return seed


def _use_own_device(parser: ConfigParser) -> None:
    for key, value in list(walk(parser.config)):
        if key.endswith(("::device", "::map_location")) and value in ("cuda", "cuda:0"):
            parser[key] = "@device"
        elif is_expression(value):
            parser[key] = _FIRST_GPU.sub("@device", value)
    parser["device"] = {"_target_": "monai_ddp_ext.worker_device"}


def _use_auto_ddp(parser: ConfigParser, mode: str) -> None:
    expressions = [(key, value) for key, value in walk(parser.config) if is_expression(value)]
    aliases = [name for _, value in expressions for name in re.findall(rf"import {_DDP} as (\w+)", value)]
    call = re.compile(rf"(?<![\w.@:])((\w+\.)*{'|'.join([_DDP, *aliases])})\(")
    for key, value in expressions:
        parser[key] = call.sub(f"@{_PARTS}::wrap(", value)
    for _, value in list(walk(parser.config)):
        if target(value) == _DDP:
            value.update(_target_="monai_ddp_ext.AutoDDP", mode=mode, device_ids=None, output_device=None)


def _pass_through(parser: ConfigParser, key: str, part: str) -> None:
    """Have what `key` evaluates to go through one of our functions. Its own keys stay, as others may refer to them."""
    value, function = get(parser.config, key), f"@{_PARTS}::{part}"
    if is_expression(value):
        parser[key] = f"${function}({value[1:]})"
    elif target(value) and "ddp_ext_then" not in value:
        value.update(ddp_ext_make=_function(value["_target_"]), ddp_ext_then=function, _target_=f"{__name__}.make_then")


def make_then(ddp_ext_make: Any, ddp_ext_then: Any, **arguments: Any) -> Any:
    return ddp_ext_then(ddp_ext_make(**arguments))


def _function(name: str, **arguments: Any) -> Config:
    return {"_target_": name, "_mode_": monai_compat.callable_mode(), **arguments}
