"""MONAI's MLFlowHandler, rebuilt so that tracking can neither stop nor slow a training."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mlflow
import torch.distributed as dist
from ignite.engine import Engine, Events
from mlflow.exceptions import MlflowException
from monai.handlers import MLFlowHandler as StockHandler
from monai.utils import CommonKeys, ensure_tuple

from monai_ddp_ext.compat import mlflow as mlflow_compat
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers.mlflow.folds import Start
from monai_ddp_ext.handlers.mlflow.run import Destination, SharedRun, shared_run
from monai_ddp_ext.tracking.writer.client import connect
from monai_ddp_ext.tracking.writer.failures import brief
from monai_ddp_ext.tracking.writer.spool import Batch, Status
from monai_ddp_ext.tracking.writer.store import absolute, usable_uri

_MAX_TAG = 5000  # the least that MLflow's stores take


class MLFlowHandler(StockHandler):
    """Log a training to MLflow. It takes the arguments of `monai.handlers.MLFlowHandler` and logs the same names.

    Only rank 0 writes. Points go to a spool on disk and from there to the store, both off the training thread, so a
    store that is locked, full or down costs one warning. Handlers with the same store, experiment and run name share
    one run, which ends with the outermost engine, as FINISHED, FAILED or KILLED. Folds that are trained one after
    another get a run each.

    Args:
        tracking_uri: a path or tracking URI. The default, and whether `MLFLOW_TRACKING_URI` overrides it, are those of
            the installed MONAI's handler.
        iteration_log, epoch_log: whether to log after each iteration or epoch, or an Ignite event filter.
        epoch_logger, iteration_logger: called with the engine on rank 0, in place of the default logging.
        dataset_logger: called with `dataset_dict`, in place of the default logging.
        dataset_dict: the datasets to record, by name.
        dataset_keys: the keys of a case that name its files.
        output_transform: from `engine.state.output` to the loss, or to a dict of values.
        global_epoch_transform: from the engine's epoch to the step of its metrics.
        state_attributes: attributes of `engine.state` to log after each epoch.
        tag_name: the name of a loss that is a single value.
        experiment_name: the experiment, which is created if it does not exist.
        run_name: the run's name. An old run of that name is not continued.
        experiment_param: parameters to log at the start.
        artifacts: files or folders to upload when the engine completes.
        optimizer_param_names: entries of each parameter group to log with the loss.
        close_on_complete: end the run when the outermost engine ends. Otherwise it ends at `close()`, when the next
            fold's trainer starts, or at exit.
        artifact_location: where a new experiment keeps its artifacts.
        log_system_metrics: also log the use of CPU, memory, disk, network and GPUs.
        system_metrics_sampling_interval: seconds between samples; 10 by default.
        system_metrics_samples_before_logging: samples for each logged point; 1 by default.

    Example::

        MLFlowHandler("sqlite:///mlflow.db", output_transform=from_engine(["loss"], first=True),
                      close_on_complete=True).attach(trainer)
        MLFlowHandler("sqlite:///mlflow.db", iteration_log=False).attach(evaluator)
    """

    def __init__(
        self,
        tracking_uri: str | os.PathLike[str] | None = None,
        iteration_log: bool | Callable[[Engine, int], bool] = True,
        epoch_log: bool | Callable[[Engine, int], bool] = True,
        epoch_logger: Callable[[Engine], Any] | None = None,
        iteration_logger: Callable[[Engine], Any] | None = None,
        dataset_logger: Callable[[Any], Any] | None = None,
        dataset_dict: Mapping[str, Any] | None = None,
        dataset_keys: str | Sequence[str] = CommonKeys.IMAGE,
        output_transform: Callable[[Any], Any] = lambda x: x[0],
        global_epoch_transform: Callable[[Any], Any] = lambda x: x,
        state_attributes: Sequence[str] | None = None,
        tag_name: str = "Loss",
        experiment_name: str = "monai_experiment",
        run_name: str | None = None,
        experiment_param: dict[str, Any] | None = None,
        artifacts: str | Sequence[Path] | None = None,
        optimizer_param_names: str | Sequence[str] = "lr",
        close_on_complete: bool = False,
        artifact_location: str | None = None,
        log_system_metrics: bool = False,
        system_metrics_sampling_interval: float | None = None,
        system_metrics_samples_before_logging: int | None = None,
    ) -> None:
        monai_compat.MLFLOW_HANDLER.require()
        # MONAI's constructor is not called: it opens the store on every rank, and may refuse it.
        for name, value in (
            ("system_metrics_sampling_interval", system_metrics_sampling_interval),
            ("system_metrics_samples_before_logging", system_metrics_samples_before_logging),
        ):
            if value is not None and value <= 0:
                raise UsageError(f"{name} must be a positive number, not {value}.")
        if not experiment_name:
            raise UsageError("experiment_name is empty. Give a name, or leave the argument out.")
        self.tracking_uri = _choose_uri(tracking_uri)
        self.iteration_log = iteration_log
        self.epoch_log = epoch_log
        self.epoch_logger = epoch_logger
        self.iteration_logger = iteration_logger
        self.dataset_logger = dataset_logger
        self.dataset_dict = dataset_dict
        self.dataset_keys = ensure_tuple(dataset_keys)
        self.output_transform = output_transform
        self.global_epoch_transform = global_epoch_transform
        self.state_attributes = state_attributes
        self.tag_name = tag_name
        self.experiment_name = experiment_name
        self.run_name = run_name
        self.experiment_param = experiment_param
        self.artifacts = ensure_tuple(artifacts)
        self.optimizer_param_names = ensure_tuple(optimizer_param_names)
        self.close_on_complete = close_on_complete
        self.artifact_location = artifact_location
        self.log_system_metrics = log_system_metrics
        self.system_metrics_sampling_interval = system_metrics_sampling_interval
        self.system_metrics_samples_before_logging = system_metrics_samples_before_logging
        self.run_finish_status = "FINISHED"
        self._shared: SharedRun | None = None
        self._datasets_due = False
        self._decision: object = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the threads and the connection, so that a spawned loader worker can get a copy."""
        return {key: value for key, value in vars(self).items() if key != "client"} | {"_shared": None}

    @cached_property
    def client(self) -> Any:
        """An ordinary `MlflowClient` on the store that is logged to. Its calls are not buffered."""
        return connect(usable_uri(self.tracking_uri))

    @property
    def cur_run(self) -> Any:
        """MLflow's `Run`. None outside a run, on other ranks, and until the store first answers."""
        run = self._open_run()
        return run.begin().run() if run else None

    @property
    def experiment(self) -> Any:
        return self.client.get_experiment_by_name(self.experiment_name) if self._shared else None

    def attach(self, engine: Engine) -> None:
        if engine.has_event_handler(self.start, Events.STARTED):
            return
        super().attach(engine)
        engine.add_event_handler(Events.EPOCH_STARTED, self._begin)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._log_decision)
        # Wrap `run`: a handler on EXCEPTION_RAISED would swallow the error or hide it from others, or never be called.
        engine.run = partial(self._watch, engine, engine.run)

    def start(self, engine: Engine) -> None:
        if run := self._join():
            tracked = {name: getattr(engine.state, name, None) for name in self.default_tracking_params}
            run.log_params(self.experiment_param or {})
            run.log_opening_params(tracked)
            if self.log_system_metrics:
                interval, samples = self.system_metrics_sampling_interval, self.system_metrics_samples_before_logging
                run.sample_system(interval or 10, samples or 1)
            self._datasets_due, self._decision = True, None
            if not run.depth:  # called by hand, so no event follows
                self._begin()

    def iteration_completed(self, engine: Engine) -> None:
        self._guarded(super().iteration_completed, engine)

    def epoch_completed(self, engine: Engine) -> None:
        self._guarded(super().epoch_completed, engine)

    def complete(self) -> None:
        if (run := self._open_run()) and (files := self._parse_artifacts()):
            run.log(Batch(artifacts=[os.path.abspath(file) for file in files]))

    def close(self) -> None:
        """End the run as FINISHED: now, or if an engine is still running, when the outermost one ends."""
        if run := self._open_run():
            run.close()

    def state_dict(self) -> dict[str, Any]:
        """Write all points so far to the spool, and return the plain values that identify the run."""
        run = self._open_run() or (self._shared if self._shared and self._shared.has_begun else None)
        return run.state_dict() if run else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue the saved run, leaving out the steps that it has. Call it before the first epoch."""
        run = self._join() if state_dict else None
        if run and not run.depth and run.folds.has_trained and run.is_other_than(state_dict):
            run.close()  # That was the fold before this one.
            run = self._join()
        if run:
            run.load_state_dict(state_dict)

    def _open_run(self) -> SharedRun | None:
        return self._shared if self._shared and self._shared.is_open else None

    def _join(self) -> SharedRun | None:
        return self._open_run() or self._find_run()

    def _find_run(self, is_trainer: bool = False) -> SharedRun | None:
        if is_rank_zero():
            destination = Destination(self.tracking_uri, str(self.experiment_name), str(self.run_name or "") or None)
            self._shared = shared_run(destination, self.artifact_location, is_trainer)
        return self._open_run()

    def _run_for(self, start: Start) -> SharedRun | None:
        run = self._open_run()
        # An evaluator may serve one fold after another, so between engines it looks for the current run.
        if run is None or not (run.depth or start.is_trainer):
            run = self._find_run(start.is_trainer)
        if run and not run.depth and run.folds.is_next(start):
            run.close()
            run = self._find_run(is_trainer=True)
        if run and not run.depth:
            run.folds.add(start)
        return run

    def _watch(self, engine: Engine, stock_run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps `engine.run`, to see which engine is outermost and how it ends."""
        given = dict(zip(("data", "max_epochs"), args, strict=False)) | kwargs
        start = Start(engine, given.get("data"), given.get("max_epochs"), self.tag_name, bool(self.iteration_log))
        run = self._run_for(start)
        if run is None:
            return stock_run(*args, **kwargs)
        status: Status = "FAILED"
        run.engines.append(engine)
        try:
            state = stock_run(*args, **kwargs)
            if engine.last_event_name != Events.EXCEPTION_RAISED:  # else a handler swallowed the error
                # ResilienceHandler tells a time limit from the last epoch.
                status = "KILLED" if getattr(engine.state, "interrupted", False) else "FINISHED"
                run.close_asked |= self.close_on_complete and engine.last_event_name == Events.TERMINATE
            return state
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        except SystemExit as exit_:
            status = "FAILED" if exit_.code else "KILLED"
            raise
        finally:
            run.engines.pop()
            if not run.engines:
                run.engine_ended(status)

    def _begin(self) -> None:
        if run := self._open_run():
            if run.depth <= 1:  # not for a validation at STARTED, where a checkpoint may be still to load
                run.begin()
            if self._datasets_due:
                self._datasets_due = False
                if self.dataset_logger:
                    self._guarded(self.dataset_logger, self.dataset_dict)
                elif self.dataset_dict is not None and _can_log_datasets():
                    self._guarded(self._default_dataset_log, self.dataset_dict)

    def _guarded(self, log: Callable[[Any], Any], argument: Any) -> None:
        """Call a logger on rank 0. A custom one may call MLflow directly, and raise if the store is down."""
        if run := self._open_run():
            try:
                log(argument)
            except MlflowException as error:
                run.warn_once(f"A custom logger's call to MLflow failed, and is not repeated: {brief(error)}", "custom")

    def _default_iteration_log(self, engine: Engine) -> None:
        loss = self.output_transform(engine.state.output)
        if loss is None:
            return
        values = dict(loss) if isinstance(loss, Mapping) else {self.tag_name: loss}
        groups = getattr(getattr(engine, "optimizer", None), "param_groups", ())
        for name in self.optimizer_param_names:
            for index, group in enumerate(groups):
                values[f"{name}_group_{index}"] = group.get(name, "missing") if name else None
        self._log_metrics(values, step=engine.state.iteration)

    def _log_decision(self, engine: Engine) -> None:
        decision = getattr(getattr(engine, "network", None), "decision", None)
        if hasattr(decision, "unused") and decision != self._decision and (run := self._open_run()):
            self._decision = decision
            run.log(Batch(tags=_decision_tags(decision)))

    def _log_metrics(self, metrics: Mapping[Any, Any], step: Any = None) -> None:
        if run := self._open_run():
            run.log_metrics(metrics, step)

    def _log_params(self, params: Mapping[Any, Any]) -> None:
        if run := self._open_run():
            run.log_params(params)

    def _log_dataset(self, sample_dict: dict[str, Any], context: str = "train") -> None:
        import pandas

        if run := self._open_run():
            name = f"{context}_dataset_{sum(known.startswith(context) for known in run.datasets.values())}"
            dataset = mlflow.data.from_pandas(pandas.DataFrame(sample_dict), name=name)
            if dataset.digest not in run.datasets:
                run.datasets[dataset.digest] = name
                run.log(Batch(datasets=[dict(dataset._to_mlflow_entity())]))
                run.log_params(self._get_pandas_dataset_info(dataset))


def is_rank_zero() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def _can_log_datasets() -> bool:
    return monai_compat.DATASET_LOG.available() and mlflow_compat.DATASET_LOG.available()


def _choose_uri(given: str | os.PathLike[str] | None) -> str:
    """The store that the installed MONAI's handler would choose."""
    uri = os.fspath(given or "").strip()
    if monai_compat.prefers_sqlite(StockHandler):
        return absolute(os.environ.get("MLFLOW_TRACKING_URI") or uri or "sqlite:///mlruns.db")
    return absolute(uri or mlflow.get_tracking_uri())


def _decision_tags(decision: Any) -> dict[str, str]:
    unused = ", ".join(decision.unused)
    if len(unused) > _MAX_TAG:
        shown = unused[: _MAX_TAG - 30].rpartition(", ")[0]
        unused = f"{shown} and {len(decision.unused) - shown.count(', ') - 1} more"
    return {"ddp.mode": decision.mode or "none", "ddp.reason": decision.reason[:_MAX_TAG], "ddp.unused": unused}
