"""The rarer records of a store: datasets, a run's inputs and outputs, logged models, traces and the registry."""

import hashlib
import os
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from monai_ddp_ext.tracking.filestore.artifacts import Artifacts
from monai_ddp_ext.tracking.filestore.layout import META, MODELS, is_folder, is_key, subfolders
from monai_ddp_ext.tracking.filestore.metadata import (
    Document,
    is_name,
    is_text,
    is_text_map,
    is_whole,
    one_of,
    optional,
)
from monai_ddp_ext.tracking.filestore.scan import Scanner, StoreRecord

_TRACE_INFO = "trace_info.yaml"
_TRACE_LOCATION = "mlflow.artifactLocation"
_OLD_TRACE_FIELDS = {"request_id", "experiment_id", "timestamp_ms", "execution_time_ms", "status", "assessments"}
_NEW_TRACE_FIELDS = {
    *("trace_id", "trace_location", "request_time", "state", "execution_duration_ms", "assessments"),
    *("request_preview", "response_preview", "client_request_id"),
}
_TRACE_STATES = ("OK", "ERROR", "IN_PROGRESS")
_STAGES = ("None", "Staging", "Production", "Archived", "Deleted_Internal")


def modified(path: Path) -> int:
    return os.stat(path).st_mtime_ns // 1_000_000


def milliseconds(time: Any) -> int | None:
    """A time as protobuf writes it: `2025-01-31T12:00:00.250Z`."""
    try:
        return round(datetime.fromisoformat(time.replace("Z", "+00:00")).timestamp() * 1000)
    except (AttributeError, TypeError, ValueError):
        return None


def datasets(scanner: Scanner, experiment: StoreRecord) -> Iterator[StoreRecord]:
    def complete(document: Document) -> None:
        document.require("name", is_text)
        document.require("digest", is_text)
        document.need("source_type", is_text, "unknown")
        document.need("source", is_text, "{}")
        document.allow("schema", optional(is_text))
        document.allow("profile", optional(is_text))

    for folder in scanner.folders(experiment.folder / "datasets"):
        if meta := scanner.document(folder / META, complete):
            yield StoreRecord("dataset", folder.name, folder, meta, experiment)


def links(scanner: Scanner, run: StoreRecord, known_datasets: list[StoreRecord]) -> Iterator[StoreRecord]:
    """The datasets and models that a run read, and the models that it wrote."""

    def complete_input(folder: Path, document: Document) -> None:
        # The folder is named after a hash of the two IDs, which tells what a lost input was.
        assert run.parent
        sources = [("DATASET", dataset.id) for dataset in known_datasets]
        sources += [("MODEL", model.name) for model in subfolders(run.parent.folder / MODELS)]
        for kind, source in sources:
            if hashlib.md5(os.fsencode(source + run.id), usedforsecurity=False).hexdigest() == folder.name:
                document.pin("source_type", kind)
                document.pin("source_id", source)
        document.require("source_type", one_of("DATASET", "MODEL"))
        document.require("source_id", is_name)
        document.pin("destination_type", "RUN")
        document.need("destination_id", is_text, document.fields.get("source_id"))
        document.need("tags", is_text_map, dict)

    def complete_output(folder: Path, document: Document) -> None:
        document.unrecoverable = not document.fields and not folder.name.startswith("m-")
        document.pin("source_type", "RUN_OUTPUT")
        document.pin("destination_type", "MODEL_OUTPUT")
        document.pin("destination_id", folder.name)
        document.need("source_id", is_text, folder.name)
        document.need("step", optional(is_whole), 0)
        document.need("tags", is_text_map, dict)

    for kind, complete in (("input", complete_input), ("output", complete_output)):
        for entry in scanner.entries(run.folder / f"{kind}s"):
            folder = Path(entry)
            if not is_folder(entry) or not is_key(entry.name):
                scanner.discard("stray", folder)
            elif meta := scanner.document(folder / META, partial(complete, folder)):
                if meta["source_type"] == "MODEL":
                    scanner.note("newer_mlflow", folder, "a model as a run's input")
                yield StoreRecord(kind, folder.name, folder, meta, run)


