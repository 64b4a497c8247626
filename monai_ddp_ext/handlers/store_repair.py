"""Repair an MLflow file store before any logger opens it."""

import logging
import os

from ignite.engine import Engine, Events

from monai_ddp_ext.tracking.delivery import brief
from monai_ddp_ext.tracking.delivery_client import absolute, is_file_store, local_path

logger = logging.getLogger(__name__)


class StoreRepairHandler:
    """Repair the file store at `tracking_uri` when an engine first starts, ahead of its other handlers.

    It is for loggers that stop at a damaged store, such as MONAI's own handler. A database or server is left alone,
    and a repair that fails is a warning.

    Example:
        monai.handlers.MLFlowHandler("file:///data/mlruns").attach(trainer)
        StoreRepairHandler("file:///data/mlruns").attach(trainer)
    """

    def __init__(self, tracking_uri: str | os.PathLike[str] | None = None) -> None:
        uri = os.fspath(tracking_uri or "").strip() or os.environ.get("MLFLOW_TRACKING_URI") or "mlruns"
        self.tracking_uri = absolute(uri)
        self._repaired = False

    def attach(self, engine: Engine) -> None:
        if not engine.has_event_handler(self, Events.STARTED):
            engine.add_event_handler(Events.STARTED, self)
            handlers = engine._event_handlers[Events.STARTED]
            handlers.insert(0, handlers.pop())

    def __call__(self, engine: Engine | None = None) -> None:
        # Every rank repairs, since any may have a logger. They take turns, and the later ones find nothing to do.
        from monai_ddp_ext.tracking import repair_store

        store = local_path(self.tracking_uri)
        if self._repaired or not is_file_store(self.tracking_uri) or store is None or not store.exists():
            return
        self._repaired = True
        try:
            repair_store(store)
        except Exception as error:
            logger.warning("The MLflow store %s could not be repaired: %s", store, brief(error))
