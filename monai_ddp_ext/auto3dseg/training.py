"""Run one of an algo's scripts under the supervisor."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from monai.apps.utils import get_logger
from monai.bundle import ConfigParser

from monai_ddp_ext.atomic import PARTIAL_SUFFIX
from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.auto3dseg.memory import usable_memory
from monai_ddp_ext.auto3dseg.plan import Plan
from monai_ddp_ext.auto3dseg.record import SEARCH, Record, configs_digest, request_digest, state_dir_of, unfinished
from monai_ddp_ext.devices import Placement
from monai_ddp_ext.launch import Job, supervise
from monai_ddp_ext.options import Options, StorePolicy
from monai_ddp_ext.tracking.prepare import prepare_store
from monai_ddp_ext.tracking.writer.closing import forget_runs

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
    title = f"{folder.name} ({command.script.name})"
    sizes = usable_memory(placement.gpus)
    tightest = (min(size.free for size in sizes), min(size.total for size in sizes)) if sizes else None
    job = Job(
        command.argv,
        placement,
        state_dir,
        max_restarts=options.max_restarts,
        hang_timeout=options.hang_timeout,
        env=Plan(str(folder), options.mode, options.store, tightest).environment(),
        setup="monai_ddp_ext.auto3dseg.worker:prepare",
    )

    record = Record(request_digest(command, config), configs_digest(folder))
    earlier = Record.read(state_dir) if options.resume == "auto" else None
    if state_dir.name == SEARCH:
        goes_on = any(training.configs == record.configs for training in unfinished(folder).values())
        if goes_on and earlier and earlier.finished and earlier.request == record.request:
            logger.info("%s: kept from the unfinished training, which had completed it.", title)
            return
    else:
        _prepare_store(config, options.store)
        if earlier and earlier.saved and not earlier.finished:
            if (earlier.request, earlier.configs) == (record.request, record.configs):
                logger.info("%s: continuing the unfinished training. Set resume to never to start anew.", title)
                record = earlier
            else:
                logger.info("%s: starting anew, as the unfinished training had other cases or settings.", title)
    # Also before a continuation: that finds its run again, if it has one, by the record.
    forget_runs(state_dir)
    record.write(state_dir)
    if state_dir.name != SEARCH:
        on_start()

    logger.info("%s: %s.", title, placement)
    report = supervise(job)
    record = Record.read(state_dir) or record
    record.finished, record.configs = report.status == "finished", configs_digest(folder)
    try:
        for cut_short in folder.glob(f"*/.*{PARTIAL_SUFFIX}"):
            cut_short.unlink()
        record.write(state_dir)
    finally:  # on a full disk, the training's own failure says more
        report.raise_unless_finished()
    logger.info("%s: %s", title, report.message())


def _prepare_store(config: ConfigParser, policy: StorePolicy) -> None:
    """Before any worker waits for it. The workers see to a store that only the script names."""
    uri = experiment = None
    with suppress(Exception):  # the script meets the same error, and reports it
        uri = config.get_parsed_content("mlflow_tracking_uri", default=None)
        experiment = config.get_parsed_content("mlflow_experiment_name", default=None)
    if uri:
        prepare_store(str(uri), policy, experiment and str(experiment))
