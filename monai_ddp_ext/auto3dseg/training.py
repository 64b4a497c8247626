"""One of an algo's scripts as a `Training`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from monai.apps.utils import get_logger
from monai.bundle import ConfigParser

from monai_ddp_ext.atomic import PARTIAL_SUFFIX
from monai_ddp_ext.auto3dseg.best import BestModel
from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.auto3dseg.fingerprint import (
    SEARCH,
    configs_fingerprint,
    request_fingerprint,
    state_dir_of,
    unfinished,
)
from monai_ddp_ext.auto3dseg.memory import usable_memory
from monai_ddp_ext.auto3dseg.snapshots import Snapshots
from monai_ddp_ext.devices import Placement
from monai_ddp_ext.options import Options
from monai_ddp_ext.training.fingerprint import Fingerprint, changes
from monai_ddp_ext.training.record import TrainingRecord
from monai_ddp_ext.training.run import OwnCheckpoints, Training, run_training

# Prints as Auto3DSeg's own lines do, in a script that has not set up logging.
logger = get_logger(__name__)


def run_script(
    folder: Path, command: Command, placement: Placement, options: Options, on_start: Callable[[], None]
) -> None:
    """Run `command` for the algo in `folder`. `on_start` is called once the algo's model is about to change.

    Raises:
        TrainingFailed: the script did not finish.
    """
    state_dir, config = state_dir_of(folder, command), command.config()
    title, is_search = f"{folder.name} ({command.script.name})", state_dir.name == SEARCH
    request, results = request_fingerprint(command, config), _results(folder)
    if is_search and options.resume == "auto" and _search_is_done(folder, state_dir, request):
        logger.info("%s: kept from the unfinished training, which had completed it.", title)
        return

    def start(resumes: bool) -> None:
        if resumes:
            logger.info("%s: continuing the unfinished training. Set resume to never to start anew.", title)
        else:
            _forget_restart_state(folder, state_dir)
        if not is_search:
            on_start()
        logger.info("%s: %s.", title, placement)

    def end() -> bool:
        record = TrainingRecord.read(state_dir) or TrainingRecord()
        record.fingerprint |= configs_fingerprint(folder)
        with suppress(OSError):  # on a full disk, the training's own failure says more
            for cut_short in folder.glob(f"*/.*{PARTIAL_SUFFIX}"):
                cut_short.unlink()
            record.write(state_dir)
            BestModel(folder, state_dir).recover()
        return bool(record.saved) or _results(folder) != results

    sizes = usable_memory(placement.gpus)
    tightest = (min(size.free for size in sizes), min(size.total for size in sizes)) if sizes else None
    training = Training(
        command.argv,
        state_dir,
        options.model_copy(update={"resume": "never"}) if is_search else options,
        placement,
        fingerprint=request | configs_fingerprint(folder),
        tracking_uri=None if is_search else _setting(config, "mlflow_tracking_uri"),
        experiment=_setting(config, "mlflow_experiment_name"),
        name=title,
        elsewhere="use another work_dir",
        own_checkpoints=OwnCheckpoints(start, end),
        pipeline=[str(path) for path in folder.glob("scripts/*.py")] + [str(path) for path in folder.glob("configs/*")],
        extra={"algo_folder": str(folder), "memory": tightest},
        job={"setup": "monai_ddp_ext.auto3dseg.worker:prepare"},
    )
    report = run_training(training).report
    report.raise_unless_finished()
    _forget_restart_state(folder, state_dir)
    logger.info("%s: %s", title, report.message())


def _forget_restart_state(folder: Path, state_dir: Path) -> None:
    Snapshots(state_dir).clear()
    BestModel(folder, state_dir).clear()


def _search_is_done(folder: Path, state_dir: Path, request: Fingerprint) -> bool:
    """Whether the unfinished training, which is about to be continued, had completed this very search."""
    search, configs = TrainingRecord.read(state_dir), configs_fingerprint(folder)
    goes_on = any(not changes(training.fingerprint, configs) for training in unfinished(folder).values())
    return bool(goes_on and search and search.status == "completed" and not changes(search.fingerprint, request))


def _results(folder: Path) -> dict[Path, int]:
    """For a template that saves its model without `torch.save`: MONAI reads its score from `progress.yaml`."""
    return {path: path.stat().st_mtime_ns for name in ("progress.yaml", "*.pt*") for path in folder.glob(f"*/{name}")}


def _setting(config: ConfigParser, key: str) -> str | None:
    with suppress(Exception):  # the script meets the same error, and reports it
        return str(config.get_parsed_content(key, default=None) or "") or None
    return None
