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


def missing_for_label():
    """The module that MONAI Label's train task lacks here, if any."""
    try:
        import_module("monailabel.tasks.train.basic_train")
        import_module("torch.utils.tensorboard")
    except ModuleNotFoundError as failure:
        return failure.name
    except Exception:  # The Label check will fail with this error.
        return None


if __name__ == "__main__":
    facts = {"gpus": gpus(), "driver": driver(), "versions": versions(), "missing_for_label": missing_for_label()}
    Path("machine.json").write_text(json.dumps(facts))
