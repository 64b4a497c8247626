"""The remedies, in a supervised worker. `install` runs before the script, and imports no library until that does."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.memory.remedies import Spec
from monai_ddp_ext.memory.worker import current, lost_batches
from monai_ddp_ext.variables import MEMORY


def install() -> None:
    spec = current.spec = Spec.from_json(os.environ.pop(MEMORY))
    remedies = spec.remedies
    _raise_open_file_limit()
    if os.environ["RANK"] == "0":
        current.note(remedies.sentences())
    after_import("monai.data.dataset", lambda module: _module("cache").install(module))
    after_import("multiprocessing.queues", lost_batches.install)
    if remedies.ram_share < 1 or remedies.pipes or remedies.no_loader_workers:
        after_import("torch", lambda _: _module("loaders").install())


def _module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def _raise_open_file_limit() -> None:
    """A loader's worker passes each tensor as an open file, and the usual soft limit is 1024."""
    if sys.platform != "win32":
        import resource

        with suppress(OSError, ValueError):  # macOS refuses its own hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
