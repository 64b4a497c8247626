"""MLflow's client, patched to run in the background of a training.

By default it retries a dead server for minutes, sends a write again when only the answer was lost, prints a
traceback for each failure, and draws from Python's global random generator, which a resumed training must replay.
"""

import logging
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.compat import mlflow as mlflow_compat
from monai_ddp_ext.tracking import credentials

HTTP_TIMEOUT = 30
RANDOM_USERS = ("mlflow.utils.name_utils", "mlflow.store.tracking.sqlalchemy_store", "mlflow.telemetry.client")

_ours: ContextVar[bool] = ContextVar("monai_ddp_ext_delivery", default=False)
_connecting = threading.RLock()


def connect(uri: str) -> Any:
    from mlflow import MlflowClient

    # MLflow's lazy imports are circular, and two threads that make them at once can each get half a module.
    with _connecting:
        credentials.protect(uri)
        _adapt()
        if uri.startswith("sqlite"):
            import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
        _spare_global_random()
    client = MlflowClient(uri)
    _spare_global_random()
    return client


@contextmanager
def delivering() -> Iterator[None]:
    """In this thread only, MLflow tries a request once and reports a failure only by raising."""
    previous = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(previous)


def _spare_global_random() -> None:
    for name in RANDOM_USERS:
        module: Any = sys.modules.get(name)
        if getattr(module, "random", None) is random:
            patches.install("mlflow_random", setattr, module, "random", random.SystemRandom())


@cache
def _adapt() -> None:
    from mlflow import environment_variables as settings

    if mlflow_compat.RUN_LINKS.available():
        credentials.redact_links()
    timeout = settings.MLFLOW_HTTP_REQUEST_TIMEOUT
    _override(settings.MLFLOW_HTTP_REQUEST_MAX_RETRIES, lambda: 0)
    _override(timeout, lambda: int(os.environ.get(timeout.name, HTTP_TIMEOUT)))
    for name in ("mlflow.store.db.utils", "urllib3.connectionpool"):
        patches.install("mlflow_log_filter", logging.getLogger(name).addFilter, lambda _: not _ours.get())
    # The writer reports a failing store once; its retries must not.
    logging.getLogger("monai_ddp_ext.tracking.prepare").addFilter(
        lambda record: not (_ours.get() and str(record.msg).startswith("Could not"))
    )


def _override(setting: Any, ours: Callable[[], int]) -> None:
    stock = setting.get
    patches.install("mlflow_retries", setattr, setting, "get", lambda: ours() if _ours.get() else stock())
