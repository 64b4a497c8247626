"""Intercept the MLflow functions that a template calls.

Its run goes through our buffered writer, so a store in trouble does not stop the training, and only the supervisor
ends that run: MLflow itself would call it FINISHED when a crashed worker exits.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import mlflow
from mlflow.tracking import fluent

from monai_ddp_ext import patches
from monai_ddp_ext.handlers.mlflow.run import Destination, SharedRun, shared_run
from monai_ddp_ext.options import StorePolicy
from monai_ddp_ext.status import progress
from monai_ddp_ext.tracking.prepare import prepare_store
from monai_ddp_ext.tracking.writer.client import delivering
from monai_ddp_ext.tracking.writer.failures import brief
from monai_ddp_ext.tracking.writer.spool import Batch
from monai_ddp_ext.tracking.writer.store import absolute

logger = logging.getLogger(__name__)

_SCORE = "val/acc"  # in every stock template
REPLACED = ("set_tracking_uri", "set_experiment", "start_run", "end_run")
BUFFERED = ("log_metric", "log_metrics", "log_param", "log_params", "set_tag", "set_tags")


class Tracker:
    """Takes over the first run that the template starts. Calls for any other run go straight to MLflow.

    Args:
        policy: how stores are prepared.
        suffix: added to the run's name. A later attempt would continue a run of the same name.
        saved: the `state` of the run to continue.
    """

    def __init__(self, policy: StorePolicy, suffix: str, saved: Mapping[str, Any] | None) -> None:
        self._policy, self._suffix, self._saved = policy, suffix, saved
        self._stock = {name: getattr(mlflow, name) for name in (*REPLACED, *BUFFERED)}
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        self._run: SharedRun | None = None
        self._run_id: str | None = None
        self._ended = False

    def install(self) -> None:
        for name in REPLACED:
            patches.install("template_mlflow", setattr, mlflow, name, getattr(self, name))
        for name in BUFFERED:
            patches.install("template_mlflow", setattr, mlflow, name, self._buffering(name))
        # `with start_run()` and MLflow's exit handler call it by this name.
        patches.install("template_mlflow", setattr, fluent, "end_run", self.end_run)

    def state(self) -> dict[str, Any] | None:
        """Write all points so far to the spool, and return the state that identifies the run."""
        return self._run.state_dict() if self._run else None

    def tag(self, tags: Mapping[str, Any]) -> None:
        if self._run:
            self._run.log(Batch(tags={str(key): str(value) for key, value in tags.items()}))

    def set_tracking_uri(self, uri: Any) -> None:
        self._stock["set_tracking_uri"](uri and prepare_store(str(uri), self._policy))

    def set_experiment(self, experiment_name: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self._prepare(experiment_name)
        experiment = self._tolerantly("set_experiment", experiment_name, *args, **kwargs)
        self._experiment = experiment.name if experiment else experiment_name or self._experiment
        return experiment

    def start_run(self, *args: Any, **kwargs: Any) -> Any:
        if self._run or args or {key for key, value in kwargs.items() if value} - {"run_name", "tags"}:
            return self._stock["start_run"](*args, **kwargs)
        name = (kwargs.get("run_name") or "train") + self._suffix
        self._run = shared_run(Destination(absolute(self._prepare(self._experiment)), self._experiment, name), None)
        self._run.engines.append(self)  # makes the run keep one value for each key and step
        if self._saved:
            self._run.load_state_dict(self._saved)
        self.tag(kwargs.get("tags") or {})
        # Make it MLflow's active run too, for the functions that are not replaced.
        stored = self._run.begin().run()
        active = stored and self._tolerantly("start_run", run_id=stored.info.run_id)
        self._run_id = stored.info.run_id if active else None
        return active or nullcontext()

    def end_run(self, status: str = "FINISHED") -> None:
        if self._run and self._is_current():
            self._ended = True
            self._run.begin().secure()
            self._tolerantly("end_run", "RUNNING")
        else:
            self._stock["end_run"](status)

    def _buffering(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (self._run or mlflow.active_run()):
                self.start_run()
            if self._run and self._is_current() and not kwargs.get("run_id"):
                return getattr(_Calls(self._run), name)(*args, **kwargs)
            return self._stock[name](*args, **kwargs)

        return call

    def _is_current(self) -> bool:
        active = mlflow.active_run()
        return not self._ended and (active is None or active.info.run_id == self._run_id)

    def _prepare(self, experiment: str | None) -> str:
        uri = prepare_store(mlflow.get_tracking_uri(), self._policy, experiment)
        self._stock["set_tracking_uri"](uri)
        return uri

    def _tolerantly(self, name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            with delivering():
                return self._stock[name](*args, **kwargs)
        except Exception as error:
            logger.warning("mlflow.%s failed, and training goes on: %s", name, brief(error))
            return None


class _Calls:
    """MLflow's logging functions, for a run of ours."""

    def __init__(self, run: SharedRun) -> None:
        self._run = run

    def log_metric(self, key: str, value: Any, step: int | None = None, *_: Any, **__: Any) -> None:
        self.log_metrics({key: value}, step)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None, *_: Any, **__: Any) -> None:
        self._run.log_metrics(metrics, step)
        if _SCORE in metrics:
            progress.score(_SCORE, metrics[_SCORE])

    def log_param(self, key: str, value: Any, *_: Any, **__: Any) -> Any:
        self.log_params({key: value})
        return value

    def log_params(self, params: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self._run.log_params(params)

    def set_tag(self, key: str, value: Any, *_: Any, **__: Any) -> None:
        self.set_tags({key: value})

    def set_tags(self, tags: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self._run.log(Batch(tags={str(key): str(value) for key, value in tags.items()}))
