"""Replacing the served model and its statistics in one step each, where the stock publisher copies over them."""

import filecmp
import logging
import shutil
from pathlib import Path

from ignite.engine import Engine, Events
from monailabel.tasks.train.handler import PublishStatsAndModel

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.checkpoint.files import is_whole
from monai_ddp_ext.compat import monailabel as label_compat
from monai_ddp_ext.events import attached

logger = logging.getLogger(__name__)


def publish_atomically(engine: Engine) -> None:
    """Take the two copies over from the stock publisher of this engine, which still writes the statistics."""
    for stock in attached([engine], PublishStatsAndModel):
        if not label_compat.PUBLISHER.available(stock):
            continue
        folder = Path(stock.output_dir)
        if stock._publish_path:
            engine.add_event_handler(
                Events.EPOCH_COMPLETED, _publish_model, folder / stock._key_metric_filename, Path(stock._publish_path)
            )
        if stock._stats_path:
            engine.add_event_handler(
                Events.EPOCH_COMPLETED, _copy, folder / f"stats_{stock.run_id}.json", Path(stock._stats_path)
            )
        stock._publish_path = stock._stats_path = None


def _publish_model(best: Path, served: Path) -> None:
    if not best.exists() or (served.exists() and filecmp.cmp(best, served, shallow=False)):
        return
    if is_whole(best):
        _copy(best, served)
        logger.info("New Model published: %s => %s", best, served)
    else:
        logger.warning("%s is damaged, so the served model stays as it is.", best)


def _copy(source: Path, target: Path) -> None:
    with replacing(target.resolve()) as partial:
        shutil.copyfile(source, partial)
