"""What is kept of a file once it has been read."""

from dataclasses import dataclass, field


@dataclass
class FileSummary:
    """Plain JSON, for the cache. A file that is not opened has only the defaults."""

    missing: bool = False
    damage: str = ""
    package: str = ""
    """What must be installed to read it."""

    shape: list[int] = field(default_factory=list)
    """Without channels. Empty if the format does not say which axes are which."""
    channels: int = 1
    affine: list[list[float]] | None = None
    """4 by 4, from voxels to millimetres in RAS."""

    voxels: int = 0
    nan: int = 0
    infinite: int = 0
    digest: str = ""
    """Of an image's voxels, whatever its format. Empty if they are all alike."""
    values: list[int] | None = None
    """A label's whole values. None if the file is not taken for a mask."""
    many_values: bool = False
    """If so, `values` is only some of them."""
    fraction: float | None = None
    """One of a label's fractional values."""


Summaries = dict[tuple[str, bool], FileSummary]
"""By path, and whether it is a label."""
