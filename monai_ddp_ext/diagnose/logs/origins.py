"""Errors that other output explains: CUDA's late ones, a dead background worker's, and a wait inside a handler."""

import re
from collections.abc import Sequence
from dataclasses import replace

from monai_ddp_ext.diagnose.logs.errors import Error, Weight
from monai_ddp_ext.diagnose.logs.patterns.pattern import NOT_CAUSES
from monai_ddp_ext.diagnose.logs.patterns.system import KERNEL_ASSERTION

_FRAME = re.compile(r"""^(?:File )?"?(.+?\.py)"?(?:, line \d+,?|:\d+,?)? in ([\w<>.]+)""", re.MULTILINE)
_ENGINE = re.compile(r"ignite/(engine|base)/|monai/engines/|torch/utils/_contextlib")
_LIBRARY = re.compile(r"(?:ignite|monai|monailabel)/(?:\w+/)*(?:handlers?|metrics)(?:/\w+)?\.py$")
# By the file that defines them, where its name is not the class's.
_CLASSES = {
    "checkpoint": "Ignite's Checkpoint",
    "ignite_metric": "a metric, such as MeanDice",
    "metric": "a metric",
    "mlflow_handler": "MLFlowHandler",
    "handler": "one of MONAI Label's handlers",
}


def behind_cuda_error(error: Error, errors: Sequence[Error]) -> Error:
    """A kernel's assertion, or torch's warning about this GPU, if `error` may only be its late report."""
    if not (error.pattern and error.pattern.is_delayed):
        return error
    own = [other for other in errors if None in (other.rank, error.rank) or other.rank == error.rank]
    assertions = (other for other in own if other.pattern and re.search(KERNEL_ASSERTION, other.message))
    labels = (other for other in own if other.cause == "label_out_of_range" and error.cause != other.cause)
    warnings = (other for other in errors if other.cause == "unsupported_gpu" and other.progress >= error.progress - 1)
    origin = next(assertions, None) or next(labels, None) or next(warnings, None)
    return replace(origin, rank=error.rank, is_task=error.is_task) if origin else error


def last_real_error(errors: Sequence[Error]) -> Error | None:
    """In one worker's output, what its background worker died of."""
    real = (error for error in reversed(errors) if error.cause not in NOT_CAUSES and error.weight >= Weight.LOGGED)
    return next(real, None)


def handler_in(frames: str) -> str | None:
    """The outermost handler that a traceback is inside of, running or being built. Ours run on every rank."""
    calls = [(file.replace("\\", "/"), function) for file, function in _FRAME.findall(frames)]
    # An error that a handler of EXCEPTION_RAISED raised again has that handler's frames first.
    start = max((at + 1 for at, (_, function) in enumerate(calls) if function.endswith("exception_raised")), default=0)
    fired = False
    for file, function in calls[start:]:
        stem = file.rpartition("/")[2].removesuffix(".py")
        if function.endswith("_fire_event"):
            fired = True
        elif "monai_ddp_ext/" in file:
            fired = False
        elif _LIBRARY.search(file):
            return _CLASSES.get(stem, stem.title().replace("_", ""))
        elif fired and not _ENGINE.search(file):
            return f"the handler {function} ({stem}.py)"
    return None


def lone_handler(waits: Sequence[str]) -> tuple[int, str] | None:
    """Of the frames of ranks that waited in vain, one that is inside a handler which not all of them are in."""
    handlers = [handler_in(frames) for frames in waits]
    if len(handlers) > 1 and len(set(handlers)) == 1:
        return None
    return next(((index, name) for index, name in enumerate(handlers) if name), None)
