"""Giving an app's own train tasks our behaviour, without editing their classes."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from monailabel.tasks.train.basic_train import BasicTrainTask
from monailabel.tasks.train.bundle import BundleTrainTask

from monai_ddp_ext.label.bundle_task import ResilientBundleTask
from monai_ddp_ext.label.conf import parse_conf
from monai_ddp_ext.label.host import refusing_at_start, remember_gpu_mask
from monai_ddp_ext.label.progress import serve_pages
from monai_ddp_ext.label.task import ResilientTrainTask
from monai_ddp_ext.tracking.credentials import redact_output

logger = logging.getLogger(__name__)

# For each stock base class, the subclass of it that is ours.
_OURS: dict[type, type] = {BasicTrainTask: ResilientTrainTask, BundleTrainTask: ResilientBundleTask}


def harden(trainers: Mapping[str, Any], conf: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the trainers of a MONAI Label app, each made resilient unless `conf` switches it off.

    Args:
        trainers: the app's train tasks, by model. One that is no `BasicTrainTask` or `BundleTrainTask` is returned as
            it is, with a warning.
        conf: the server's `conf`. Only its `ddp_ext` keys are read.

    Raises:
        UsageError: a `ddp_ext` key or its value is not valid.

    Example::

        def init_trainers(self):
            return harden(super().init_trainers(), self.conf)
    """
    with refusing_at_start():
        settings = parse_conf(conf or {}, trainers)
    remember_gpu_mask()
    serve_pages()
    redact_output()
    hardened = dict(trainers)
    for model, task in trainers.items():
        if not settings.enabled(model):
            continue
        if isinstance(task, tuple(_OURS)):
            hardened[model] = _blank(type(task))
            vars(hardened[model]).update(vars(task), _ddp_options=settings.options(model))
        else:
            logger.warning(
                "'%s' trains as it did before: its %s is not a %s.",
                model,
                type(task).__name__,
                " or ".join(base.__name__ for base in _OURS),
            )
    return hardened


def _blank(stock: type) -> Any:
    return object.__new__(_dynamic_subclass(stock))


@cache
def _dynamic_subclass(stock: type) -> type:
    """Our class goes between the app's and the stock base, so the app's overrides and `super()` calls still work."""
    base, ours = next(pair for pair in _OURS.items() if issubclass(stock, pair[0]))
    if issubclass(stock, ours):
        return stock
    if stock is base:
        return ours
    return type(stock.__name__, (stock, ours), {"__reduce__": lambda task: (_blank, (stock,), vars(task))})
