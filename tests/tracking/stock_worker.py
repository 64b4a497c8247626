"""A process with one stack's real MLflow. Each line in names a function and its arguments; each line out answers."""

import json
import logging
import os
import sys
import warnings
from pathlib import Path


def client_of(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri, registry_uri=uri)


def is_newest():
    import mlflow

    return not mlflow.__version__.startswith("2.")


def write(uri, scratch):
    """Everything ordinary that a store can hold."""
    import mlflow
    from mlflow.entities import Dataset, DatasetInput, InputTag, Metric

    client = client_of(uri)
    notes = Path(scratch, "notes.txt")
    notes.write_text("kept")
    experiment = client.create_experiment("milz (größe)", tags={"site": "Zürich"})
    runs = [client.create_run(experiment, run_name=name).info.run_id for name in ("first", "open", "dropped")]
    first, _, dropped = runs
    for run in runs:
        for step in range(6):
            client.log_metric(run, "loss", 1 / (step + 3), step=step)
            client.log_metric(run, "val/dice: left lobe", step / 7, step=step)
        client.log_param(run, "lr", 1e-4)
        client.log_artifact(run, str(notes))
    for step, value in enumerate([float("nan"), float("inf"), float("-inf"), -0.0, 1e-300, 1e22, 3]):
        client.log_metric(first, "odd", value, step=step - 2)
    for timestamp, key in ((0, "zero"), (1_700_000_000, "seconds"), (1_700_000_123_456_789_012, "nanoseconds")):
        client.log_metric(first, f"clock/{key}", 0.5, timestamp=timestamp or 1, step=10**14)
    client.log_param(first, "empty", "")
    client.log_param(first, "net/.hidden", "two\nlines \N{SNOWMAN}")
    client.set_tag(first, "mlflow.log-model.history", "[]")
    dataset = Dataset("cases", "1a2b3c4d", "local", '{"uri": "/data"}', profile='{"rows": 3}')
    client.log_inputs(first, [DatasetInput(dataset, [InputTag("mlflow.data.context", "train")])])
    client.set_terminated(first)
    client.delete_run(dropped)

    gone = client.create_experiment("gone")
    client.log_artifact(client.create_run(gone, run_name="buried").info.run_id, str(notes))
    client.delete_experiment(gone)
    client.create_experiment("elsewhere", artifact_location=str(Path(scratch, "not yet made")))

    client.create_registered_model("unet", tags={"organ": "spleen"}, description="small")
    client.create_model_version("unet", client.get_run(first).info.artifact_uri, first, tags={"fold": "0"})
    client.set_registered_model_alias("unet", "best", "1")

    mlflow.set_tracking_uri(uri)
    mlflow.set_experiment(experiment_id=experiment)
    with mlflow.start_span("predict") as span:
        span.set_inputs({"case": 1})
    if is_newest():
        from mlflow.entities import LoggedModelInput, LoggedModelOutput

        mlflow.flush_trace_async_logging()
        mlflow.log_feedback(trace_id=span.trace_id, name="good", value=0.5, rationale="looks right")
        mlflow.log_expectation(trace_id=span.trace_id, name="wanted", value={"labels": 2})
        model = client.create_logged_model(experiment, "net", first, tags={"a": "b"}, params={"depth": "4"}).model_id
        client.log_model_artifact(model, str(notes))
        client.finalize_logged_model(model, "READY")
        point = Metric("test", 0.9, 1_700_000_000_000, 0, model_id=model, dataset_name="cases", dataset_digest="1a2b")
        client.log_batch(first, [point])
        client.log_outputs(first, [LoggedModelOutput(model, 5)])
        client.log_inputs(runs[1], models=[LoggedModelInput(model)])


def files_at(uri):
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return sorted(entry.path for entry in get_artifact_repository(uri).list_artifacts())


