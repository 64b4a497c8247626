"""Turn a store's records into rows of MLflow's tables, merging them with what the database holds.

What is in the database stays as it is, because users rename, tag and delete there. The exception is a run that was
copied while it was unfinished or damaged: a later copy brings it up to date.
"""

import json
import uuid
from collections import Counter
from typing import Any

from monai_ddp_ext.tracking.filestore.extras import milliseconds
from monai_ddp_ext.tracking.filestore.layout import REPAIRED_TAG, local_path
from monai_ddp_ext.tracking.filestore.scan import Scanner, StoreRecord
from monai_ddp_ext.tracking.filestore.walk import STATUSES
from monai_ddp_ext.tracking.migrate.database import Database, Row
from monai_ddp_ext.tracking.migrate.point_rows import copy_points

_NEEDS = {"model": "logged_models", "output": "logged_models", "assessment": "assessments"}


class Copier:
    """`added` counts new rows by kind of record, and `limits` what the database cannot hold."""

    def __init__(self, database: Database, scanner: Scanner) -> None:
        self.added: Counter[str] = Counter()
        self.limits: Counter[str] = Counter()
        self.remarks: list[str] = []
        self._database, self._scanner = database, scanner
        self._experiment = 0
        self._datasets: dict[str, str] = {}

    def copy(self, record: StoreRecord) -> None:
        if _NEEDS.get(record.kind, "runs") not in self._database.tables:
            self.limits["older_schema"] += 1
        elif getattr(self, f"_copy_{record.kind}")(record):
            self.added[record.kind] += 1

    def _put_all(self, table: str, owner: Row, values: dict[str, str], overwrite: bool = False) -> None:
        for key, value in values.items():
            self._database.put(table, owner | {"key": key}, {"value": value}, overwrite)

    def _relink(self, table: str, key: Row, column: str, uri: str | None) -> None:
        """Follow a store that has moved since it was last migrated."""
        known = self._database.get(table, key, [column])
        if uri and known and known[column] != uri:
            old, new = local_path(known[column] or ""), local_path(uri)
            if old and new and not old.exists() and new.exists():
                self._database.put(table, key, {column: uri}, overwrite=True)

    def _copy_experiment(self, record: StoreRecord) -> bool:
        meta, database = record.meta, self._database
        self._experiment, name = self._place_experiment(record)
        self._datasets = {}
        key = {"experiment_id": self._experiment}
        columns = ("artifact_location", "lifecycle_stage", "creation_time", "last_update_time")
        new = database.put("experiments", key, {"name": name} | _pick(meta, *columns))
        known = database.get("experiments", key, ["name", "lifecycle_stage"]) or {}
        if known["name"] == f"recovered-{record.id}" and not database.get("experiments", {"name": name}, ["name"]):
            database.put("experiments", key, {"name": name}, overwrite=True)
        if (known["lifecycle_stage"], meta["lifecycle_stage"]) == ("deleted", "active"):
            self.remarks.append(f"Experiment '{name}' is deleted in the database. Restore it there to see its runs.")
        self._relink("experiments", key, "artifact_location", meta["artifact_location"])
        self._put_all("experiment_tags", key, _tags(record, new))
        return new

    def _place_experiment(self, record: StoreRecord) -> tuple[int, str]:
        """The experiment's ID and name in the database, where names are unique and IDs are numbers."""
        meta, database = record.meta, self._database
        name = meta["name"]
        number = int(record.id) if record.id.isdecimal() and int(record.id) < 2**62 else None
        holder = database.execute(
            "SELECT name, creation_time FROM experiments WHERE experiment_id = ?", [number]
        ).fetchone()
        if number is not None and holder:
            same_birth = holder[1] is not None and holder[1] == meta.get("creation_time")
            lost_name = f"recovered-{record.id}" in (name, holder[0])
            if holder[0] == name or (number != 0 and (lost_name or (same_birth and self._shares_runs(record, number)))):
                return number, name
        namesake = database.get("experiments", {"name": name}, ["experiment_id", "lifecycle_stage"])
        if namesake and namesake["lifecycle_stage"] != meta["lifecycle_stage"]:
            name = f"{name} ({record.id})"
            self.remarks.append(f"Experiment '{meta['name']}' is '{name}' in the database, where its name was taken.")
            namesake = database.get("experiments", {"name": name}, ["experiment_id"])
        elif namesake:
            self.remarks.append(f"Experiment {record.id} joins '{name}', experiment {namesake['experiment_id']}.")
        if namesake:
            return namesake["experiment_id"], name
        # MLflow cannot open a database in which 'Default' is any experiment but 0.
        if name == "Default" and not database.get("experiments", {"experiment_id": 0}, ["name"]):
            return 0, name
        if number is None or holder:
            number = database.free_experiment_id()
            self.remarks.append(f"Experiment '{name}' has the ID {number} in the database, not {record.id}.")
        return number, name

    def _shares_runs(self, record: StoreRecord, number: int) -> bool:
        """Whether the database's experiment is this one under another name."""
        runs = self._database.execute("SELECT run_uuid FROM runs WHERE experiment_id = ?", [number]).fetchall()
        return not runs or any((record.folder / run_id).is_dir() for (run_id,) in runs)

    def _copy_run(self, record: StoreRecord) -> bool:
        meta, database, key = record.meta, self._database, {"run_uuid": record.id}
        state = _pick(meta, "user_id", "start_time", "end_time") | {"status": STATUSES[meta.get("status", 1)]}
        name = {"name": meta.get("run_name") or record.tags.get("mlflow.runName") or str(meta.get("name") or "")}
        origin = {
            column: str(meta.get(column) or "") for column in ("source_name", "entry_point_name", "source_version")
        }
        rest = _pick(meta, "artifact_uri", "deleted_time") | {
            "source_type": "LOCAL",
            "lifecycle_stage": meta.get("lifecycle_stage", "active"),
            "experiment_id": self._experiment,
        }
        new = database.put("runs", key, state | name | origin | rest)
        if new and REPAIRED_TAG in record.tags:
            self._put_all("tags", key, {REPAIRED_TAG: record.tags[REPAIRED_TAG]})
        grew = False
        for metric in record.metrics:
            added, known = copy_points(database, record.id, metric, self._scanner.points(record, metric), self.limits)
            self.added["point"] += added
            grew = grew or added > 0
            if new and known:
                self.limits["repeated_point"] += known
        behind = not new and self._catch_up(record, state, name, grew)
        if not new:
            self._relink("runs", key, "artifact_uri", meta["artifact_uri"])
        self._put_all("params", key, record.params, overwrite=behind)
        for tag, value in _tags(record, False).items():
            database.put("tags", key | {"key": tag}, {"value": value}, overwrite=behind and tag != "mlflow.runName")
        return new

    def _catch_up(self, record: StoreRecord, state: Row, name: Row, grew: bool) -> bool:
        """Update a run if the store knows more about it than the database does. Returns whether it did."""
        database, key = self._database, {"run_uuid": record.id}
        known = database.get("runs", key, ["status", "end_time"]) or {}
        unfinished = known["status"] in ("RUNNING", "SCHEDULED")
        if REPAIRED_TAG in record.tags:
            return False
        if database.execute("DELETE FROM tags WHERE run_uuid = ? AND key = ?", (record.id, REPAIRED_TAG)).rowcount:
            state = state | name
        elif not (
            (unfinished and (grew or state["status"] != known["status"]))
            or (state["end_time"] or 0) > (known["end_time"] or 0)
        ):
            return False
        database.put("runs", key, state, overwrite=True)
        return True

    def _copy_dataset(self, record: StoreRecord) -> bool:
        meta = record.meta
        key = {"experiment_id": self._experiment} | _pick(meta, "name", "digest")
        values = {f"dataset_{name}": meta.get(name) for name in ("source_type", "source", "schema", "profile")}
        new = self._database.put("datasets", key, values | {"dataset_uuid": uuid.uuid4().hex})
        self._datasets[record.id] = (self._database.get("datasets", key, ["dataset_uuid"]) or {})["dataset_uuid"]
        return new

    def _copy_input(self, record: StoreRecord) -> bool:
        assert record.parent
        source, run_id = record.meta["source_id"], record.parent.id
        if record.meta["source_type"] == "MODEL":
            return self._link(record, "RUN_INPUT", run_id, "MODEL_INPUT", source)
        if source not in self._datasets:
            self.limits["lost_dataset"] += 1
            return False
        return self._link(record, "DATASET", self._datasets[source], "RUN", run_id)

    def _copy_output(self, record: StoreRecord) -> bool:
        assert record.parent
        return self._link(record, "RUN_OUTPUT", record.parent.id, "MODEL_OUTPUT", record.id)

    def _link(self, record: StoreRecord, *ends: str) -> bool:
        key = dict(zip(("source_type", "source_id", "destination_type", "destination_id"), ends, strict=True))
        link = {"input_uuid": uuid.uuid4().hex}
        new = self._database.put("inputs", key, link | {"step": record.meta.get("step") or 0})
        if new:
            for name, value in record.meta["tags"].items():
                self._database.put("input_tags", link | {"name": name}, {"value": str(value)})
        return new

    def _copy_model(self, record: StoreRecord) -> bool:
        meta, database = record.meta, self._database
        key, owner = {"model_id": record.id}, {"experiment_id": self._experiment}
        state = _pick(meta, "status", "status_message") | {"last_updated_timestamp_ms": meta["last_updated_timestamp"]}
        values = _pick(meta, "name", "artifact_location", "model_type", "source_run_id") | {
            "creation_timestamp_ms": meta["creation_timestamp"],
            "lifecycle_stage": meta.get("lifecycle_stage", "active"),
        }
        new = database.put("logged_models", key, owner | state | values)
        self._update_if_later("logged_models", key, state, "last_updated_timestamp_ms")
        self._relink("logged_models", key, "artifact_location", meta["artifact_location"])
        for kind, pairs in (("param", record.params), ("tag", _tags(record, new))):
            for name, value in pairs.items():
                database.put(f"logged_model_{kind}s", key | {f"{kind}_key": name}, owner | {f"{kind}_value": value})
        for metric in record.metrics:
            for block in self._scanner.points(record, metric):
                for line in block.decode().splitlines():
                    self._copy_model_point(key | {"metric_name": metric}, owner, *line.split())
        return new

    def _copy_model_point(self, key: Row, owner: Row, time: str, text: str, step: str, run: str, *dataset: str) -> None:
        if max(int(time), abs(int(step))) >= 2**63:
            self.limits["huge_number"] += 1
            return
        value = float(text)
        key = key | {"metric_timestamp_ms": int(time), "metric_step": int(step), "run_id": run}
        values: Row = {"metric_value": value if value == value else None}
        values |= zip(("dataset_name", "dataset_digest"), dataset or (None, None), strict=True)
        new = self._database.put("logged_model_metrics", key, owner | values)
        if not new and self._database.get("logged_model_metrics", key, list(values)) != values:
            self.limits["model_point"] += 1

    def _update_if_later(self, table: str, key: Row, values: Row, clock: str) -> bool:
        later = (values[clock] or 0) > ((self._database.get(table, key, [clock]) or {})[clock] or 0)
        if later:
            self._database.put(table, key, values, overwrite=True)
        return later

    def _copy_trace(self, record: StoreRecord) -> bool:
        meta, database, key = record.meta, self._database, {"request_id": record.id}
        tags, metadata = dict(record.tags), dict(record.params)
        values = _pick(meta, "client_request_id", "request_preview", "response_preview") | {
            "experiment_id": self._experiment,
            "timestamp_ms": _trace_time(record),
            "execution_time_ms": meta.get("execution_time_ms", meta.get("execution_duration_ms")),
            "status": meta.get("state") or meta["status"].replace("TRACE_STATUS", self._unspecified()),
        }
        if "trace_name" in database.columns("trace_info"):
            # This schema keeps the name, session and token counts in columns, and MLflow knows how to derive them.
            from mlflow.store.tracking.utils import trace_analytics

            values |= trace_analytics.analytics_columns_from_metadata(metadata)
            values["trace_name"] = tags.pop("mlflow.traceName", None)
            metadata = {k: v for k, v in metadata.items() if k not in trace_analytics.PROMOTED_TRACE_METADATA_KEYS}
        known = database.get("trace_info", key, ["status"])
        new = database.put("trace_info", key, values, overwrite=known == {"status": "IN_PROGRESS"})
        self._put_all("trace_tags", key, tags)
        location = "mlflow.artifactLocation"
        self._relink("trace_tags", key | {"key": location}, "value", tags.get(location))
        self._put_all("trace_request_metadata", key, metadata)
        return new

    def _unspecified(self) -> str:
        """MLflow 3 renamed TRACE_STATUS_UNSPECIFIED to STATE_UNSPECIFIED."""
        return "STATE" if "request_preview" in self._database.columns("trace_info") else "TRACE_STATUS"

    def _copy_assessment(self, record: StoreRecord) -> bool:
        assert record.parent
        meta = record.meta
        kind = next(key for key in ("feedback", "expectation", "issue") if meta.get(key))
        verdict = meta[kind]
        value = verdict if kind == "issue" else verdict.get("value")
        serialized = verdict.get("serialized_value")
        values = _pick(meta, "run_id", "span_id", "rationale", "overrides") | {
            "trace_id": record.parent.id,
            "experiment_id": self._experiment,
            "trace_timestamp_ms": _trace_time(record.parent),
            "name": meta["assessment_name"],
            "assessment_type": kind,
            "value": serialized["value"] if serialized else json.dumps(value, default=str),
            "error": _json(verdict.get("error")),
            "created_timestamp": milliseconds(meta["create_time"]),
            "last_updated_timestamp": milliseconds(meta["last_update_time"]),
            "valid": bool(meta.get("valid", True)),
            "assessment_metadata": _json(meta.get("metadata")),
            **_pick(meta["source"], "source_type", "source_id"),
        }
        if "aggregate_value" in self._database.columns("assessments"):
            from mlflow.store.tracking.utils import trace_analytics

            values["aggregate_value"], values["is_numeric_value"] = trace_analytics.assessment_aggregate(value)
        key = {"assessment_id": record.id}
        new = self._database.put("assessments", key, values)
        self._update_if_later("assessments", key, values, "last_updated_timestamp")
        return new

    def _copy_registered_model(self, record: StoreRecord) -> bool:
        key, values = {"name": record.id}, _registry_row(record.meta)
        new = self._database.put("registered_models", key, values)
        known = self._database.get("registered_models", key, ["creation_time"])
        same = known == {"creation_time": values["creation_time"]}
        later = same and self._update_if_later("registered_models", key, values, "last_updated_time")
        self._put_all("registered_model_tags", key, _tags(record, new), later)
        for alias, version in record.params.items():
            # A version number means something only within the model that gave it out.
            if same and version.strip().isdecimal():
                self._database.put("registered_model_aliases", key | {"alias": alias}, {"version": int(version)}, later)
        return new

    def _copy_model_version(self, record: StoreRecord) -> bool:
        meta, database = record.meta, self._database
        key = {"name": meta["name"], "version": int(record.id)}
        columns = ("user_id", "current_stage", "source", "storage_location", "run_id", "run_link", "status")
        values = _registry_row(meta) | _pick(meta, *columns, "status_message")
        new = database.put("model_versions", key, values)
        if database.get("model_versions", key, ["creation_time"]) != {"creation_time": values["creation_time"]}:
            self.limits["model_version"] += 1
            return False
        later = self._update_if_later("model_versions", key, values, "last_updated_time")
        for column in ("source", "storage_location"):
            self._relink("model_versions", key, column, values[column])
        self._put_all("model_version_tags", key, _tags(record, new), later)
        return new


def _pick(meta: dict[str, Any], *names: str) -> Row:
    return {name: meta.get(name) for name in names}


def _tags(record: StoreRecord, new: bool) -> dict[str, str]:
    """Damage in a later copy does not make the database's sound record a repaired one."""
    return {key: value for key, value in record.tags.items() if new or key != REPAIRED_TAG}


def _json(value: Any) -> str | None:
    return json.dumps(value, default=str) if value else None


def _trace_time(trace: StoreRecord) -> int | None:
    return trace.meta.get("timestamp_ms", milliseconds(trace.meta.get("request_time")))


def _registry_row(meta: dict[str, Any]) -> Row:
    times = {"creation_time": meta["creation_timestamp"], "last_updated_time": meta["last_updated_timestamp"]}
    return times | _pick(meta, "description")
