"""What a scan can find, and the report that lists it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MOST_LISTED, _EXAMPLES = 5, 3
_DROP = "move it to quarantine"
# For each kind: what is wrong, and what repair does about it.
DAMAGE = {
    "cut_line": ("the last line has no line end, so its numbers may be cut short", _DROP),
    "joined_lines": ("a broken line runs into the next one", "keep the whole point; move the rest to quarantine"),
    "bad_line": ("not a metric point (UTF-8 text: timestamp, value, step)", _DROP),
    "zero_bytes": ("zero bytes in place of points", "move them to quarantine"),
    "blank_line": ("a blank line", "remove it"),
    "float_number": ("a step or timestamp written with a decimal point", "write it as a whole number"),
    "fractional_step": ("a step that is not a whole number", _DROP),
    "spacing": ("tabs, extra spaces or a byte order mark", "write the point with single spaces"),
    "dataset_name": ("a dataset name with spaces", "keep the point, without the dataset"),
    "empty_metric": ("a metric with no points", _DROP),
    "bad_value": ("a parameter, tag or alias with unreadable content", "keep any readable text; quarantine the rest"),
    "lost_metadata": ("metadata is lost", "keep the readable fields and rebuild the others"),
    "lost_record": ("a record that cannot be read or rebuilt", _DROP),
    "bad_field": ("a field in a form that MLflow cannot read", "write it as MLflow does"),
    "wrong_id": ("an ID or stage that does not match the folder", "take it from the folder"),
    "moved_artifacts": ("the artifact path is gone, and the files are in the store", "point it at the files"),
    "missing_folder": ("a folder that MLflow needs is missing", "create it"),
    "stray": ("not MLflow's, but read as if it were", _DROP),
    "duplicate": ("a copy that holds nothing new", _DROP),
    "misplaced": ("a folder that MLflow cannot find under its ID", "move it"),
    "dead_link": ("a link to a folder that is not there", "nothing; mount its disk, or delete the link"),
    "no_access": ("cannot be read", "nothing; ask its owner for access"),
}
# Worth knowing, but not damage: repair leaves these alone.
NOTES = {
    "newer_mlflow": "only MLflow 3 can read this",
    "being_written": "another process is writing this",
    "artifacts_only": "artifacts with no run here, as a database leaves them",
    "ignored_folder": "not MLflow's; MLflow skips it",
    "nested_store": "holds runs where MLflow does not look; they are not checked or migrated",
    "same_name": "two experiments share a name; MLflow logs to the newer one",
    "store_path": "MLflow 3 finds no runs in a store below a folder named 'artifacts'; migrate or move it",
}


@dataclass(frozen=True)
class Finding:
    """One thing found. `path` is relative to the store. Neighbouring lines of one kind make one finding."""

    kind: str
    path: str
    line: int | None = None
    last_line: int | None = None
    detail: str = ""

    @property
    def place(self) -> str:
        lines = f"{self.line}-{self.last_line}" if self.last_line not in (None, self.line) else self.line
        return printable(f"{self.path}:{lines}" if self.line else self.path)

    @property
    def problem(self) -> str:
        text = DAMAGE[self.kind][0] if self.kind in DAMAGE else NOTES[self.kind]
        return f"{text} ({printable(self.detail)})" if self.detail else text

    @property
    def repair(self) -> str | None:
        return DAMAGE[self.kind][1] if self.kind in DAMAGE else None

    @property
    def is_unread(self) -> bool:
        """Whether records may lie behind it. A run's artifacts are not read in any case."""
        return self.kind == "no_access" or (self.kind == "dead_link" and not self.path.endswith("/artifacts"))

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}"

    def to_dict(self) -> dict[str, Any]:
        names = ("kind", "path", "line", "last_line", "problem", "repair")
        return {name: getattr(self, name) for name in names}


@dataclass
class StoreReport:
    """What a store held when it was read. `points` counts the readable points of runs."""

    store: Path
    experiments: int = 0
    runs: int = 0
    points: int = 0
    damage: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.damage

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, "ok": self.ok} | {name: _plain(value) for name, value in vars(self).items()}


def sorts_of(findings: Sequence[Finding]) -> Iterator[tuple[list[Finding], str]]:
    """For each kind, the findings to show and a line that counts the rest, if there are too many to read."""
    sorts: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        # A whole experiment that is out of reach is always named.
        is_experiment = finding.is_unread and "/" not in finding.path.removeprefix(".trash/")
        sorts.setdefault((finding.kind, finding.path * is_experiment), []).append(finding)
    for alike in sorts.values():
        rest = alike[_EXAMPLES:] if len(alike) > _MOST_LISTED else []
        files = counted(len({finding.path for finding in rest}), "file")
        yield alike[: len(alike) - len(rest)], f"and {len(rest):,} more like these, in {files}" * bool(rest)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Finding):
        return value.to_dict()
    return str(value) if isinstance(value, Path) else value


def printable(text: str) -> str:
    """Text from a damaged store, safe for a terminal or a log."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
