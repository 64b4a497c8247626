"""What both train tasks know of a round: what the app serves, and the stock publisher that ours stands in for."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monailabel.interfaces.utils.app import apps
from monailabel.tasks.train.handler import PublishStatsAndModel

from monai_ddp_ext.compat import monailabel as label_compat
from monai_ddp_ext.diagnose.report import Report
from monai_ddp_ext.errors import TrainingFailed
from monai_ddp_ext.events import add_first, attached
from monai_ddp_ext.label.host import say_last
from monai_ddp_ext.publishing.gate import Gate
from monai_ddp_ext.publishing.publisher import Publisher
from monai_ddp_ext.publishing.round import Round
from monai_ddp_ext.publishing.stats import read_stats, with_served_score, write_stats

# A tracking URI may hold a password, and the cases are recorded on their own.
_UNRECORDED = {"run_id", "local_rank", "multi_gpu", "force_multi_gpu", "gpus", "tracking_uri", "train_ds", "val_ds"}


def infer_task(served: Path) -> Any:
    """The running app's infer task that loads this file, if there is one."""
    for app in list(apps.values()):
        if label_compat.INFERS.available(app):
            for task in app._infers.values():
                if served.resolve() in _paths(task):
                    return task
    return None


def served_until_published(served: Path, load_path: str | None) -> Path | None:
    """Inference loads the last of its paths that exists. Outside an app, the best guess is the task's `load_path`."""
    if task := infer_task(served):
        paths = _paths(task)
        earlier = paths[: paths.index(served.resolve())]
    else:
        earlier = [Path(load_path).absolute()] if load_path else []
    return next((path for path in reversed(earlier) if path.is_file() and path.resolve() != served.resolve()), None)


def loads_strictly(served: Path) -> bool:
    return bool(getattr(infer_task(served), "load_strict", False))


def _paths(task: Any) -> list[Path]:
    paths = getattr(task, "path", None)
    paths = paths if isinstance(paths, list | tuple) else [paths]
    return [Path(path).resolve() for path in paths if path and isinstance(path, str | os.PathLike)]


def recorded_settings(request: Mapping[str, Any]) -> dict[str, Any]:
    """The request's plain values. A list is the app's list of choices, of which the user made none."""
    plain = {name: value for name, value in request.items() if isinstance(value, str | int | float)}
    return {name: value for name, value in plain.items() if name not in _UNRECORDED and value != ""}


def close_round(report: Report, round_: Round | None) -> dict[str, str]:
    """Give the closing lines, and raise unless the training finished. Returns what to add to the reply."""
    outcome = round_.take_outcome() if round_ else None
    lines = outcome.lines if outcome else []
    if report.status != "finished":
        raise TrainingFailed("\n".join([*lines, report.message()]), report.to_dict())
    say_last(lines if report.is_uneventful else [report.message(), *lines])
    return {"held_back": "\n".join(lines)} if outcome and outcome.is_held_back else {}


def take_over_publishing(trainer: Engine, evaluator: Engine | None, publisher: Publisher | None) -> None:
    """The stock publisher then writes only the round's own statistics. Call it after `publisher.attach`."""
    add_first(trainer, Events.STARTED, _take_over, evaluator or trainer, publisher)


def _take_over(engine: Engine, publisher: Publisher | None) -> None:
    stocks = [stock for stock in attached([engine], PublishStatsAndModel) if label_compat.PUBLISHER.available(stock)]
    if publisher:
        served = publisher.round.served.resolve()
        ours = [stock for stock in stocks if stock._publish_path and Path(stock._publish_path).resolve() == served]
        for stock in ours:
            stock._publish_path = None
        publisher.is_guarded = bool(ours)  # Or else the app publishes by its own means.
    for stock in stocks[:1]:
        if stock._stats_path:
            own, shown = Path(stock.output_dir, f"stats_{stock.run_id}.json"), Path(stock._stats_path)
            stock._stats_path = None
            if publisher and (publisher.is_guarded or publisher.diverts):
                publisher.on_decided = partial(_show_stats, own, shown)
            else:
                engine.add_event_handler(Events.EPOCH_COMPLETED, _show_stats, own, shown, None)


def _show_stats(own: Path, shown: Path, gate: Gate | None) -> None:
    stats = read_stats(own)  # Empty if the evaluator has no case left, and so never runs.
    if gate and (other := gate.other_served_score()):
        stats = with_served_score(stats, *other)
    write_stats(shown, stats)
