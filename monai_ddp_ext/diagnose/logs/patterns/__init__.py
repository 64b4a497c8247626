"""The patterns that identify an error's cause, and the advice that an error's own words allow."""

import re
from functools import lru_cache

from monai_ddp_ext.diagnose.logs.patterns import (
    cases,
    checkpoints,
    config,
    labels,
    packages,
    shapes,
    system,
    transforms,
    versions,
    wrappers,
)
from monai_ddp_ext.diagnose.logs.patterns.pattern import NOT_CAUSES, TRANSIENT, WRAPPER, ErrorPattern, ErrorText

__all__ = ["NOT_CAUSES", "PATTERNS", "in_context", "match_pattern", "text_before"]

# The first match counts: a full disk is the cause, whichever case or checkpoint was being written.
PATTERNS = tuple(
    pattern
    for module in (system, checkpoints, versions, config, packages, labels, cases, transforms, shapes, wrappers)
    for pattern in module.PATTERNS
)


@lru_cache(maxsize=256)
def match_pattern(message: str, frames: str = "") -> ErrorPattern | None:
    """The first pattern that an error matches. `frames` is the end of its traceback."""
    for pattern in PATTERNS:
        if (
            re.search(pattern.regex, message, re.IGNORECASE)
            and (pattern.where is None or re.search(pattern.where, frames))
            and (pattern.unless is None or not re.search(pattern.unless, frames))
        ):
            return pattern
    return None


def in_context(pattern: ErrorPattern | None, error: ErrorText) -> ErrorPattern | None:
    """An error with no cause of its own takes that of its place: a reader, a transform or a config's component."""
    is_open = pattern is None or pattern.cause == "shape_mismatch" or pattern.alone == "transform_failed"
    if not is_open or TRANSIENT.search(error.message):
        return pattern
    if transforms.is_loading(error):
        return cases.UNREADABLE
    if transforms.is_in_transform(error) and not (pattern and pattern.cause == WRAPPER):
        return transforms.ANY_ERROR
    return pattern or config.of_component(error)


def text_before(pattern: ErrorPattern, message: str) -> str:
    found = re.search(pattern.regex, message, re.IGNORECASE)
    return message[: found.start()] if found else message
