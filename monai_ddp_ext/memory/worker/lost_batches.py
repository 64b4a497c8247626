"""Ending a loader's worker that cannot pass a batch on. Python only prints that error, and the training would hang."""

import errno
import os
import sys
import traceback
from types import ModuleType
from typing import Any

from monai_ddp_ext import notices, patches


def install(queues: ModuleType) -> None:
    """`queues` is `multiprocessing.queues`. It takes effect in the workers that a loader forks."""
    stock_feeder, stock_hook = queues.Queue._on_queue_feeder_error, sys.excepthook

    def on_feeder_error(error: BaseException, item: Any) -> None:
        _end_loader_worker(error)
        stock_feeder(error, item)

    def on_error(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if getattr(error, "errno", None) == errno.EMFILE:  # The thread that hands over open files reports here.
            _end_loader_worker(error)
        stock_hook(kind, error, trace)

    patches.install("lost_batches", setattr, queues.Queue, "_on_queue_feeder_error", staticmethod(on_feeder_error))
    patches.install("lost_batches", setattr, sys, "excepthook", on_error)


def _end_loader_worker(error: BaseException) -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() and sys.modules["multiprocessing"].parent_process():
        text = "".join(traceback.format_exception_only(error)).strip()
        notices.send(lost_batch=text)
        os.write(2, f"A data loader's worker could not pass a batch on: {text}\n".encode(errors="replace"))
        os._exit(1)
