"""Go through a store's experiments and runs, completing each one's metadata from what its folder shows."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.tracking.filestore import extras
from monai_ddp_ext.tracking.filestore.artifacts import Artifacts
from monai_ddp_ext.tracking.filestore.fixes import MakeFolder, Move
from monai_ddp_ext.tracking.filestore.layout import META, RUN_FOLDERS, has_entries, local_path
from monai_ddp_ext.tracking.filestore.metadata import Document, is_name, is_text, is_whole, one_of, optional
from monai_ddp_ext.tracking.filestore.points import MetricReader
from monai_ddp_ext.tracking.filestore.scan import Scanner, StoreRecord
from monai_ddp_ext.tracking.filestore.survey import StoreEntry, survey

STATUSES = {1: "RUNNING", 2: "SCHEDULED", 3: "FINISHED", 4: "FAILED", 5: "KILLED"}
_NUMBERS = {name: number for number, name in STATUSES.items()}


def walk(scanner: Scanner, current_paths: bool = False) -> Iterator[StoreRecord]:
    """Every record, each after its parent. The caller reads a record's metrics before it asks for the next."""
    experiments = survey(scanner)
    artifacts = Artifacts(scanner.root, experiments, current_paths)
    scanner.runs_in_all = sum(len(entry.runs) for entry in experiments)
    names = set()
    if "artifacts" in scanner.root.parts:
        scanner.note("store_path", scanner.root)
    for entry in experiments:
        experiment = _experiment(scanner, artifacts, entry)
        if experiment is None:
            continue
        if experiment.meta["name"] in names:
            scanner.note("same_name", entry.folder, experiment.meta["name"])
        names.add(experiment.meta["name"])
        scanner.report.experiments += 1
        yield experiment
        datasets = list(extras.datasets(scanner, experiment))
        yield from datasets
        for run_entry in entry.runs:
            if run := _run(scanner, artifacts, experiment, run_entry):
                scanner.report.runs += 1
                yield run
                yield from extras.links(scanner, run, datasets)
                _check_location(scanner, run_entry, entry.folder)
                scanner.tick()
        for copy in reversed(entry.inner_copies):
            scanner.discard("stray", copy / META, "an experiment inside another")
        yield from extras.models(scanner, artifacts, experiment)
        yield from extras.traces(scanner, artifacts, experiment)
        _check_location(scanner, entry, entry.folder.parent)
    yield from extras.registry(scanner, artifacts)


def _check_location(scanner: Scanner, entry: StoreEntry, parent: Path) -> None:
    if entry.folder != (proper := parent / entry.id):
        finding = scanner.finding("misplaced", entry.folder, f"belongs at {proper.relative_to(scanner.root)}")
        scanner.damage([finding], Move(entry.folder, proper))


def _experiment(scanner: Scanner, artifacts: Artifacts, entry: StoreEntry) -> StoreRecord | None:
    folder, home = entry.folder, artifacts.home(entry.folder, entry.id)

    def created() -> int:
        starts = (_time_span(run.folder)[0] for run in entry.runs)
        return min(starts, default=extras.modified(folder))

    def complete(document: Document) -> None:
        old_id = str(document.fields.get("experiment_id"))
        document.pin("experiment_id", entry.id, either_type=True)
        document.pin("lifecycle_stage", "deleted" if entry.deleted else "active")
        document.need("name", is_name, "Default" if entry.id == "0" else f"recovered-{entry.id}")
        document.need("artifact_location", is_name, home.as_uri())
        document.allow("creation_time", optional(is_whole), created)
        document.allow("last_update_time", optional(is_whole), document.fields.get("creation_time"))
        location = document.fields["artifact_location"]
        path = local_path(location)
        if path is None or not artifacts.is_stale(location, folder, home):
            return
        # A location that the user chose does not exist either, until the first artifact is logged there.
        *_, store, name = ["", "", *str(path).replace("\\", "/").split("/")]
        has_files = any(has_entries(run.folder / "artifacts") for run in entry.runs)
        if name in (entry.id, old_id) and (has_files or (artifacts.current_paths and store == scanner.root.name)):
            document.correct("artifact_location", home.as_uri(), "moved_artifacts")

    tags = scanner.values(folder / "tags")
    meta = scanner.document(folder / META, complete, tags)
    return None if meta is None else StoreRecord("experiment", entry.id, folder, meta, tags=tags)


