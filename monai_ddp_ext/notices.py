"""What a worker tells its supervisor for the report, though it has not failed. Without one, nothing is sent."""

import logging
from collections.abc import Callable
from typing import Any

_senders: list[Callable[[dict[str, Any]], None]] = []
tags: dict[str, str] = {}
"""For this process's MLflow runs, which log them with their next metrics."""


def send_with(sender: Callable[[dict[str, Any]], None]) -> None:
    """The worker's entry adds the one that reaches the supervisor. Others only listen."""
    _senders.append(sender)


def send(**notice: Any) -> None:
    """The values must be plain JSON. They arrive in `WorkerRecord.notices`, on every node."""
    for sender in _senders:
        sender(notice)


def warn(logger: logging.Logger, text: str, **more: Any) -> None:
    """Log one line now, and again in the job's closing lines."""
    logger.warning("%s", text)
    send(warning=text, **more)
