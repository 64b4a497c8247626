"""Patch the torch.distributed calls of a template, so that it uses the job's back end and AutoDDP."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monai_ddp_ext import patches
from monai_ddp_ext.ddp import AutoDDP
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.instrument.stock_ddp import replace_ddp
from monai_ddp_ext.launch import join_group
from monai_ddp_ext.options import Mode

_MAX_TAG = 5000  # MLflow's limit


def take_over_distribution(device: torch.device, mode: Mode, tag: Callable[[dict[str, str]], None]) -> None:
    """`tag` gets AutoDDP's decision whenever it changes."""
    _join_our_way()
    networks: weakref.WeakSet[AutoDDP] = weakref.WeakSet()
    replace_ddp(mode, networks.add)
    if device.type == "cpu":
        patches.install(
            "template_sync_batchnorm", setattr, torch.nn.SyncBatchNorm, "convert_sync_batchnorm", _unconverted
        )
    workers, tagged = int(os.environ["WORLD_SIZE"]), None

    def before_step(*_: Any) -> None:
        nonlocal tagged
        if workers > 1 and not dist.is_initialized():
            raise UsageError(
                f"This template has not joined a process group, so its {workers} workers would be {workers} separate "
                "trainings in one folder. Set workers to 1."
            )
        for network in networks:
            if (decision := network.decision) and decision != tagged:
                tagged = decision
                facts = {
                    "mode": decision.mode or "none",
                    "reason": decision.reason,
                    "unused": ", ".join(decision.unused),
                }
                tag({f"ddp.{name}": text[:_MAX_TAG] for name, text in facts.items()})

    patches.install("template_step", register_optimizer_step_pre_hook, before_step)


def _unconverted(module: torch.nn.Module, process_group: object = None) -> torch.nn.Module:
    return module


def _join_our_way() -> None:
    """Templates hard-code NCCL, and a time limit that cannot tell a hang from a slow validation."""
    stock = dist.init_process_group

    def use(function: Callable[..., None]) -> None:
        patches.install("template_process_group", setattr, dist, "init_process_group", function)

    def init_process_group(*_: Any, **__: Any) -> None:
        use(stock)
        try:
            join_group()
        finally:
            use(init_process_group)

    use(init_process_group)
