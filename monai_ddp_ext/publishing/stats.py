"""`train_stats.json`, whose `best_metric` 3D Slicer and OHIF show as the accuracy of the served model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ddp_ext.atomic import write_json

# 3D Slicer's progress bar reads these.
_PROGRESS = ("rank", "epoch", "current_epoch", "total_epochs", "start_ts", "current_time", "total_time")


def read_stats(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def write_stats(path: Path, stats: Mapping[str, Any]) -> None:
    write_json(path.resolve(), stats)


def with_served_score(stats: Mapping[str, Any], metric: str | None, score: float | None) -> dict[str, Any]:
    """A round's progress, with the score of another model in place of its own."""
    progress = {key: stats[key] for key in _PROGRESS if key in stats}
    if score is None:
        return progress
    scores = {"metrics": {metric: score}, "key_metric_name": metric, "best_metric": score}
    return {**progress, "best_metric": score, "eval": scores}
