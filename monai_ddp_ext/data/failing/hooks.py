"""What a supervised worker installs before its script runs. It imports no library until the script does."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.data import skipping


def install(fail: Callable[[BaseException], None]) -> Callable[[BaseException], None]:
    """Returns what to call with the error that ends the script. `fail` ends the worker from any thread."""
    after_import("monai.data.thread_buffer", _follow_batches)
    after_import("monai_ddp_ext.ddp.nan_warning", lambda module: module.listeners.append(_name_nan_cases))
    if skipping.is_on():
        skipping.install()
    stock = threading.excepthook

    def on_thread_error(arguments: Any) -> None:
        if _is_in_use() and threading.main_thread().is_alive():
            from monai_ddp_ext.data.failing.loading import is_loading_error

            if is_loading_error(arguments.exc_value):
                return fail(arguments.exc_value)
        stock(arguments)

    patches.install("loader_thread_error", setattr, threading, "excepthook", on_thread_error)
    return _examine


def _is_in_use() -> bool:
    return "monai.data.thread_buffer" in sys.modules


def _follow_batches(module: Any) -> None:
    from monai_ddp_ext.data.failing import batches

    batches.follow(module.ThreadBuffer)


def _examine(error: BaseException) -> None:
    if _is_in_use() and isinstance(error, Exception | SystemExit):
        with suppress(Exception):  # The error itself has been reported, and must not be buried under one of ours.
            from monai_ddp_ext.data.failing.examine import examine

            examine(error)


def _name_nan_cases() -> None:
    if _is_in_use():
        with suppress(Exception):
            from monai_ddp_ext.data.failing.non_finite import warn_of_recent_cases

            warn_of_recent_cases()
