"""Make a template go on from what its unfinished training saved, by the template's own settings.

A template is known by the shape of its config, so one derived from a stock template restarts as that one does.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.auto3dseg.progress import EPOCH, SCORE, Progress
from monai_ddp_ext.auto3dseg.snapshots import Snapshot


@dataclass(frozen=True)
class Restart:
    settings: dict[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    epoch: int | None = None
    """The one that the weights are from, if the template goes on counting from there."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """What a snapshot holds for these weights."""
    best: Path | None = None
    """The best model, if its file holds its score."""

    def __str__(self) -> str:
        if self.weights is None:
            return "Starting from the beginning: the template has saved nothing that it can load."
        where = "the schedule begins again" if self.epoch is None else f"the schedule goes on from epoch {self.epoch}"
        optimizer = "the optimizer's state" if self.state.get("optimizers") else "a new optimizer"
        return f"Warm restart from {self.weights}, with {optimizer}; {where}."

    def complete_progress(self) -> None:
        """Write the best model's row, if the kill came before the template did."""
        if self.best and "best_metric" in (saved := _load(self.best)):
            progress, score, epoch = Progress(self.best), float(saved["best_metric"]), int(saved.get("epoch", -1))
            row = progress.best()
            if not row or row.get(EPOCH, epoch) != epoch or abs(row[SCORE] - score) > 1e-4:  # it writes 4 decimals
                progress.add(score, epoch)


def plan_restart(
    command: Command, config: ConfigParser, saved: Sequence[str | Path], snapshot: Snapshot | None = None
) -> Restart:
    """`saved` are the files of the unfinished training, newest last."""
    files = {path.name: path for path in map(Path, saved) if path.is_file()}
    if _rewrites_config(config):
        return _segresnet(command, config, files, snapshot)
    if "finetune#activate_finetune" in config and (weights := _newest(files, "current_model.pt", _BEST)):
        settings = {"finetune#activate_finetune": True, "finetune#pretrained_ckpt_name": str(weights)}
        # Fine-tuning would also bring 20 epochs at a low rate in place of the user's schedule.
        return Restart(settings | ({} if config["finetune#activate_finetune"] else {"finetune#overwrite": {}}), weights)
    if "finetune#activate" in config and (weights := _newest(files, _BEST)):
        settings = {"finetune#activate": True, "finetune#pretrained_ckpt_name": str(weights)}
        return Restart(settings, weights)
    return Restart()


def with_settings(command: Command, config: ConfigParser, settings: dict[str, Any], scratch: Path) -> Command:
    """`command`, changed so that its script has these settings for this one run."""
    if not (settings and _rewrites_config(config)):
        return command.setting(settings)
    # Its flags end up in its first config file, where they would also decide which weights inference loads.
    with replacing(scratch) as partial:
        partial.write_text(json.dumps(settings), encoding="utf-8")
    return command.without(list(settings)).reading([*command.files, scratch])


_BEST = "best_metric_model.pt"
_WITH_EPOCH = ("model.pt", "model_final.pt")


def can_continue_from(config: ConfigParser, path: Path, content: Any) -> bool:
    """Whether the template would go on from the epoch of this file, which it has just saved."""
    return _rewrites_config(config) and path.name in _WITH_EPOCH and isinstance(content, dict) and "epoch" in content


def repeats_saved_epoch(scripts: Path) -> bool:
    """segresnet adds 1 to `start_epoch` when it loads weights, and segresnet2d does not. Their configs do not tell."""
    source = "".join(path.read_text(encoding="utf-8", errors="replace") for path in scripts.glob("*.py"))
    return "def checkpoint_load" in source and not re.search(r"start_epoch.*\+=? ?1\b", source)


def _rewrites_config(config: ConfigParser) -> bool:
    return "finetune#enabled" in config


def _newest(files: dict[str, Path], *names: str) -> Path | None:
    return next((path for name, path in reversed(files.items()) if name in names), None)


def _segresnet(command: Command, config: ConfigParser, files: dict[str, Path], snapshot: Snapshot | None) -> Restart:
    rewritten = command.config(with_flags=False)
    settings: dict[str, Any] = {}
    scales = config.get("auto_scale_allowed")
    crops = int((rewritten if scales else config).get("num_crops_per_image") or 1)
    # It turns a batch into that many crops of one image, saves the batch size 1, and would next make 1 crop of that.
    if scales and config.get("num_steps_per_image") is None and crops > 1 and rewritten.get("batch_size") == 1:
        settings["batch_size"] = crops
    weights = _newest(files, *_WITH_EPOCH)
    if weights is None or "epoch" not in (latest := _load(weights)):
        return Restart(settings)

    if scales:  # it would size the patches differently when it loads weights
        settings = {key: rewritten[key] for key in ("batch_size", "roi_size") if key in rewritten} | settings
        settings |= dict.fromkeys(("auto_scale_batch", "auto_scale_roi", "auto_scale_filters"), False)
    # Not its own `continue`: that takes the last epoch's score for the best, and a worse model would replace the best.
    best = _load(files["model.pt"]).get("best_metric", -1) if "model.pt" in files else -1
    epoch = int(latest["epoch"])  # counts each crop of an image as an epoch
    state: Mapping[str, Any] = {}
    if snapshot and snapshot.epoch <= epoch:
        weights, epoch, state = snapshot.weights, snapshot.epoch, snapshot.state
    settings |= {"pretrained_ckpt_name": str(weights), "continue": False, "best_metric": float(best)}
    settings["start_epoch"] = epoch + crops - (0 if repeats_saved_epoch(command.script.parent) else 1)
    return Restart(settings, weights, epoch, state, files.get("model.pt"))


def _load(checkpoint: Path) -> Any:
    """As the template does: the file holds its config too, and this training wrote it."""
    return torch.load(checkpoint, map_location="meta", weights_only=False)
