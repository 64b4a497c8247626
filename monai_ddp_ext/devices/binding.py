"""Put this process on its device, and keep its threads and checkpoints there."""

import multiprocessing
import os
import sys
import threading
from functools import cache
from typing import TYPE_CHECKING, Any

from monai_ddp_ext import patches
from monai_ddp_ext.devices.ranks import device_index
from monai_ddp_ext.variables import DEVICE

if TYPE_CHECKING:
    import torch

_BEFORE_TORCHS_CUDA_LOADER = 19


def worker_device() -> "torch.device":
    """This worker's device, made the current one. It works under torchrun, `mp.spawn`, SLURM and `monai-ddp`.

    In a worker of a distributed job, threads started later and tensors loaded from checkpoints use that GPU too.

    Example::

        device = worker_device()
        torch.distributed.init_process_group()
        network = AutoDDP(network.to(device))
    """
    import torch

    on_cpu = os.environ.get(DEVICE) == "cpu" or not torch.cuda.is_available()
    index = device_index(os.environ, 0 if on_cpu else torch.cuda.device_count(), spawn_index())
    if index is None:
        return torch.device("cpu")
    torch.cuda.set_device(index)
    if index > 0:
        _start_threads_on(index)
    if index > 0 or "LOCAL_RANK" in os.environ:
        keep_checkpoints_off_other_gpus()
    return torch.device("cuda", index)


def spawn_index() -> int | None:
    """The number that `torch.multiprocessing.spawn` passed to this process's function."""
    process: Any = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    return process._args[1] if getattr(target, "__module__", None) == "torch.multiprocessing.spawn" else None


@cache
def _start_threads_on(index: int) -> None:
    """The current device belongs to a thread, and a new one (ThreadDataLoader's, CacheDataset's) starts on GPU 0."""
    import torch

    pid, profiler = os.getpid(), threading.getprofile()

    def on_first_call(*_: object) -> None:
        sys.setprofile(profiler)
        if os.getpid() == pid:  # a forked loader worker must not touch CUDA
            torch.cuda.set_device(index)

    patches.install("thread_device", threading.setprofile, on_first_call)


@cache
def keep_checkpoints_off_other_gpus() -> None:
    """`torch.load` puts a tensor back on the GPU that it was saved from, which is usually rank 0's."""
    import torch

    def restore(storage: Any, location: str) -> Any:
        kind, _, number = location.partition(":")
        if kind != "cuda" or not number or not torch.cuda.is_available():
            return None
        own, visible = torch.cuda.current_device(), torch.cuda.device_count()
        is_spare = int(os.environ.get("LOCAL_WORLD_SIZE") or visible) <= int(number) < visible
        if int(number) == own or is_spare:
            return None
        return torch.serialization.default_restore_location(storage, f"cuda:{own}")

    patches.install(
        "checkpoint_device", torch.serialization.register_package, _BEFORE_TORCHS_CUDA_LOADER, lambda _: None, restore
    )