def models(scanner: Scanner, artifacts: Artifacts, experiment: StoreRecord) -> Iterator[StoreRecord]:
    def complete(folder: Path, document: Document) -> None:
        home = artifacts.home(folder / "artifacts", experiment.id, MODELS, folder.name, "artifacts")
        document.pin("model_id", folder.name)
        document.pin("experiment_id", experiment.id)
        document.need("name", is_text, f"recovered-{folder.name[:10]}")
        document.need("artifact_location", is_name, home.as_uri())
        document.need("creation_timestamp", is_whole, lambda: modified(folder))
        document.need("last_updated_timestamp", is_whole, document.fields["creation_timestamp"])
        document.need("status", one_of(0, 1, 2, 3), 2 if (folder / "artifacts" / "MLmodel").exists() else 1)
        document.allow("lifecycle_stage", one_of("active", "deleted"), "active")
        for key in ("model_type", "source_run_id", "status_message"):
            document.allow(key, optional(is_text))
        artifacts.repoint(document, "artifact_location", folder / "artifacts", home)

    for folder in _recorded_folders(scanner, experiment.folder / MODELS, META, "metrics", "params", "tags"):
        tags = scanner.values(folder / "tags")
        if meta := scanner.document(folder / META, partial(complete, folder), tags):
            scanner.note("newer_mlflow", folder, "a logged model")
            params, metrics = scanner.values(folder / "params"), scanner.files(folder / "metrics")
            yield StoreRecord("model", folder.name, folder, meta, experiment, tags, params, metrics, live=True)


def traces(scanner: Scanner, artifacts: Artifacts, experiment: StoreRecord) -> Iterator[StoreRecord]:
    """A trace's request metadata are its `params`."""

    def complete(folder: Path, document: Document) -> None:
        fields = document.fields
        if not document.problem and _is_new_trace(fields, folder.name):
            return
        # Anything less becomes a trace of the older form, which every MLflow reads.
        started, state, duration = (fields.get(key) for key in ("request_time", "state", "execution_duration_ms"))
        for key in sorted(set(fields) - _OLD_TRACE_FIELDS - {"request_metadata", "tags"}):
            del fields[key]
            document.problem = document.problem or f"MLflow cannot read the field {key}"
        document.pin("request_id", folder.name)
        document.pin("experiment_id", experiment.id)
        document.need("timestamp_ms", is_whole, lambda: milliseconds(started) or modified(folder))
        document.need("execution_time_ms", optional(is_whole), duration if is_whole(duration) else None)
        unknown = "TRACE_STATUS_UNSPECIFIED"
        document.need("status", one_of(unknown, *_TRACE_STATES), state if state in _TRACE_STATES else unknown)
        if document.broken:
            fields.pop("assessments", None)

    def relink(folder: Path, key: str, value: str) -> str:
        home = artifacts.home(folder / "artifacts", experiment.id, "traces", folder.name, "artifacts")
        stale = key == _TRACE_LOCATION and artifacts.is_stale(value, folder / "artifacts", home)
        return home.as_uri() if stale else value

    for folder in _recorded_folders(scanner, experiment.folder / "traces", _TRACE_INFO, "tags", "request_metadata"):
        tags = scanner.values(folder / "tags", partial(relink, folder))
        meta = scanner.document(folder / _TRACE_INFO, partial(complete, folder), tags)
        if meta is None:
            continue
        if "trace_id" in meta:
            scanner.note("newer_mlflow", folder, "a trace that MLflow 3 wrote")
        trace = StoreRecord(
            "trace", folder.name, folder, meta, experiment, tags, scanner.values(folder / "request_metadata")
        )
        yield trace
        yield from _assessments(scanner, trace)


def _is_new_trace(fields: dict[str, Any], trace_id: str) -> bool:
    location = fields.get("trace_location")
    return (
        fields.get("trace_id") == trace_id
        # A field that we do not know may be a later MLflow's; one that only resembles a known field is damage.
        and not any(key[:4] == known[:4] for key in set(fields) - _NEW_TRACE_FIELDS for known in _NEW_TRACE_FIELDS)
        and isinstance(location, dict)
        and location.get("type") == "MLFLOW_EXPERIMENT"
        and isinstance(location.get("mlflow_experiment"), dict)
        and "experiment_id" in location["mlflow_experiment"]
        and milliseconds(fields.get("request_time")) is not None
        and fields.get("state") in (*_TRACE_STATES, "STATE_UNSPECIFIED")
        and optional(is_whole)(fields.get("execution_duration_ms"))
    )


