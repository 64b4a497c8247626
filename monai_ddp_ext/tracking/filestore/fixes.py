"""The changes that a scan proposes. Only repair carries them out."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Write:
    """Put `content` in a file that holds `expected`, or that does not exist if `expected` is None."""

    path: Path
    content: bytes
    expected: bytes | None


@dataclass(frozen=True)
class RewriteMetric:
    """Keep a metric file's whole points. `busy`: its last line is still being written."""

    path: Path
    of_model: bool
    busy: bool


@dataclass(frozen=True)
class Remove:
    path: Path


@dataclass(frozen=True)
class MakeFolder:
    path: Path


@dataclass(frozen=True)
class Move:
    path: Path
    to: Path


Fix = Write | RewriteMetric | Remove | MakeFolder | Move
