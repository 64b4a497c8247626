"""MLflow 2.15 and later, and the SQLAlchemy under it."""

import os
from functools import cache

from monai_ddp_ext.compat import monai
from monai_ddp_ext.compat.installed import version
from monai_ddp_ext.compat.private import PrivateNames
from monai_ddp_ext.compat.system import IS_WINDOWS

SCHEMA = PrivateNames("mlflow", "Creating an MLflow database", "mlflow.store.db.utils:_initialize_tables")
RUN_LINKS = PrivateNames(
    "mlflow", "Hiding passwords in MLflow's links", "mlflow.tracking._tracking_service.client:TrackingServiceClient"
)
DATASET_LOG = PrivateNames("mlflow", "Logging datasets to MLflow", "mlflow.data.dataset:Dataset._to_mlflow_entity")


def refuses_file_stores() -> bool:
    """MLFLOW_ALLOW_FILE_STORE overrides MLflow's refusal, but not that of MONAI's handler."""
    allowed = os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
    return monai.refuses_file_stores() or (version("mlflow") >= (3, 13) and not allowed)


def reads_mlflow_3_records() -> bool:
    return version("mlflow") >= (3,)


@cache
def allows_colons_in_keys() -> bool:
    return not IS_WINDOWS and not (2,) <= version("mlflow") < (2, 16)


def unquotes_database_paths() -> bool:
    return version("sqlalchemy") >= (2, 1)


def database_remedy() -> str:
    """What to do if this MLflow cannot create a database, where the versions explain it."""
    clash = version("mlflow") < (3,) and version("sqlalchemy") >= (2, 1)
    return " MLflow 2 needs an older SQLAlchemy: pip install 'sqlalchemy<2.1'." if clash else ""
