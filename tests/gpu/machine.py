"""Describe this machine in `machine.json`. A process of its own, so that the kit holds no CUDA context."""

import json
import os
import platform
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import pynvml
import torch

import monai_ddp_ext

LIBRARIES = ("numpy", "monai", "pytorch-ignite", "mlflow", "mlflow-skinny", "monailabel")


def versions():
    found = {"monai-ddp-ext": monai_ddp_ext.__version__, "Python": platform.python_version()}
    found["torch"] = torch.__version__
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if torch.version.cuda and torch.distributed.is_nccl_available():
        found |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    return found


def driver():
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as failure:
        return f"none ({failure})"


def gpus():
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as `--gpus` counts them
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = map(torch.cuda.get_device_properties, range(count))
    return [{"name": gpu.name, "gib": round(gpu.total_memory / 2**30), "uuid": str(gpu.uuid)} for gpu in found]


def compile_imports():
    """So that no check pays for that out of its time limit. An error is left to the checks that it concerns."""
    for name in ("monai", "mlflow.store.tracking.sqlalchemy_store", "torch._dynamo"):
        with suppress(Exception):
            import_module(name)


if __name__ == "__main__":
    Path("machine.json").write_text(json.dumps({"gpus": gpus(), "driver": driver(), "versions": versions()}))
    compile_imports()
