"""Say how far a long read has come, without flooding whoever listens."""

import time
from collections.abc import Callable

Progress = Callable[[str], None]
"""Called often, with a phrase such as "run 12 of 40, 600,000 points"."""


def throttled(show: Progress, first: float, every: float) -> Progress:
    """Pass on one phrase after `first` seconds, and then one in `every` seconds."""
    due = time.monotonic() + first

    def maybe_show(phrase: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + every
            show(phrase)

    return maybe_show
