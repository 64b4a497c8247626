"""MONAI 1.3 and later."""

import inspect
from functools import cache

from monai_ddp_ext.compat.installed import version
from monai_ddp_ext.compat.private import PrivateNames

# What `--tracking mlflow` adds to a config. 1.3.0 has `execute_config` in place of `save_execute_config`.
TRACKING_KEYS = (
    *("output_dir", "tracking_uri", "experiment_name", "run_name", "is_not_rank0"),
    *("save_execute_config", "execute_config"),
)

_MLFLOW = "monai.handlers:MLFlowHandler"

MLFLOW_HANDLER = PrivateNames(
    "monai",
    "monai_ddp_ext's MLFlowHandler",
    *(f"{_MLFLOW}.{name}" for name in ("_default_iteration_log", "_log_metrics", "_parse_artifacts")),
)
DATASET_LOG = PrivateNames(
    "monai",
    "Logging datasets to MLflow",
    *(f"{_MLFLOW}.{name}" for name in ("_default_dataset_log", "_log_dataset", "_get_pandas_dataset_info")),
)
SAVER = PrivateNames(
    "monai",
    "Keeping the best model through a restart",
    *("_key_metric_checkpoint", "_interval_checkpoint", "_final_checkpoint"),
)
EARLY_STOPPING = PrivateNames("monai", "Resuming a training with early stopping", "_handler")
METRIC = PrivateNames("monai", "Validating with fewer cases than workers", "_buffers", "_synced", "_synced_tensors")
SMART_CACHE = PrivateNames(
    "monai", "Resuming a SmartCacheDataset's replacements", "_start_pos", "_cache", "_fill_cache", "_compute_data_idx"
)
CACHE = PrivateNames(
    "monai", "Caching only what fits in RAM", "_fill_cache", "_load_cache_item", "_replace_cache_thread"
)
SMART_REPLACEMENTS = PrivateNames("monai", "Caching only what fits in RAM", "_replacements", "_replace_data_idx")
TRAINER = PrivateNames("monai", "Training a bundle on several workers", "monai.engines:SupervisedTrainer._iteration")
ALGO = PrivateNames(
    "monai",
    "Supervising Auto3DSeg",
    "monai.apps.auto3dseg:BundleAlgo._create_cmd",
    "monai.apps.auto3dseg:BundleAlgo._run_cmd",
)


@cache
def callable_mode() -> str:
    """The `_mode_` with which a config's component becomes a function."""
    return "callable" if version("monai") >= (1, 3, 1) or not any(version("monai")) else "partial"


def refuses_file_stores() -> bool:
    """MONAI's MLflow handler refuses them from 1.6.1. We migrate from 1.6.0, so that all of 1.6 behaves alike."""
    return version("monai") >= (1, 6)


def prefers_sqlite(mlflow_handler: type) -> bool:
    """From 1.6.1 the handler's default store is SQLite, and MLFLOW_TRACKING_URI overrides its argument."""
    return "artifact_location" in inspect.signature(mlflow_handler).parameters
