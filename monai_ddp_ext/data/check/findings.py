"""What a check finds."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from monai_ddp_ext.tracking.filestore.findings import printable

# The gravest first, each with its heading.
KINDS = {
    "missing": "Missing files",
    "unreadable": "Unreadable files",
    "non_finite": "NaN or infinite values",
    "shape": "Label and image differ in size",
    "spacing": "Label and image differ in voxel spacing",
    "orientation": "Label and image differ in orientation",
    "origin": "Label and image differ in position",
    "modalities": "Images of one case differ",
    "dimensions": "Dimensions unlike the other cases'",
    "channels": "Unexpected number of channels",
    "fractional_label": "Labels with fractional values",
    "unknown_label": "Labels with unexpected values",
    "overlap": "Images on both sides of the split",
    "duplicate": "Copies of one image",
    "description": "Errors in dataset.json",
    "empty_label": "Empty labels",
    "missing_package": "Files that could not be checked",
}


@dataclass(frozen=True)
class CaseFinding:
    """One problem with `file`. `other` is the file that it was compared with, if any."""

    kind: str
    file: str
    problem: str
    remedy: str
    other: str | None = None

    @property
    def message(self) -> str:
        return printable(f"{self.problem}. {self.remedy}.")

    def __str__(self) -> str:
        return f"{printable(self.file)}: {self.message}"


@dataclass(frozen=True)
class CaseReport:
    """`unopened` files are in a format that is not read. `cached` ones have not changed since they were read."""

    cases: int
    files: int
    cached: int
    unopened: int
    labels: list[int] | None
    findings: list[CaseFinding]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, "ok": not self.findings} | asdict(self)


def by_kind(findings: Sequence[CaseFinding]) -> dict[str, list[CaseFinding]]:
    groups = {kind: [finding for finding in findings if finding.kind == kind] for kind in KINDS}
    return {kind: group for kind, group in groups.items() if group}


def listed(items: Iterable[object], most: int = 8) -> str:
    """Such as "1, 2 and 3", or "1, 2 and 7 more"."""
    words = list(map(str, items))
    if len(words) > most:
        words[most:] = [f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