def _assessments(scanner: Scanner, trace: StoreRecord) -> Iterator[StoreRecord]:
    def complete(document: Document) -> None:
        fields = document.fields
        verdict = next((key for key in ("feedback", "expectation", "issue") if fields.get(key)), "feedback")
        needed = {"feedback": {"value", "error"}, "expectation": {"value", "serialized_value"}, "issue": {"issue_name"}}
        document.require(verdict, lambda value: is_text_map(value) and bool(needed[verdict] & set(value)))
        document.require("assessment_name", is_text)
        document.require("source", lambda source: is_text_map(source) and is_name(source.get("source_type")))
        for key in ("create_time", "last_update_time"):
            document.require(key, lambda time: milliseconds(time) is not None)

    for entry in scanner.entries(trace.folder / "assessments"):
        path = Path(entry)
        if path.suffix != ".yaml" or "." in path.stem or not path.is_file():
            scanner.discard("stray", path)
        elif meta := scanner.document(path, complete):
            yield StoreRecord("assessment", path.stem, path.parent, meta, trace)


def registry(scanner: Scanner, artifacts: Artifacts) -> Iterator[StoreRecord]:
    """A registered model's aliases are its `params`."""

    def complete(folder: Path, document: Document) -> None:
        document.pin("name", folder.name)
        _complete_times(folder, document)

    def complete_version(folder: Path, document: Document) -> None:
        document.pin("name", folder.parent.name)
        document.pin("version", int(folder.name.removeprefix("version-")), either_type=True)
        _complete_times(folder, document)
        document.need("current_stage", one_of(*_STAGES), "None")
        document.need("source", optional(is_text), "")
        document.need("status", one_of("READY", "PENDING_REGISTRATION", "FAILED_REGISTRATION"), "READY")
        for key in ("run_id", "run_link", "status_message", "storage_location", "user_id"):
            document.allow(key, optional(is_text))
        for key in ("source", "storage_location"):
            if document.fields.get(key) and (uri := artifacts.find(document.fields[key])):
                document.correct(key, uri, "moved_artifacts")

    for folder in _named_folders(scanner, scanner.root / MODELS):
        versions = [inner for inner in scanner.folders(folder) if inner.name.startswith("version-")]
        if not (versions or os.path.lexists(folder / META)):
            if (folder / "artifacts").is_dir():
                scanner.note("artifacts_only", folder)
            else:
                scanner.discard("stray", folder)
            continue
        tags = scanner.values(folder / "tags")
        meta = scanner.document(folder / META, partial(complete, folder), tags)
        if meta is None:
            continue
        model = StoreRecord(
            "registered_model", folder.name, folder, meta, None, tags, scanner.values(folder / "aliases")
        )
        yield model
        for inner in versions:
            if not inner.name.removeprefix("version-").isdecimal():
                scanner.discard("stray", inner)
                continue
            tags = scanner.values(inner / "tags")
            if meta := scanner.document(inner / META, partial(complete_version, inner), tags):
                yield StoreRecord("model_version", str(meta["version"]), inner, meta, model, tags)


def _complete_times(folder: Path, document: Document) -> None:
    document.need("creation_timestamp", is_whole, lambda: modified(folder))
    document.need("last_updated_timestamp", optional(is_whole), document.fields["creation_timestamp"])
    document.allow("description", optional(is_text))


def _recorded_folders(scanner: Scanner, parent: Path, *names: str) -> list[Path]:
    """The folders with a record in them. A database leaves folders here too, with only `artifacts`."""
    return [f for f in _named_folders(scanner, parent) if any(os.path.lexists(f / name) for name in names)]


def _named_folders(scanner: Scanner, parent: Path) -> Iterator[Path]:
    """The folders whose name can serve as an ID."""
    for folder in scanner.folders(parent):
        if folder.name.isprintable():
            yield folder
        else:
            scanner.discard("stray", folder)
