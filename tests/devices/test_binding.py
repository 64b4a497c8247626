"""Real torch, with only CUDA's per-thread current device made up. `tests/gpu` has the same on real GPUs."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import importlib.util, sys, threading
from monai_ddp_ext.devices.deferred import bind_when_cuda_starts
bind_when_cuda_starts()
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
import torch

current = threading.local()
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 4
torch.cuda.set_device = lambda index: setattr(current, "index", index)
torch.cuda.current_device = lambda: getattr(current, "index", 0)
(bind,) = [call for call, _ in torch.cuda._queued_calls if call.__module__.startswith("monai_ddp_ext")]
bind()
assert torch.cuda.current_device() == 1

in_thread = []
thread = threading.Thread(target=lambda: in_thread.extend([torch.cuda.current_device(), sys.getprofile()]))
thread.start()
thread.join()
assert in_thread == [1, None], in_thread

torch.serialization.register_package(19.5, lambda _: None, lambda _, location: location)  # in place of a real copy
saved_from = ["cuda:0", "cuda:1", "cuda:3", "cuda:7", "cuda"]
loaded_to = [torch.serialization.default_restore_location("storage", location) for location in saved_from]
assert loaded_to == ["cuda:1", "cuda:1", "cuda:3", "cuda:1", "cuda"], loaded_to
"""


def test_the_device_holds_for_new_threads_and_for_checkpoints():
    env = {**os.environ, "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


FIRST_USE_IN_A_THREAD = """
import sys, threading, torch
from monai_ddp_ext.devices.deferred import bind_when_cuda_starts

current = threading.local()
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
torch.cuda.set_device = lambda index: setattr(current, "index", index)
torch.cuda.current_device = lambda: getattr(current, "index", 0)
bind_when_cuda_starts()
(bind,) = [call for call, _ in torch.cuda._queued_calls if call.__module__.startswith("monai_ddp_ext")]

bound, seen = threading.Event(), []
other = threading.Thread(target=lambda: (bound.wait(), seen.append(torch.cuda.current_device())))
other.start()
loader = threading.Thread(target=lambda: (bind(), bound.set()))
loader.start(), loader.join(), other.join()
assert (torch.cuda.current_device(), sys.getprofile()) == (1, None)
assert seen == [1] or sys.version_info < (3, 12)
"""


@pytest.mark.end_to_end
def test_a_first_use_of_cuda_in_a_loader_thread_binds_the_main_thread_too():
    env = {**os.environ, "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    done = subprocess.run([sys.executable, "-c", FIRST_USE_IN_A_THREAD], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
