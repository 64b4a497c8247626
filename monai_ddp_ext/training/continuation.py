"""Deciding whether a request continues the unfinished training in its folder, or starts another."""

import json
import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.options import Options
from monai_ddp_ext.tracking.writer.closing import forget_runs

logger = logging.getLogger(__name__)

# Where, for whom and under what name a training runs does not change what it is.
_INCIDENTAL = {"run_id", "client_id", "device", "gpus", "multi_gpu", "local_rank", "tracking_run_name", "bundle_path"}


def continue_or_clear(folder: Path, options: Options, settings: Mapping[str, Any], cases: Any, cache: Path) -> None:
    """Leave the checkpoints in `folder` for the workers only if they are of this very training.

    `cache` is where the app unpacked its cases: a new folder for each request, so its files count by their content.
    """
    facts = {
        "settings": _digest([(name, settings[name]) for name in sorted(settings.keys() - _INCIDENTAL)]),
        "cases": _digest(_with_file_marks(cases, cache)),
    }
    checkpoints = Checkpoints(folder)
    if options.resume == "auto" and checkpoints.files() and not checkpoints.note("finished"):
        earlier = checkpoints.note("request")
        changed = [name for name, digest in facts.items() if earlier.get(name) != digest]
        if not changed:
            logger.info("Continuing the unfinished training in %s. Set resume to never to start anew.", folder)
            return
        logger.info("Starting anew: the unfinished training in %s had other %s.", folder, " and ".join(changed))
    forget_runs(folder)
    checkpoints.retire()
    checkpoints.write_note("request", facts)


def _with_file_marks(value: Any, cache: Path) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _with_file_marks(item, cache) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_file_marks(item, cache) for item in value]
    if not (isinstance(value, str | Path) and os.path.isfile(value)):
        return value
    path = Path(value)
    if path.is_relative_to(cache):
        return [str(path.relative_to(cache)), zlib.crc32(path.read_bytes())]
    return [str(path), path.stat().st_size, path.stat().st_mtime_ns]


def _digest(content: Any) -> int:
    # An object that JSON cannot hold, such as a network, counts by its class.
    return zlib.crc32(json.dumps(content, skipkeys=True, default=lambda held: type(held).__name__).encode())
