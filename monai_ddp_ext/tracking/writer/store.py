"""Name a store, and make it usable at the moment of logging, reading no old run unless it has to."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.compat import mlflow as mlflow_compat
from monai_ddp_ext.tracking import credentials
from monai_ddp_ext.tracking.filestore import layout
from monai_ddp_ext.tracking.migrate import database
from monai_ddp_ext.variables import STORE_POLICY

_moved: dict[str, str] = {}  # refused file stores, and the databases that this process has moved them to


def store_path(uri: str) -> Path | None:
    """The folder or database file of a store on this machine."""
    return None if uri.partition(":")[0] == "databricks" else database.sqlite_path(uri) or layout.local_path(uri)


def absolute(uri: str) -> str:
    """One spelling for a store, which still holds in another working folder."""
    credentials.protect(uri)
    path = store_path(uri)
    if path is None:
        return uri
    if database.sqlite_path(uri):
        return database.sqlite_uri(path) + "".join(uri.partition("?")[1:])
    return Path(os.path.abspath(path)).as_uri()


def usable_uri(uri: str, repair: bool = False, policy: str | None = None) -> str:
    """The URI to log to. A new database gets its schema, and a refused file store moves into one.

    Any other file store is repaired only on request: a new run needs none of the old ones. No file store is touched
    where the user has ruled that out: by `policy`, which in a worker comes from its environment.
    """
    from monai_ddp_ext.tracking.prepare import prepare_store

    if store_path(uri) is None:
        return uri
    if path := database.sqlite_path(_moved.get(uri, uri)):
        return prepare_store(uri) if database.is_new(path) else _moved.get(uri, uri)
    if (policy or os.environ.get(STORE_POLICY, "repair")) != "repair":
        return uri
    if mlflow_compat.refuses_file_stores():
        _moved[uri] = prepare_store(uri)
        return _moved[uri]
    return prepare_store(uri) if repair else uri


def remove_cut_params(uri: str, run_id: str, params: Mapping[str, str]) -> None:
    """A full disk or a kill leaves a file store with the start of a value, and MLflow then refuses the whole one."""
    store = layout.local_path(uri)
    for run in store.glob(f"*/{run_id}") if store and params else ():
        for key, value in params.items():
            with suppress(OSError, ValueError):
                if value.encode().startswith((path := run / "params" / key).read_bytes()):
                    path.unlink()


def add_experiment(uri: str, name: str) -> None:
    """In SQLite, make the experiment with its artifacts beside the database. MLflow would use the working folder."""
    from monai_ddp_ext.tracking.prepare import prepare_store

    if database.sqlite_path(_moved.get(uri, uri)):
        prepare_store(uri, experiment=name)