def read(uri):
    """All that the client shows. Values are text, so that NaN equals NaN."""
    from mlflow.entities import ViewType

    client = client_of(uri)
    seen = {"experiments": {}, "runs": {}, "traces": {}, "models": {}, "registry": {}}
    for experiment in client.search_experiments(ViewType.ALL):
        number = experiment.experiment_id
        experiment.to_proto()
        seen["experiments"][number] = [experiment.name, experiment.lifecycle_stage, experiment.tags]
        for listed in client.search_runs([number], run_view_type=ViewType.ALL):
            assert listed.info.run_id not in seen["runs"], "a run is listed twice"
            seen["runs"][listed.info.run_id] = read_run(client, listed.info.run_id)
        for trace in client._tracking_client.store.search_traces([number])[0]:
            opinions = [[a.name, a.value, a.create_time_ms] for a in getattr(trace, "assessments", [])]
            tags = dict(trace.tags)
            files = files_at(tags.pop("mlflow.artifactLocation")) if "mlflow.artifactLocation" in tags else []
            seen["traces"][trace.request_id] = [trace.timestamp_ms, tags, files, sorted(opinions)]
        for model in client.search_logged_models([number]) if is_newest() else ():
            points = [[point.key, point.value, point.dataset_name] for point in model.metrics or ()]
            files = files_at(model.artifact_location)
            seen["models"][model.model_id] = [model.name, model.status, model.params, model.tags, points, files]
    for model in client.search_registered_models():
        versions = [
            [int(version.version), version.run_id, version.tags, files_at(version.source) if version.source else []]
            for version in client.search_model_versions(f"name = '{model.name}'")
        ]
        aliases = {alias: int(version) for alias, version in model.aliases.items()}
        seen["registry"][model.name] = [model.description, model.tags, aliases, versions]
    return seen


def read_run(client, run_id):
    run = client.get_run(run_id)
    run.to_proto()
    info = run.info
    history = {key: client.get_metric_history(run_id, key) for key in run.data.metrics}
    return {
        **{name: getattr(info, name) for name in ("run_name", "status", "lifecycle_stage", "experiment_id")},
        "times": [info.start_time, info.end_time],
        "params": run.data.params,
        "tags": run.data.tags,
        "latest": {key: repr(value + 0.0) for key, value in run.data.metrics.items()},
        "points": sorted([key, p.timestamp, repr(p.value + 0.0), p.step] for key in history for p in history[key]),
        "artifacts": files_at(info.artifact_uri),
        "datasets": [[i.dataset.name, i.dataset.profile, [t.value for t in i.tags]] for i in run.inputs.dataset_inputs],
        "model_inputs": [model.model_id for model in getattr(run.inputs, "model_inputs", [])],
        "outputs": [[m.model_id, m.step] for m in run.outputs.model_outputs] if is_newest() else [],
    }


def call(uri, method, *arguments):
    result = getattr(client_of(uri), method)(*arguments)
    return result if isinstance(result, str) else None


def new_run(uri, experiment_name, artifact):
    client = client_of(uri)
    run = client.create_run(client.get_experiment_by_name(experiment_name).experiment_id).info
    client.log_metric(run.run_id, "loss", 0.25)
    client.log_artifact(run.run_id, artifact)
    return [run.run_id, run.artifact_uri]


def log_until(uri, run_id, stop_file):
    client, step = client_of(uri), 0
    while not os.path.exists(stop_file):
        client.log_metric(run_id, "live", 0.5, step=step)
        step += 1
    return step


def train(uri, experiment_name):
    from ignite.engine import Engine
    from monai.handlers import MLFlowHandler

    engine = Engine(lambda engine, batch: [batch])
    handler = MLFlowHandler(uri, experiment_name=experiment_name, run_name="fresh", close_on_complete=True)
    handler.attach(engine)
    engine.run([0.5, 0.25])


def stock_migrate(source, target):
    from mlflow.store.fs2db import migrate

    migrate(Path(source), f"sqlite:///{target}", progress=False)


def our(function, *arguments):
    """Our own code on this stack."""
    from monai_ddp_ext.tracking import migrate_store
    from monai_ddp_ext.tracking.prepare import prepare_store

    result = {"migrate": migrate_store, "prepare": prepare_store}[function](*arguments)
    return result if isinstance(result, str) else result.to_dict()


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for request in sys.stdin:
        name, *words = json.loads(request)
        try:
            answer = {"result": globals()[name](*words)}
        except Exception as failure:
            answer = {"error": f"{type(failure).__name__}: {failure}"}
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # MLflow's exit handlers take seconds
