"""What the store tools assume of MLflow's private parts, on both stacks."""

import subprocess
import sys
from pathlib import Path


def assumptions(folder):
    import hashlib
    import os
    import sqlite3

    import mlflow
    from mlflow.store.tracking.file_store import FileStore
    from mlflow.utils.validation import _EXPERIMENT_ID_REGEX, _RUN_ID_REGEX, _validate_metric_name

    from monai_ddp_ext.compat.installed import version
    from monai_ddp_ext.compat.mlflow import allows_colons_in_keys, refuses_file_stores
    from monai_ddp_ext.tracking.filestore import layout, walk
    from monai_ddp_ext.tracking.migrate import schema

    assert mlflow.__version__.startswith("{}.{}.".format(*version("mlflow")))
    try:
        FileStore(str(folder / "refused"))
    except mlflow.MlflowException:
        assert refuses_file_stores()
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"

    assert _EXPERIMENT_ID_REGEX.pattern == f"^{layout.EXPERIMENT_ID.pattern}$"
    assert _RUN_ID_REGEX.pattern == f"^{layout.RUN_ID.pattern}$"
    assert set(FileStore.RESERVED_EXPERIMENT_FOLDERS) <= set(layout.EXPERIMENT_FOLDERS)
    assert {number: mlflow.entities.RunStatus.to_string(number) for number in range(1, 6)} == walk.STATUSES
    for key in (
        "a/b",
        "a b:c-d.e" if allows_colons_in_keys() else "a b-c.d",
        "größe",
        ".x",
        "..x",
        "a~",
        "a (1)",
        "a,b",
        "a+b",
        "a\tb",
    ):
        try:
            _validate_metric_name(key)
        except mlflow.MlflowException:
            assert not layout.is_key(key), key
        else:
            assert layout.is_key(key), key

    input_id = getattr(FileStore, "_get_dataset_input_id", None) or FileStore._get_input_id
    assert input_id("dataset", "run") == hashlib.md5(b"datasetrun").hexdigest()

    # Repair's temporary names at the top of a store must stay invisible.
    store = FileStore(str(folder / "mlruns"))
    (folder / "mlruns" / ".monai-ddp-0-1.trash").mkdir()
    (folder / "mlruns" / ".monai-ddp-0-2.trash").touch()
    assert [experiment.name for experiment in store.search_experiments()] == ["Default"]

    schema.create(str(folder / "new.db"))  # through MLflow's `_initialize_tables`
    columns = [row[1] for row in sqlite3.connect(folder / "new.db").execute("PRAGMA table_info(trace_info)")]
    assert "request_id" in columns
    if "trace_name" in columns:
        from mlflow.store.tracking.utils import trace_analytics

        assert trace_analytics.analytics_columns_from_metadata({"mlflow.trace.session": "s"})["session_id"] == "s"
        assert "mlflow.trace.session" in trace_analytics.PROMOTED_TRACE_METADATA_KEYS
        assert trace_analytics.assessment_aggregate(0.5) == (0.5, True)


def test_assumptions_hold(stack_env, tmp_path):
    done = subprocess.run([sys.executable, __file__, tmp_path], env=stack_env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    assumptions(Path(sys.argv[1]))
