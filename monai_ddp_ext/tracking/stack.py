"""What the installed MLflow, MONAI and SQLAlchemy do, told from their versions, since importing them takes seconds."""

import os
import re
from importlib import metadata


def version(*distributions: str) -> tuple[int, ...]:
    """Major and minor version of the first of these that is installed, or () if none is."""
    for name in distributions:
        try:
            return tuple(map(int, re.findall(r"\d+", metadata.version(name))[:2]))
        except metadata.PackageNotFoundError:
            continue
    return ()


def mlflow_version() -> tuple[int, ...]:
    return version("mlflow", "mlflow-skinny")


def refuses_file_stores() -> bool:
    """MLflow can be told to allow them. MONAI's handler cannot."""
    allowed = os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
    return version("monai", "monai-weekly") >= (1, 6) or (mlflow_version() >= (3, 13) and not allowed)


def unquotes_database_paths() -> bool:
    return version("sqlalchemy") >= (2, 1)
