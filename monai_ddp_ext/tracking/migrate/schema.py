"""Run as `python -m` with a file name: MLflow creates its tables there.

It has a process to itself because the import takes over 200 MB and MLflow's schema tool reconfigures logging.
"""

import sqlite3
import sys
from contextlib import closing

from monai_ddp_ext.compat import mlflow as mlflow_compat


def create(path: str) -> None:
    mlflow_compat.SCHEMA.require()
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables

    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA journal_mode = MEMORY")
        _initialize_tables(
            sqlalchemy.create_engine("sqlite://", creator=lambda: connection, poolclass=sqlalchemy.pool.StaticPool)
        )


if __name__ == "__main__":
    create(sys.argv[1])
