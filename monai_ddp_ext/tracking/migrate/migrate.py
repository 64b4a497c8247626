"""Copy a file store, damaged or not, into MLflow's SQLite database."""

import os
import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.redaction import redact_uri
from monai_ddp_ext.tracking.filestore.findings import StoreReport
from monai_ddp_ext.tracking.filestore.layout import Location, find_store, local_path
from monai_ddp_ext.tracking.filestore.progress import Progress
from monai_ddp_ext.tracking.filestore.scan import Scanner
from monai_ddp_ext.tracking.filestore.walk import walk
from monai_ddp_ext.tracking.migrate import database
from monai_ddp_ext.tracking.migrate.rows import Copier

_LIMITS = {
    "repeated_point": "Repeated points, stored once because MLflow's SQLite schema holds no duplicates",
    "infinity": "Infinite values, stored as the largest finite number (1.8e308) as MLflow does in SQLite",
    "dataset_name": "Points stored without their dataset name, for which MLflow's SQLite schema has no column",
    "huge_number": "Points left out because their step or timestamp does not fit SQLite's 64 bits",
    "model_point": "Points of logged models left out because another has the same run, step and timestamp",
    "relinked": "Artifact paths that led nowhere, now pointing at the files in the store",
    "lost_dataset": "Run inputs left out because their dataset is lost",
    "model_version": "Model versions left out because the database has another version with that name and number",
    "older_schema": "Logged models, outputs and assessments left out because only an MLflow 3 database holds them",
}


@dataclass
class MigrationReport(StoreReport):
    """The counts and `damage` are the store's. `added` counts what was new to the database, by kind.

    `remarks` say what the database could not hold as it was.
    """

    uri: str = ""
    added: dict[str, int] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(finding.is_unread for finding in self.damage)


def migrate_store(store: Location, to: Location, *, progress: Progress | None = None) -> MigrationReport:
    """Add what the database `to` (a path or `sqlite:///` URI) lacks of the file store, reading back every row.

    The store is read as repair would leave it, and is not changed. Artifacts stay in it, so it must be kept.
    The report is `ok` unless part of the store could not be read.

    Args:
        store: the path or `file:` URI of an `mlruns` folder.
        to: the database, which is created if it does not exist. It must be outside the store.
        progress: called often, with a phrase such as "run 12 of 40, 600,000 points".

    Raises:
        UsageError: `store` is not a file store, or `to` is some other file.
        DDPExtError: the database is locked, full or read-only. Calling again completes the migration.

    Example::

        mlflow.set_tracking_uri(migrate_store("mlruns", "mlflow.db").uri)
    """
    root, path = find_store(store), _target(to)
    if path.is_relative_to(root):
        raise UsageError(f"{path} is inside the store, which migration leaves alone. Try {root.parent / 'mlflow.db'}.")
    try:
        if not database.is_new(path):
            with database.connect(path):  # refuses any other file before a lock appears beside it
                pass
        with database.lock(path):
            if database.is_new(path):
                if progress:
                    progress("MLflow is creating the database")
                database.create(path)
            with database.connect(path) as target:
                return copy_store(root, path, target, progress)
    except (OSError, sqlite3.Error) as failure:
        raise DDPExtError(
            f"The migration to {path} stopped: {failure}. The store is unchanged. "
            "Once the database can be written, migrate again to add the rest."
        ) from failure


def _target(to: Location) -> Path:
    path = (database.sqlite_path(to.strip()) if isinstance(to, str) else None) or local_path(to)
    if path is None or not str(to).strip():
        raise UsageError(
            f"Cannot migrate to '{redact_uri(str(to))}'. Give a SQLite file, such as mlflow.db or sqlite:///mlflow.db."
        )
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Give a file, such as {path / 'mlflow.db'}.")
    return Path(os.path.realpath(path))


def copy_store(root: Path, path: Path, target: database.Database, progress: Progress | None = None) -> MigrationReport:
    """Adding is idempotent, so a migration that was killed is completed by the next."""
    report = MigrationReport(root, uri=database.sqlite_uri(path))
    scanner = Scanner(report, progress)
    copier = Copier(target, scanner)
    target.begin()
    for record in walk(scanner, current_paths=True):
        copier.copy(record)
        target.take_turns()
    target.add_experiment("Default", root, number=0)
    target.commit()
    # A sound store has these too: MLflow leaves the paths of a deleted experiment behind.
    copier.limits += Counter("relinked" for finding in report.damage if finding.kind == "moved_artifacts")
    report.damage = [finding for finding in report.damage if finding.kind != "moved_artifacts"]
    report.added = {"experiment": 0, "run": 0, "point": 0} | copier.added
    report.remarks = copier.remarks + [f"{_LIMITS[kind]}: {count:,}." for kind, count in copier.limits.items()]
    return report
