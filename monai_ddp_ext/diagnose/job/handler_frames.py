"""Reading from a stack in which Ignite handler a worker waits for the others."""

import ast
import linecache
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

from monai_ddp_ext.diagnose.job.frames import Frame, is_in_collective

_ENGINE = re.compile(r"/ignite/engine/engine\.py$")
_WRAPPER = re.compile(r"/ignite/engine/|/torch/utils/_contextlib\.py$")
# On NCCL the collective call returns at once, and the rank waits in these, where they read its result.
_GATHERING = re.compile(r"/monai/utils/dist\.py$|/ignite/distributed/")
_OURS = re.compile(r"/monai_ddp_ext/(?!demo/)[\w/]+\.py$")


def communicating_handlers(frames: Sequence[Frame]) -> list[str]:
    """The handlers in which this stack waits for other ranks, outermost first. Empty if the innermost is ours."""
    if not frames or not (is_in_collective(frames) or _GATHERING.search(frames[-1].file)):
        return []
    kept = [frame for frame in frames if _fires_event(frame) or not _WRAPPER.search(frame.file)]
    called = [callee for caller, callee in pairwise(kept) if _fires_event(caller) and not _fires_event(callee)]
    in_engine = [frame for frame in frames if _ENGINE.search(frame.file) and frame.function != "wrapper"]
    # Under a ValidationHandler, the evaluator's own step is no handler.
    if not called or not _fires_event(in_engine[-1]) or _OURS.search(called[-1].file):
        return []
    return [_name(frame) for frame in called]


def _fires_event(frame: Frame) -> bool:
    return frame.function == "_fire_event" and bool(_ENGINE.search(frame.file))


@lru_cache(maxsize=32)
def _name(frame: Frame) -> str:
    """The class of a method, or else the function."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.file)))):
            if isinstance(node, ast.ClassDef) and any(_is_at(method, frame) for method in node.body):
                return node.name
    return frame.function


def _is_at(node: ast.stmt, frame: Frame) -> bool:
    is_function = isinstance(node, ast.FunctionDef) and node.name == frame.function
    return is_function and node.lineno <= frame.line <= (node.end_lineno or node.lineno)
