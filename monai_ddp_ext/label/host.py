"""What depends on where we run: in the server, in the process that it starts for a training, or in a script."""

import atexit
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from monai_ddp_ext import patches
from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.variables import SERVER_MASK

logger = logging.getLogger(__name__)

_MASK = "CUDA_VISIBLE_DEVICES"
_last_lines: list[str] = []


def _main_module() -> str | None:
    return getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)


def _in_training_process() -> bool:
    return _main_module() == "monailabel.interfaces.utils.app"


def remember_gpu_mask() -> None:
    """In the server, save CUDA_VISIBLE_DEVICES: MONAI Label overwrites it with `gpus` in each training process."""
    if not _in_training_process():
        os.environ[SERVER_MASK] = json.dumps(os.environ.get(_MASK))


@cache
def reclaim_gpu_mask() -> str | None:
    """In a training process, put the server's mask back, and return the `gpus` that had replaced it."""
    if not (_in_training_process() and SERVER_MASK in os.environ):
        return None
    outer, gpus = json.loads(os.environ[SERVER_MASK]), os.environ.pop(_MASK, None)
    if outer is not None:
        os.environ[_MASK] = outer
    return gpus if gpus != outer else None


@contextmanager
def refusing_at_start() -> Iterator[None]:
    """If the server cannot start because of a `UsageError`, print only the message, without a traceback."""
    try:
        yield
    except UsageError:
        if _main_module() == "monailabel.main":
            patches.install("server_traceback", setattr, sys, "tracebacklimit", 0)
        raise


def say_last(lines: list[str]) -> None:
    """Log the lines; or in a training process, print them as it exits, after all that the app may still log."""
    if not _in_training_process():
        for line in lines:
            logger.info("%s", line)
    elif lines:
        if not _last_lines:
            atexit.register(_print_last_lines)
        _last_lines.extend(lines)


def _print_last_lines() -> None:
    # `GET /train` shows the last 20 lines, less those that the server had not read when this process ended.
    text, encoding = "\n".join(_last_lines), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    time.sleep(1)


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Pass our error's message to the client that asked for the training."""
    try:
        yield
    except DDPExtError as failure:
        if _in_training_process():
            say_last([str(failure)])
            raise SystemExit(1) from None
        if _main_module() == "monailabel.main":
            from fastapi import HTTPException

            # Anything else reaches the client as "Internal Server Error".
            raise HTTPException(400 if isinstance(failure, UsageError) else 500, str(failure)) from failure
        raise
