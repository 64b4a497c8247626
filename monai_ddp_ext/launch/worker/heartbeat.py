"""What code inside a worker tells its supervisor, and asks of it."""

import os
import socket
import time
from functools import cache
from pathlib import Path

from monai_ddp_ext.launch import protocol
from monai_ddp_ext.status import progress
from monai_ddp_ext.variables import JOB_MARK, MESSAGE_FILE

DONE = "done"
_SECONDS_BETWEEN_MESSAGES = 0.2

_count, _phase, _next_message = 0, "", 0.0


def heartbeat(phase: str) -> None:
    """Report progress, once a step, in a phase such as "train", "validate" or "save". Does nothing unsupervised.

    After the phase "done", no more heartbeats are expected.
    """
    global _count, _phase, _next_message
    _count += 1
    now = time.monotonic()
    if now >= _next_message or phase != _phase:
        is_new, _phase, _next_message = phase != _phase, phase, now + _SECONDS_BETWEEN_MESSAGES
        progress.phase(str(phase))
        if end := supervisor() or (message_file() if is_new else None):
            protocol.post(end, kind="heartbeat", phase=str(phase), count=_count)


def attempt() -> int:
    """How often this job has been restarted: 0 on the first try, and unsupervised."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0) if JOB_MARK in os.environ else 0


def message_file() -> Path | None:
    """Where a worker without supervision leaves its phase and its error, for the report."""
    return Path(os.environ[MESSAGE_FILE]) if MESSAGE_FILE in os.environ else None


@cache
def supervisor() -> socket.socket | None:
    return protocol.inherited()
