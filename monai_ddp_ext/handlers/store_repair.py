"""Repair an MLflow file store before any logger opens it."""

import logging
import os

from ignite.engine import Engine, Events

from monai_ddp_ext.events import add_first
from monai_ddp_ext.tracking.filestore.findings import counted
from monai_ddp_ext.tracking.filestore.layout import is_store, local_path
from monai_ddp_ext.tracking.repair.repair import repair_store
from monai_ddp_ext.tracking.writer.store import absolute

logger = logging.getLogger(__name__)


class StoreRepairHandler:
    """Repair the file store at `tracking_uri` when an engine first starts, ahead of its other handlers.

    It is for loggers that stop at a damaged store, such as MONAI's own handler. A database or server is left alone,
    and a repair that fails is a warning.

    Args:
        tracking_uri: a path or tracking URI. By default `MLFLOW_TRACKING_URI`, or else `mlruns`.

    Example::

        monai.handlers.MLFlowHandler("file:///data/mlruns").attach(trainer)
        StoreRepairHandler("file:///data/mlruns").attach(trainer)
    """

    def __init__(self, tracking_uri: str | os.PathLike[str] | None = None) -> None:
        uri = os.fspath(tracking_uri or "").strip() or os.environ.get("MLFLOW_TRACKING_URI") or "mlruns"
        self.tracking_uri = absolute(uri)
        self._repaired = False

    def attach(self, engine: Engine) -> None:
        if not engine.has_event_handler(self, Events.STARTED):
            add_first(engine, Events.STARTED, self)

    def __call__(self, engine: Engine | None = None) -> None:
        # Every rank repairs, since any may have a logger. They take turns, and the later ones find nothing to do.
        store = local_path(self.tracking_uri)
        if self._repaired or store is None:
            return
        self._repaired = True
        try:
            if not (store.is_dir() and is_store(store)):
                return
            report = repair_store(store)
        except Exception as error:
            logger.warning("The MLflow store %s could not be repaired: %s", store, error)
            return
        if report.repaired:
            faults = counted(len(report.repaired), "fault")
            logger.warning(
                "Repaired %s in the MLflow store %s; the originals are in %s.", faults, store, report.quarantine
            )
        if report.left:
            logger.warning("Some damage is left in the MLflow store %s, first: %s", store, report.left[0])
