"""Let two NCCL ranks share one GPU. For tests only: Python runs this at start in each process of the kit's jobs.

The supervisor gives each worker a GPU of its own, so NVML shows it the one GPU twice. NCCL refuses two ranks on one GPU
of one host, so each worker then becomes local rank 0 of a host of its own, and they talk over loopback.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def show_twice(uuid):
    import pynvml

    pynvml.nvmlDeviceGetCount = lambda: 2
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: pynvml.nvmlDeviceGetHandleByUUID(uuid)


def become_a_host(uuid):
    os.environ.update(
        CUDA_VISIBLE_DEVICES=uuid,
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE="1",
        NCCL_HOSTID=f"gpu-kit-{os.environ['RANK']}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_NET="Socket",
        NCCL_MNNVL_ENABLE="0",  # Or NCCL may look for NVLink between the two "hosts".
    )


def run_the_hidden_sitecustomize():
    """The machine may have one of its own, and need it to find torch."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if spec := PathFinder.find_spec("sitecustomize", others):
        spec.loader.exec_module(module_from_spec(spec))


run_the_hidden_sitecustomize()
(become_a_host if "RANK" in os.environ else show_twice)(os.environ["GPU_KIT_SHARED_GPU"])
