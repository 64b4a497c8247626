"""The demo's MLflow store: an old run with a torn line before the training, and all the curves after it."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OLD_RUN = "made_up_history"


@dataclass(frozen=True)
class Run:
    name: str
    status: str
    tags: dict[str, str]
    curves: dict[str, list[tuple[int, float]]]


def write_damaged_store(store: Path, experiment: str) -> Path:
    """Log a run with MLflow's client, and end a metric in a bare timestamp, as a full disk does. Returns that file."""
    client = _client(store.as_uri())
    experiment_id = client.create_experiment(experiment)
    run_id = client.create_run(experiment_id, run_name=OLD_RUN).info.run_id
    for epoch in range(1, 6):
        client.log_metric(run_id, "train_mean_dice", epoch / 10, step=epoch)
    client.set_terminated(run_id)
    metric: Path = store / experiment_id / run_id / "metrics" / "train_mean_dice"
    with metric.open("a") as file:
        file.write(str(int(time.time() * 1000)))
    return metric


def store_uri(folder: Path) -> str:
    """Where the training in `folder` logged: the file store, or the database that it moved to."""
    database = folder / "mlflow.db"
    return f"sqlite:///{database}" if database.exists() else (folder / "mlruns").as_uri()


def read_runs(uri: str) -> list[Run]:
    """Every run, oldest first, as MLflow's own client reads it."""
    client = _client(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return [
        Run(
            run.info.run_name,
            run.info.status,
            run.data.tags,
            {
                key: sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))
                for key in run.data.metrics
            },
        )
        for run in client.search_runs(experiments, order_by=["start_time ASC"])
    ]


def _client(uri: str) -> Any:
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    from mlflow import MlflowClient

    return MlflowClient(uri)
