"""Bind an unmodified script to its GPU without running ahead of it.

Scripts set variables such as `CUDA_VISIBLE_DEVICES` and `OMP_NUM_THREADS` before they import torch, so we neither
import torch nor start CUDA for them.
"""

import ctypes
import sys
import threading
from contextlib import suppress
from types import ModuleType
from typing import Any

from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.devices.binding import keep_checkpoints_off_other_gpus, worker_device
from monai_ddp_ext.errors import UsageError

_pending: list[Any] = []  # Python holds no reference to a pending call.


def bind_when_cuda_starts() -> None:
    after_import("torch", _arrange)


def _arrange(torch: ModuleType) -> None:
    keep_checkpoints_off_other_gpus()
    if torch_compat.LATE_BINDING.available():
        torch.cuda._lazy_call(_bind)


def _bind() -> None:
    with suppress(UsageError):  # the script has narrowed the mask itself
        index = worker_device().index
        if index and threading.current_thread() is not threading.main_thread():
            _bind_running_threads(index)


def _bind_running_threads(index: int) -> None:
    """The current device belongs to a thread, and CUDA was started by a loader's. The others are still on GPU 0."""
    set_device = sys.modules["torch"].cuda.set_device
    if on_all_threads := getattr(threading, "setprofile_all_threads", None):  # Python 3.12
        on_all_threads(threading.getprofile())  # `worker_device` has left there the hook that binds new threads.
        return

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def in_main_thread(_: object) -> int:
        set_device(index)
        return 0

    _pending.append(in_main_thread)
    ctypes.pythonapi.Py_AddPendingCall(in_main_thread, None)
