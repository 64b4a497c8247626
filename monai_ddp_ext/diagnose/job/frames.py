"""Reading a worker's stack frames."""

import linecache
import re
from collections.abc import Sequence
from typing import NamedTuple

_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|/monai_ddp_ext/(?!demo/)[\w/]+\.py$")
_ENTRY = re.compile(r"^<|/monai_ddp_ext/launch/worker(/main)?\.py$|/runpy\.py$")
_COLLECTIVE = re.compile(
    r"/torch/(distributed/(distributed_c10d|c10d_logger|rendezvous|utils)|nn/parallel/distributed)\.py$"
)
# Functions in those files that compute rather than wait: pickling objects, or calling the wrapped network.
_NOT_WAITING = re.compile(r"<module>|_object_to_tensor|_tensor_to_object|_run_ddp_forward")
_PRINTED_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*?)\r?$', re.MULTILINE)
_AWAITING = re.compile(r"/(threading|queue|selectors|subprocess|multiprocessing/\w+|concurrent/futures/\w+)\.py$")
_BACKWARD = re.compile(r"/torch/autograd/|/monai_ddp_ext/ddp/")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line or 0).strip()

    def __str__(self) -> str:
        source = f": `{self.source[:100]}`" if self.source else ""
        return f"{self.file}:{self.line} in {self.function}{source}"


def frames_in(text: str) -> list[Frame]:
    """The frames of a traceback or of a stack that `faulthandler` printed, in the order printed."""
    return [Frame(file, int(line), function) for file, line, function in _PRINTED_FRAME.findall(text)]


def location(frames: Sequence[Frame]) -> str | None:
    """The user's own innermost line, and the library call under it. `frames` has the outermost first."""
    frames = [frame for frame in frames if not _ENTRY.search(frame.file)]
    if not frames:
        return None
    innermost = frames[-1]
    own = next((frame for frame in reversed(frames) if not _LIBRARY.search(frame.file)), innermost)
    if own is innermost:
        return str(own)
    return f"{own} (inside {innermost.function}, {innermost.file.rpartition('/')[2]}:{innermost.line})"


def is_in_collective(frames: Sequence[Frame]) -> bool:
    return bool(frames and _COLLECTIVE.search(frames[-1].file) and not _NOT_WAITING.fullmatch(frames[-1].function))


def is_awaiting_helper(frames: Sequence[Frame]) -> bool:
    """Whether it waits for one of its own threads or processes, as while a dataset is cached."""
    return bool(frames and _AWAITING.search(frames[-1].file))


def is_in_backward(frames: Sequence[Frame]) -> bool:
    """Whether it is in backward, where a rank may be computing or waiting for the others' gradients."""
    return bool(frames and _BACKWARD.search(frames[-1].file))
