"""What a pattern is, and what it is matched against."""

import re
from collections.abc import Callable
from dataclasses import dataclass

# Kinds of error that are never a root cause.
SECONDARY = "secondary"  # follows from the death of another process
WRAPPER = "wrapper"  # raised around or after an error that says more
LAUNCHER = "launcher"  # a parent says that its child failed
INTERRUPTED = "interrupted"  # Ctrl-C
NOT_CAUSES = (SECONDARY, WRAPPER, LAUNCHER, INTERRUPTED)

# Programs often catch these and go on, so one that was only logged counts for little.
IMPORT_CAUSES = ("missing_package", "version_mismatch")
ORDINARY_CAUSES = (
    *IMPORT_CAUSES,
    *("exception", "bad_case", "transform_failed", "shape_mismatch", "checkpoint_mismatch", "config_error"),
)

TRANSIENT = re.compile(
    r"Input/output error|Stale file handle|Resource temporarily unavailable|Transport endpoint is not connected"
    r"|Temporary failure in name resolution|^[\w.]*(Connection\w*|Timeout|BrokenPipe)Error\b"
)
"""Errors of a file server or a network, which may well be gone on the next try."""


@dataclass(frozen=True)
class ErrorText:
    message: str
    """The type and the message. Empty if the traceback was cut off."""
    frames: str = ""
    related: str = ""
    """The lines that follow the message, and the messages of the errors chained to it."""

    @property
    def whole(self) -> str:
        return f"{self.message}\n{self.related}"


@dataclass(frozen=True)
class Advice:
    remedy: str | None = None
    """None for the cause's own."""
    cause: str | None = None
    """If a closer look shows another one than the pattern's."""
    case: str | None = None
    """The file of the case at fault."""


@dataclass(frozen=True)
class ErrorPattern:
    cause: str
    regex: str
    """A pattern for the error's type and message. Letter case does not count."""
    where: str | None = None
    """A pattern that the frames must match too, for a message that says too little by itself."""
    unless: str | None = None
    """A pattern that the frames must not match."""
    summary: str | None = None
    """Replaces the cause's summary."""
    remedy: str | Callable[[ErrorText], Advice] | None = None
    """Replaces the cause's remedy."""
    alone: str | None = None
    """For a wrapper: the cause to give if the error behind it is not shown."""
    is_delayed: bool = False
    """CUDA reports a kernel's failure at some later call, so earlier output may hold the real cause."""

    def advice(self, error: ErrorText) -> Advice:
        return self.remedy(error) if callable(self.remedy) else Advice(self.remedy)


def innermost(frame: str) -> str:
    """A `where` for the last frame alone. A frame takes one line, and its source another."""
    return rf"(?:{frame}).*(\n(?!File |\S+\.py\b).*)*\Z"
