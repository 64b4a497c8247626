"""Holding a training's folder, and what an earlier crash left in it."""

import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from monai_ddp_ext.atomic import PARTIAL_SUFFIX
from monai_ddp_ext.checkpoint.files import Checkpoints, set_aside
from monai_ddp_ext.lock import locked

logger = logging.getLogger(__name__)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep other trainings out of `folder`. When this one finishes, its checkpoints have served and are removed."""
    with locked(folder, 'give this request another "name"'):
        for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink()
        yield
        Checkpoints(folder).retire()


def set_aside_if_torn(model: Path) -> None:
    """The stock saver writes in place, and a model that it left half written would stop every later training."""
    if model.exists() and not zipfile.is_zipfile(model):
        with model.open("rb") as file:
            begins_as_zip = b"PK".startswith(file.read(2))  # torch's older format is no zip file, and is fine.
        if begins_as_zip:
            logger.warning("%s was cut short by a crash, and is kept as %s.", model, set_aside(model).name)
