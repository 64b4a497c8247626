"""Get the tracking store ready, once, before a training."""

import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from monai_ddp_ext.compat import mlflow as mlflow_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.tracking import credentials
from monai_ddp_ext.tracking.filestore.check import check_store
from monai_ddp_ext.tracking.filestore.findings import Finding, StoreReport, counted, sorts_of
from monai_ddp_ext.tracking.filestore.layout import is_store, local_path
from monai_ddp_ext.tracking.filestore.progress import throttled
from monai_ddp_ext.tracking.migrate import database
from monai_ddp_ext.tracking.migrate.migrate import copy_store
from monai_ddp_ext.tracking.repair.repair import repair_store

if TYPE_CHECKING:
    from monai_ddp_ext.options import StorePolicy

logger = logging.getLogger(__name__)

LOCK_SECONDS = 600.0
BUSY_SECONDS = 5.0
_PROGRESS_SECONDS = 10.0


def prepare_store(uri: str, policy: "StorePolicy" = "repair", experiment: str | None = None) -> str:
    """Return the URI to log to. Several processes may call this at once.

    A file store is repaired. Where MLflow or MONAI refuses file stores, its history is copied into a database
    beside it, whose URI is returned. A new SQLite file gets its schema. Trouble is logged and never raised.

    Args:
        uri: a path or any tracking URI.
        policy: "check" refuses a damaged store instead of repairing it; "off" touches nothing.
        experiment: created in a SQLite database if it is not there, with its artifacts beside the database.
            Give it when the training's own code creates the experiment: MLflow would use the working folder.

    Raises:
        UsageError: the policy is "check" and the store is damaged, or `uri` has a password but no scheme.
    """
    if policy not in ("repair", "check", "off"):
        raise UsageError(f"The store policy cannot be '{policy}'. Use repair, check or off.")
    credentials.protect(str(uri))
    if policy == "off" or not str(uri).strip():
        return uri
    folder = local_path(uri)
    if folder is None:
        if path := database.sqlite_path(uri.strip()):
            with _tolerated(f"prepare the MLflow database {path}"), ExitStack() as held:
                if database.is_new(path):
                    held.enter_context(database.lock(path, LOCK_SECONDS))
                _prepare_database(path, path.with_name("mlruns"), experiment)
        return uri
    folder = Path(os.path.abspath(folder))
    if policy == "check":
        _refuse_damage(folder)
    if not mlflow_compat.refuses_file_stores():
        if policy == "repair":
            repair_and_log(folder)
        return uri
    path = folder.parent / ("mlflow.db" if folder.name == "mlruns" else f"{folder.name}.db")
    logger.info("This MLflow or MONAI refuses file stores, so runs are logged to %s", database.sqlite_uri(path))
    with _tolerated(f"prepare the MLflow database {path}"), database.lock(path, LOCK_SECONDS):
        _migrate(folder, path, repair=policy == "repair")
        _prepare_database(path, folder, experiment)
    return database.sqlite_uri(path)


