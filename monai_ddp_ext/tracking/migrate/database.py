"""MLflow's SQLite file: its name, its creation, and writes that are read back."""

import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.compat import mlflow as mlflow_compat
from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.tracking.filestore.layout import peek

BUSY_SECONDS = 20.0
# Others may be logging to the database, and MLflow gives up on a locked one after 20 s.
TURN_SECONDS = 3.0
_PAUSE_SECONDS = 0.12  # longer than SQLite's longest wait between two tries for a lock
_PREFIX = "sqlite:///"
_TABLES = {"alembic_version", "experiments", "runs", "metrics", "latest_metrics", "params", "tags"}
_CACHE_KIB = 64 * 1024
Row = dict[str, Any]


def sqlite_uri(path: Path) -> str:
    name = path.as_posix()
    return _PREFIX + (name.replace("%", "%25").replace("?", "%3F") if mlflow_compat.unquotes_database_paths() else name)


def sqlite_path(uri: str) -> Path | None:
    """The file that a `sqlite:///` URI names, or None for any other URI."""
    name = uri[len(_PREFIX) :].partition("?")[0]
    if not uri.lower().startswith(_PREFIX) or name in ("", ":memory:") or name.startswith("file:"):
        return None
    return Path(os.path.abspath(unquote(name) if "%" in name and mlflow_compat.unquotes_database_paths() else name))


def lock(path: Path, timeout: float = -1) -> FileLock:
    """Held to create or migrate into the database."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path}.lock", timeout=timeout)


def is_new(path: Path) -> bool:
    """Whether there is no file, an empty one, or a database of one page, which has no tables."""
    if not path.is_file():
        return not path.exists()
    size = path.stat().st_size
    # Closing a file drops this process's SQLite locks on it, so only one that is too small to be MLflow's is opened.
    return size == 0 or (size <= 4096 and peek(path).startswith(b"SQLite format 3\0") and not _journals(path))


def _journals(path: Path) -> list[str]:
    return [name for name in (f"{path}-journal", f"{path}-wal") if os.path.exists(name)]


def create(path: Path) -> None:
    """Have MLflow write its schema. The file appears whole or not at all. Call it under the lock."""
    for journal in _journals(path):
        raise DDPExtError(f"{journal} is left from an earlier database, and would corrupt a new one. Move it away.")
    with replacing(path) as partial:
        partial.touch()
        done = subprocess.run(
            [sys.executable, "-m", f"{__package__}.schema", str(partial)],
            env={**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "Error" in line.partition(":")[0]]
            cause = errors[-1] if errors else f"exit status {done.returncode}"
            raise DDPExtError(f"MLflow could not create {path}: {cause}.{mlflow_compat.database_remedy()}")
        if not is_new(path):
            raise DDPExtError(f"Another program created {path} just now. Try again.")


@contextmanager
def connect(path: Path, busy_seconds: float | None = None) -> Iterator["Database"]:
    """Open an MLflow database. What is not committed at the end is rolled back."""
    with closing(sqlite3.connect(path, timeout=busy_seconds or BUSY_SECONDS, isolation_level=None)) as connection:
        tables: set[str] = set()
        try:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            pass
        if not tables >= _TABLES:
            raise UsageError(f"{path} is not an MLflow database, and was left as it is. Give another file name.")
        connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        yield Database(connection, tables)


class Database:
    """Rows go in as dicts. Columns that this MLflow's schema lacks are left out."""

    def __init__(self, connection: sqlite3.Connection, tables: set[str]) -> None:
        self.execute = connection.execute
        self.tables = tables
        self._connection = connection
        self._began = 0.0
        self._columns: dict[str, set[str]] = {}

    def begin(self) -> None:
        self.execute("BEGIN IMMEDIATE")
        self._began = time.monotonic()

    def take_turns(self) -> None:
        """Commit a transaction that has gone on for long, and let others in."""
        if time.monotonic() - self._began > TURN_SECONDS:
            self.commit()
            time.sleep(_PAUSE_SECONDS)
            self.begin()

    def commit(self) -> None:
        self._connection.commit()

    def columns(self, table: str) -> set[str]:
        if table not in self._columns:
            self._columns[table] = {column[1] for column in self.execute(f"PRAGMA table_info({table})")}
        return self._columns[table]

    def get(self, table: str, key: Row, columns: Sequence[str]) -> Row | None:
        where, values = self._where(table, key)
        found = self.execute(f"SELECT {_names(columns)} FROM {table} WHERE {where}", values).fetchone()
        return found and dict(zip(columns, found, strict=True))

    def put(self, table: str, key: Row, values: Row, overwrite: bool = False) -> bool:
        """Add a row unless one with this key exists, and read it back. Returns whether it was new."""
        row = {name: value for name, value in (key | values).items() if name in self.columns(table)}
        where, known = self._where(table, key)
        new = self.get(table, key, list(key)) is None
        if new:
            self.execute(f"INSERT INTO {table} ({_names(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])
        elif overwrite:
            changes = ", ".join(f'"{name}" = ?' for name in row)
            self.execute(f"UPDATE {table} SET {changes} WHERE {where}", [*row.values(), *known])
        if (new or overwrite) and self.get(table, key, list(row)) != row:
            raise DDPExtError(f"The database did not return what was written to '{table}' for {key}.")
        return new

    def _where(self, table: str, key: Row) -> tuple[str, list[Any]]:
        if "workspace" in self.columns(table):
            key = key | {"workspace": "default"}
        return " AND ".join(f'"{name}" = ?' for name in key), list(key.values())

    def add_experiment(self, name: str, artifacts: Path, number: int | None = None) -> None:
        """Create an empty experiment, unless it exists. MLflow would put its artifacts in the working folder."""
        if not self.get("experiments", {"name": name}, ["name"]):
            number = self.free_experiment_id() if number is None else number
            now = int(time.time() * 1000)
            times = {"creation_time": now, "last_update_time": now}
            values = {"name": name, "artifact_location": (artifacts / str(number)).as_uri(), **times}
            self.put("experiments", {"experiment_id": number}, values | {"lifecycle_stage": "active"})

    def free_experiment_id(self) -> int:
        return self.execute("SELECT coalesce(max(experiment_id), 0) + 1 FROM experiments").fetchone()[0]

    @property
    def stamp(self) -> int:
        """A number in the file's header that MLflow does not use."""
        return self.execute("PRAGMA user_version").fetchone()[0]

    @stamp.setter
    def stamp(self, number: int) -> None:
        self.execute(f"PRAGMA user_version = {number:d}")


def _names(columns: Sequence[str] | Row) -> str:
    return ", ".join(f'"{name}"' for name in columns)
