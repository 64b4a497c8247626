"""This worker's remedies, and the sentences about them that go to the report and the MLflow run."""

import os
from collections.abc import Mapping

import psutil

from monai_ddp_ext import notices
from monai_ddp_ext.diagnose.preflight import free_memory, process_limits
from monai_ddp_ext.memory.remedies import Remedies, Spec

spec: Spec | None = None
"""None without a supervisor, and under `memory=off`."""
changes: dict[str, str] = {}


def remedies() -> Remedies:
    return spec.remedies if spec else Remedies()


def local_workers() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_ram() -> int:
    """For all of this node's workers together."""
    own = (limit - getattr(psutil.Process().memory_info(), name) for name, limit in process_limits().items())
    return min([free_memory()[0], *(max(0, left) * local_workers() for left in own)])


def note(sentences: Mapping[str, str]) -> None:
    """A sentence replaces an earlier one of its name. An empty one withdraws it."""
    if sentences:
        changes.update(sentences)
        notices.send(memory_changes=dict(sentences))
        notices.tags["ddp.memory"] = " ".join(filter(None, changes.values()))


def is_first_on_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"
