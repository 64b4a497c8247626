"""Read a store's files as they would be after repair, and say what repair has to change. Nothing here writes."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from monai_ddp_ext.tracking.filestore.findings import Finding, StoreReport
from monai_ddp_ext.tracking.filestore.fixes import Fix, Remove, RewriteMetric, Write
from monai_ddp_ext.tracking.filestore.layout import GENERATED_RUN_ID, REPAIRED_TAG, is_folder, is_key
from monai_ddp_ext.tracking.filestore.liveness import ChangeWatcher, has_writer
from monai_ddp_ext.tracking.filestore.metadata import Document
from monai_ddp_ext.tracking.filestore.points import MetricReader
from monai_ddp_ext.tracking.filestore.progress import Progress

OnDamage = Callable[[Sequence[Finding], Sequence[Fix]], None]
MAX_RECORD_BYTES = 1 << 24
_LOOKS = 3
_LOST = "\N{REPLACEMENT CHARACTER}"


@dataclass
class StoreRecord:
    """An experiment, a run or anything else that has a folder and metadata."""

    kind: str
    id: str
    folder: Path
    meta: dict[str, Any]
    parent: "StoreRecord | None" = None
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, Path] = field(default_factory=dict)
    live: bool = False


class Scanner:
    """Findings go into `report`, and with their fixes to `on_damage`."""

    def __init__(
        self, report: StoreReport, progress: Progress | None = None, on_damage: OnDamage | None = None
    ) -> None:
        self.root, self.report = report.store, report
        self.watcher = ChangeWatcher()
        self.runs_in_all = 0
        self._dead_links: set[Path] = set()
        self._progress, self._on_damage = progress, on_damage

    def tick(self, more_points: int = 0) -> None:
        if self._progress:
            points = self.report.points + more_points
            self._progress(f"run {self.report.runs:,} of {self.runs_in_all:,}, {points:,} points")

    def finding(self, kind: str, path: Path, detail: str = "", line: int | None = None, last: int = 0) -> Finding:
        return Finding(kind, path.relative_to(self.root).as_posix(), line, last or line, detail)

    def damage(self, findings: Sequence[Finding], *fixes: Fix) -> None:
        self.report.damage.extend(findings)
        if self._on_damage:
            self._on_damage(findings, fixes)

    def note(self, kind: str, path: Path, detail: str = "", line: int | None = None) -> None:
        self.report.notes.append(self.finding(kind, path, detail, line))

    def discard(self, kind: str, path: Path, detail: str = "") -> None:
        self.damage([self.finding(kind, path, detail)], Remove(path))

    def dead_link(self, link: Path) -> None:
        if link not in self._dead_links:
            self._dead_links.add(link)
            self.damage([self.finding("dead_link", link, f"it leads to {os.path.realpath(link)}")])

    def is_unmounted(self, path: Path) -> bool:
        """Whether this is a link out of the store that leads nowhere, which is reported.

        The mount point of a disk that is not mounted is an empty folder, which no experiment or run is.
        """
        if not os.path.islink(path) or Path(os.path.realpath(path)).is_relative_to(self.root):
            return False
        is_record = path.name.isdecimal() or GENERATED_RUN_ID.fullmatch(path.name)
        with self.reading(path):
            with suppress(FileNotFoundError, NotADirectoryError):
                if not (stat.S_ISDIR(path.stat().st_mode) and is_record and not os.listdir(path)):
                    return False
            self.dead_link(path)
        return True

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Skip what cannot be read, and report it unless it has just been deleted."""
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as failure:
            self.damage([self.finding("no_access", path, failure.strerror or str(failure))])

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """What a folder holds, if it exists. Anything else in its place is damage."""
        if not os.path.isdir(folder):
            if os.path.islink(folder):  # its disk may only be unmounted
                self.dead_link(folder)
            elif os.path.lexists(folder):
                self.discard("stray", folder, "MLflow needs a folder here")
            return []
        with self.reading(folder), os.scandir(folder) as found:
            return sorted(found, key=lambda entry: entry.name)
        return []

    def folders(self, folder: Path) -> list[Path]:
        entries = [
            entry
            for entry in self.entries(folder)
            if not (entry.is_symlink() and self.is_unmounted(folder / entry.name))
        ]
        return [folder / entry.name for entry in entries if is_folder(entry)]

    def files(self, folder: Path, prefix: str = "") -> dict[str, Path]:
        """The files below `metrics`, `params` or `tags`, by key."""
        found = {}
        for entry in self.entries(folder):
            key, path = prefix + entry.name, folder / entry.name
            if not is_key(key):
                self.discard("stray", path)
            elif is_folder(entry):
                if not entry.is_symlink():  # MLflow does not follow these
                    found.update(self.files(path, key + "/"))
            elif os.path.isfile(path) if entry.is_symlink() else entry.is_file():
                found[key] = path
            elif not self.is_unmounted(path):
                self.discard("stray", path, "a broken link or a special file")
        return found

    def values(self, folder: Path, relink: Callable[[str, str], str] | None = None) -> dict[str, str]:
        """Parameters, tags or aliases. `relink` gets each key and value, and updates a value that is a path."""
        found = {}
        for key, path in self.files(folder).items():
            with self.reading(path):
                if (text := self._value(folder.name, key, path, relink)) is not None:
                    found[key] = text
        return found

    def _value(self, group: str, key: str, path: Path, relink: Callable[[str, str], str] | None) -> str | None:
        with path.open("rb") as stream:
            raw = stream.read(min(os.fstat(stream.fileno()).st_size, MAX_RECORD_BYTES) + 1)
        text, findings = raw.decode(errors="replace"), []
        if len(raw) > MAX_RECORD_BYTES:
            self.discard("stray", path, "far larger than any value that MLflow writes")
            return None
        if "\0" in text or text.encode() != raw:
            text = re.sub(f"[\0{_LOST}]+", _LOST, text)
            findings.append(self.finding("bad_value", path, "not UTF-8 text"))
        if findings and text == _LOST:
            self.damage(findings, Remove(path))
            return None
        if not _is_usable(group, key, text):
            if not self.watcher.changes(path, path.stat()):
                self.discard("bad_value", path, repr(text[:40]))
            return None
        if relink and (moved := relink(key, text)) != text:
            findings.append(self.finding("moved_artifacts", path, text))
            text = moved
        if findings:
            self.damage(findings, Write(path, text.encode(), raw))
        return text

    def document(
        self, path: Path, complete: Callable[[Document], None], tags: dict[str, str] | None = None
    ) -> dict[str, Any] | None:
        """The fields of a YAML file after `complete`, or None if the record is beyond saving.

        `tags` are the record's, and gain the tag that marks a rebuilt record.
        """
        if self.is_unmounted(path):
            return None
        with self.reading(path):
            document, busy = self._stable_document(path, complete)
            if busy:
                self.note("being_written", path)
            elif document.unrecoverable:
                detail = document.problem or "fields are missing"
                self.discard("lost_record", path.parent if path.name == "meta.yaml" else path, detail)
            else:
                if os.path.lexists(path) and not path.is_file():
                    self.discard("stray", path, "MLflow needs a file here")
                self._report_document(path, document, tags)
            return None if document.unrecoverable else document.fields
        return None

    def _stable_document(self, path: Path, complete: Callable[[Document], None]) -> tuple[Document, bool]:
        """Read a YAML file, and say if it is being written. Retries, as MLflow truncates before it rewrites."""
        for _ in range(_LOOKS):
            watched = path if path.is_file() else path.parent
            seen = watched.stat()
            raw, held = None, False
            if path.is_file():
                with path.open("rb") as stream:
                    raw = stream.read(min(os.fstat(stream.fileno()).st_size, MAX_RECORD_BYTES))
            document = Document(raw)
            complete(document)
            if not document.broken:
                return document, False
            if not self.watcher.changes(watched, seen):
                if raw is not None:
                    with path.open("rb") as stream:
                        held = has_writer(stream.fileno())
                return document, held
        return document, True

    def _report_document(self, path: Path, document: Document, tags: dict[str, str] | None) -> None:
        findings = [
            self.finding(kind, path, detail, document.line_of(key))
            for key, (kind, detail) in document.corrected.items()
        ]
        fixes = []
        if document.broken:
            rebuilt = f"rebuilt: {', '.join(sorted(document.lost))}" if document.lost else None
            detail = "; ".join(filter(None, (document.problem, rebuilt)))
            line = document.line or next(filter(None, map(document.line_of, document.lost)), None)
            findings.append(self.finding("lost_metadata", path, detail, line))
            if tags is not None and REPAIRED_TAG not in tags:
                tags[REPAIRED_TAG] = f"{path.name}: {detail}"
                # The tag goes first: once the metadata is whole, no later repair would know to add it.
                fixes.append(Write(path.parent / "tags" / REPAIRED_TAG, tags[REPAIRED_TAG].encode(), None))
        if findings:
            self.damage(findings, *fixes, Write(path, document.dump(), document.raw))

    def points(self, record: StoreRecord, key: str) -> Iterator[bytes]:
        """The whole points of one metric, in blocks of lines."""
        path, of_model = record.metrics[key], record.kind == "model"
        with self.reading(path):
            with path.open("rb", buffering=0) as stream:
                busy = self._is_being_written(path, stream, record.live)
                ended = stream.seek(0, os.SEEK_END)
                stream.seek(0)
                reader = MetricReader(stream, of_model)
                for block in reader:
                    yield block
                    self.tick(reader.points)
                grew = stream.tell() > ended
            self.report.points += 0 if of_model else reader.points
            flaws = [flaw for flaw in reader.flaws if flaw.kind != "cut_line" or not (busy or grew)]
            findings = [
                self.finding(flaw.kind, path, _quote(flaw.kind, flaw.sample), flaw.line, flaw.last_line)
                for flaw in flaws
            ]
            if busy:
                self.note("being_written", path)
            elif not reader.points and not grew:
                findings.append(self.finding("empty_metric", path))
            if reader.dataset_line:
                self.note("newer_mlflow", path, "points that name a dataset", reader.dataset_line)
            if findings:
                self.damage(findings, RewriteMetric(path, of_model, busy))

    def _is_being_written(self, path: Path, stream: BinaryIO, live: bool) -> bool:
        """Whether the file ends in mid-line, or is empty, because its writer has not finished."""
        for _ in range(_LOOKS):
            seen = os.fstat(stream.fileno())
            stream.seek(max(seen.st_size - 1, 0))
            if not stat.S_ISREG(seen.st_mode) or stream.read(1) in (b"\n", b"\r"):
                return False
            if not ((live or has_writer(stream.fileno())) and self.watcher.changes(path, seen)):
                return has_writer(stream.fileno())
        return True


def _quote(kind: str, sample: bytes) -> str:
    return "" if kind in ("blank_line", "zero_bytes") else repr(re.sub(b"\0+", b"\0", sample))[1:]


def _is_usable(folder: str, key: str, text: str) -> bool:
    """MLflow parses a few values, and fails on them if they are cut."""
    if folder == "aliases":
        return text.strip().isdecimal()
    if (folder, key) == ("tags", "mlflow.log-model.history"):
        try:
            return isinstance(json.loads(text), list)
        except ValueError:
            return False
    return True