@contextmanager
def _tolerated(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        logger.warning(
            "Could not %s: %s. Training goes on, and the next one tries again.", task, str(failure).rstrip(".")
        )


def _has_history(folder: Path) -> bool:
    if folder.is_symlink() and not folder.exists():
        raise FileNotFoundError(f"it is a link to {os.path.realpath(folder)}, which is not there")
    return folder.is_dir() and is_store(folder)


def _refuse_damage(folder: Path) -> None:
    try:
        report = check_store(folder) if _has_history(folder) else None
    except OSError as failure:
        raise UsageError(f"The MLflow store {folder} cannot be read: {failure}.") from failure
    if report and not report.ok:
        raise UsageError(
            f"The MLflow store {folder} is damaged:\n{_listed(report.damage)}\n"
            f'Run: monai-ddp mlflow repair "{folder}", or set the store policy to repair.'
        )


def repair_and_log(folder: Path) -> None:
    """Repair the file store at `folder`, if there is one. The outcome is logged, and nothing is raised."""
    with _tolerated(f"repair the MLflow store {folder}"):
        if not _has_history(folder):
            return
        report = repair_store(folder)
        if report.repaired:
            message = "Repaired the MLflow store %s; the originals are in %s:\n%s"
            logger.warning(message, folder, report.quarantine, _listed(report.repaired))
        if report.left:
            logger.warning("Could not repair all of the MLflow store %s:\n%s", folder, _listed(report.left))
        _warn_if_too_new(report)


def _warn_if_too_new(report: StoreReport) -> None:
    newer = [note for note in report.notes if note.kind == "newer_mlflow"]
    if newer and not mlflow_compat.reads_mlflow_3_records():
        logger.warning("This MLflow cannot list all of %s; upgrade it:\n%s", report.store, _listed(newer))


def _migrate(folder: Path, path: Path, repair: bool) -> None:
    has_history = False
    with _tolerated(f"read the MLflow store {folder}"):
        has_history = _has_history(folder)
    if not has_history or _is_migrated(folder, path):
        return
    if repair:
        repair_and_log(folder)
    logger.info("Copying the MLflow history in %s to %s", folder, path)
    if database.is_new(path):
        database.create(path)
    stamp = _fingerprint(folder)
    progress = throttled(lambda phrase: logger.info("Copying: %s", phrase), _PROGRESS_SECONDS, _PROGRESS_SECONDS)
    with database.connect(path, BUSY_SECONDS) as target:
        report = copy_store(Path(os.path.realpath(folder)), path, target, progress)
        if report.ok:
            target.stamp = stamp
    runs, points = counted(report.added["run"], "run"), counted(report.added["point"], "point")
    logger.info("Copied %s and %s to %s. Artifacts stay in %s, so keep that folder.", runs, points, path, folder)
    for remark in report.remarks:
        logger.warning("%s", remark)
    if missed := [f for f in report.damage + report.notes if f.is_unread or f.kind == "nested_store"]:
        logger.warning("Part of the MLflow store %s was not copied:\n%s", folder, _listed(missed))


def _is_migrated(folder: Path, path: Path) -> bool:
    if database.is_new(path):
        return False
    with database.connect(path, BUSY_SECONDS) as target:
        return target.stamp == _fingerprint(folder)


def _fingerprint(folder: Path) -> int:
    """A positive 31-bit number that changes with the store's place and records, but not with its artifacts."""
    total = 0
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        inner = Path(parent).relative_to(folder).parts
        linked = os.path.islink(parent) and os.path.realpath(parent)
        if linked and linked in seen:
            folders.clear()
            continue
        seen.add(linked)
        if "artifacts" in folders and not {"metrics", "params", "tags"}.intersection(inner):
            folders.remove("artifacts")
        folders.sort()
        for name in sorted(names):
            with suppress(OSError):
                status = os.stat(path := os.path.join(parent, name))
                total = zlib.crc32(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}"), total)
    return total % (2**31 - 1) + 1


def _prepare_database(path: Path, artifacts: Path, experiment: str | None) -> None:
    """Workers that open a new database at the same time race on its schema."""
    if database.is_new(path):
        logger.info("Creating the MLflow database %s", path)
        database.create(path)
    with database.connect(path, BUSY_SECONDS) as target:
        has_default = target.get("experiments", {"experiment_id": 0}, ["name"])
        if not has_default or (experiment and not target.get("experiments", {"name": experiment}, ["name"])):
            target.begin()
            target.add_experiment("Default", artifacts, number=0)
            if experiment:
                target.add_experiment(experiment, artifacts)
            target.commit()


def _listed(findings: Sequence[Finding]) -> str:
    return "\n".join(f"  {line}" for shown, rest in sorts_of(findings) for line in (*shown, rest) if line)