def _run(scanner: Scanner, artifacts: Artifacts, experiment: StoreRecord, entry: StoreEntry) -> StoreRecord | None:
    folder = entry.folder
    files = folder / "artifacts"
    home = artifacts.home(files, experiment.id, entry.id, "artifacts")

    def artifact_uri() -> str:
        inherited = f"{experiment.meta['artifact_location'].rstrip('/')}/{entry.id}/artifacts"
        return home.as_uri() if has_entries(files) else inherited

    def complete(document: Document) -> None:
        fields = document.fields
        if (word := str(fields.get("status")).upper()) in _NUMBERS:
            document.correct("status", _NUMBERS[word], "bad_field")
        document.pin("experiment_id", experiment.id, either_type=True)
        document.need("user_id", is_text, tags.get("mlflow.user", "unknown"))
        document.need("start_time", is_whole, lambda: _time_span(folder)[0])
        document.need("end_time", optional(is_whole), lambda: _time_span(folder)[1])
        document.need("artifact_uri", is_name, artifact_uri)
        # The oldest MLflow wrote only run_uuid, and the newest writes only run_id.
        for key in ("run_id", "run_uuid"):
            if key in fields or document.broken or key == "run_id":
                document.pin(key, entry.id)
        # A run whose status is lost becomes KILLED, since nothing shows that it finished.
        document.allow("status", one_of(*STATUSES), _NUMBERS["KILLED"])
        document.allow("lifecycle_stage", one_of("active", "deleted"), lambda: _stage(entry, fields))
        document.allow("run_name", optional(is_text), tags.get("mlflow.runName") or f"recovered-{entry.id[:8]}")
        if "deleted_time" in fields:
            document.need("deleted_time", optional(is_whole), None)
        if "run_id" in document.corrected and has_entries(files):
            document.correct("artifact_uri", home.as_uri(), "wrong_id")
        artifacts.repoint(document, "artifact_uri", files, home)

    tags = scanner.values(folder / "tags")
    meta = scanner.document(folder / META, complete, tags)
    if meta is None:
        return None
    if "run_uuid" not in meta:
        scanner.note("newer_mlflow", folder / META, "a run that MLflow 3 wrote")
    live = meta.get("status", _NUMBERS["RUNNING"]) <= _NUMBERS["SCHEDULED"]
    params, metrics = scanner.values(folder / "params"), scanner.files(folder / "metrics")
    _require_folders(scanner, folder, live)
    return StoreRecord("run", entry.id, folder, meta, experiment, tags, params, metrics, live)


def _stage(entry: StoreEntry, fields: dict[str, object]) -> str:
    return "deleted" if entry.deleted or is_whole(fields.get("deleted_time")) else "active"


def _require_folders(scanner: Scanner, run: Path, live: bool) -> None:
    """Git, object stores and some archives drop empty folders, and MLflow 3 then cannot find the run."""
    for name in RUN_FOLDERS:
        folder = run / name
        if os.path.isdir(folder):
            continue
        with scanner.reading(folder):
            if folder.is_symlink():  # the scanner has reported the other two
                if name == "artifacts":
                    scanner.damage([scanner.finding("dead_link", folder)])
                continue
            if name == "artifacts" and folder.exists():
                scanner.discard("stray", folder, "MLflow needs a folder here")
            if not (live and scanner.watcher.changes(run, run.stat()) and folder.is_dir()):
                scanner.damage([scanner.finding("missing_folder", folder)], MakeFolder(folder))


def _time_span(run: Path) -> tuple[int, int]:
    """When a run was first and last seen to log a point; failing that, when its folder was written."""
    times = []
    for parent, _, names in os.walk(run / "metrics"):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if path.is_file():
                    with path.open("rb") as stream:
                        for block in MetricReader(stream):
                            lines = block.splitlines()
                            times += [int(line.split()[0]) for line in (lines[0], lines[-1])]
    times = [time for time in times if 10**12 <= time < 10**13] or [extras.modified(run)]
    return min(times), max(times)
