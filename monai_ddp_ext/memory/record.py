"""`memory.json`: the remedies with which a model last trained on these GPUs, for its next training to start with."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.devices import Gpu
from monai_ddp_ext.launch.retry import GPU_SLACK
from monai_ddp_ext.memory.remedies import Remedies, Spec

FORMAT = 1
MEMORY_FILE = "memory.json"


def remembered(folder: Path, gpus: Sequence[Gpu]) -> Spec:
    """Nothing on other GPUs, or if they have more memory free now. A damaged file only costs the restarts again."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((folder / MEMORY_FILE).read_bytes())
        are_alike = content["gpus"] == _kinds(gpus) and _free(gpus) <= content["free"] + GPU_SLACK
        if content["format"] <= FORMAT and are_alike:
            return Spec(Remedies.from_dict(content["remedies"]).of_gpu(), content["model"])
    return Spec()


def remember(folder: Path, gpus: Sequence[Gpu], model: str, remedies: Remedies) -> None:
    with suppress(OSError):
        if remedies.of_gpu() == Remedies():
            return (folder / MEMORY_FILE).unlink(missing_ok=True)
        content = {"gpus": _kinds(gpus), "free": _free(gpus), "model": model, "remedies": asdict(remedies.of_gpu())}
        write_json(folder / MEMORY_FILE, {"format": FORMAT, **content})


def _kinds(gpus: Sequence[Gpu]) -> list[str]:
    """Not which ones: a scheduler gives other GPUs of the same kind to each job."""
    return sorted({f"{gpu.name}, {gpu.total}" for gpu in gpus})


def _free(gpus: Sequence[Gpu]) -> int:
    return min((gpu.free or 0 for gpu in gpus), default=0)
