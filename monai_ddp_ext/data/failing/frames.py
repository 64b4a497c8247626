"""Reading an error's traceback: the variables of the calls that it passed through."""

import traceback
from collections.abc import Iterator
from typing import Any

from monai.transforms import Compose, MapTransform

Variables = dict[str, Any]
_LONGEST = 160


def chain(error: BaseException) -> list[BaseException]:
    """The error and those that it wraps, outermost first."""
    errors = [error]
    while inner := errors[-1].__cause__ or (errors[-1].__context__ if isinstance(errors[-1], SystemExit) else None):
        if inner in errors:
            break
        errors.append(inner)
    return errors


def calls(error: BaseException) -> list[Variables]:
    """Each frame's variables, outermost first."""
    return [dict(frame.f_locals) for each in chain(error) for frame, _ in traceback.walk_tb(each.__traceback__)]


def methods_of(kind: Any, frames: list[Variables]) -> Iterator[Variables]:
    return (frame for frame in frames if isinstance(frame.get("self"), kind))


def headline(error: BaseException) -> str:
    """The innermost error, on one short line."""
    inner = chain(error)[-1]
    text = " ".join(f"{type(inner).__name__}: {inner}".split()).rstrip(".:")
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} .."


def failing_transform(frames: list[Variables]) -> tuple[str, str | None, Any] | None:
    """Its name, the key that it was at, and its input."""
    for number, frame in enumerate(frames):
        transform = frame.get("transform")
        if "unpack_parameters" in frame and not isinstance(transform, Compose):  # where MONAI calls a transform
            key = next((each.get("key") for each in methods_of(MapTransform, frames[number:])), None)
            name = getattr(transform, "__name__", type(transform).__name__)
            return name, key if isinstance(key, str) else None, frame.get("data")
    return None
