"""MONAI Label's basic train task, on the supervisor."""

import copy
import logging
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from monai.handlers import from_engine
from monai.utils.misc import get_seed
from monailabel.config import settings
from monailabel.tasks.train.basic_train import BasicTrainTask, Context

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.files import set_aside_if_torn
from monai_ddp_ext.compat import monailabel as label_compat
from monai_ddp_ext.data.cases import as_case
from monai_ddp_ext.data.sharding import own_cases
from monai_ddp_ext.devices import worker_device
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers import MLFlowHandler
from monai_ddp_ext.instrument.engines import instrument_trainer
from monai_ddp_ext.label.conf import parse_conf
from monai_ddp_ext.label.credentials import with_masked_uri, without_masked_uri
from monai_ddp_ext.label.host import refusing_at_start, remember_gpu_mask, reporting_failure
from monai_ddp_ext.label.progress import serve_pages, with_progress
from monai_ddp_ext.label.publishing import (
    close_round,
    infer_task,
    loads_strictly,
    recorded_settings,
    served_until_published,
    take_over_publishing,
)
from monai_ddp_ext.label.request import PLACEMENT, checked_numbers, fit_to_cases, place, tracks_with_mlflow
from monai_ddp_ext.options import Options
from monai_ddp_ext.publishing.overview import overview
from monai_ddp_ext.publishing.publisher import Publisher
from monai_ddp_ext.publishing.round import Round
from monai_ddp_ext.publishing.split import stable_split
from monai_ddp_ext.tracking.credentials import redact_output
from monai_ddp_ext.training.cases import case_facts
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.fingerprint import Fingerprint
from monai_ddp_ext.training.run import Training, UnpicklableError, run_training, same_import_path
from monai_ddp_ext.training.settings import settings_of

logger = logging.getLogger(__name__)

# Where, for whom and under what name a training runs does not change what it is.
_INCIDENTAL = {"run_id", "client_id", "gpus", "multi_gpu", "local_rank", "tracking_run_name", "_config", "_load_path"}
_LIBRARIES = {"abc", "builtins", "monailabel", "monai_ddp_ext"}


def _is_true_under_us(record: logging.LogRecord) -> bool:
    """The stock method takes it that it trains in its own process."""
    return not str(record.msg).startswith("Distributed Training = FALSE")


class _Worker(NamedTuple):
    context: WorkerContext
    train_cases: list[Any]
    val_cases: list[Any]
    round: Round | None


class ResilientTrainTask(BasicTrainTask):
    """A `BasicTrainTask` that trains in supervised workers. Subclass it in its place; the arguments are the same.

    Its settings are the `ddp_ext.*` keys of the server's `conf`, or of the `conf` given to `harden`.

    Example::

        class Spleen(ResilientTrainTask):  # was BasicTrainTask
            def network(self, context): ...
    """

    _ddp_options: Options | None = None  # Set by `harden`.
    _worker: _Worker | None = None  # Set in a worker.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with refusing_at_start():
            parse_conf(settings.MONAI_LABEL_APP_CONF)
        remember_gpu_mask()
        redact_output()
        serve_pages()

    # In the server.

    def stats(self) -> dict[str, Any]:
        return with_progress(self, super().stats())

    def _ddp_folder(self) -> Path:
        return Path(self._model_dir)

    def info(self) -> Any:
        return with_masked_uri(super().info())

    # In the process that got the request.

    def __call__(self, request: dict[str, Any], datastore: Any) -> Any:
        with reporting_failure():
            label_compat.BASIC_TASK.require(self)
            request = without_masked_uri(request, self._tracking_uri)
            asked = {**self._config, **request}
            numbers, placement = checked_numbers(asked), place(asked, self._options(request))
            # With `multi_gpu` off, the stock method pre-processes once and calls `train` in this process.
            ours = {"multi_gpu": False, "gpus": "all", PLACEMENT: placement}
            logging.getLogger(BasicTrainTask.__module__).addFilter(_is_true_under_us)
            try:
                return super().__call__({**request, **numbers, **ours}, datastore)
            finally:
                logging.getLogger(BasicTrainTask.__module__).removeFilter(_is_true_under_us)

    def train(self, rank: int, world_size: int, request: dict[str, Any], datalist: list[Any]) -> Any:
        if self._worker:
            return super().train(rank, world_size, request, datalist)
        request, options = dict(request), self._options(request)
        folder = Path(self._model_dir, request["name"]).absolute()
        train_cases, val_cases = self._split(request, datalist, folder)
        placement = fit_to_cases(request.pop(PLACEMENT, None) or place(request, options), len(train_cases))
        set_aside_if_torn(folder / self._key_metric_filename)
        round_, pretrained = self._round(request, folder, options), bool(request.get("pretrained"))
        store = str(request.get("tracking_uri", self._tracking_uri) or "").strip()
        tracks = tracks_with_mlflow(request.get("tracking", self._tracking))
        training = Training(
            partial(self._work, request, datalist, train_cases, val_cases, round_, get_seed() or 0),
            folder,
            options,
            placement,
            fingerprint=self._fingerprint(request) | (round_.fingerprint(pretrained) if round_ else {}),
            tracking_uri=(store or (folder / "mlruns").as_uri()) if tracks else None,
            name=type(self).__name__,
            elsewhere='give this request another "name"',
            model_dir=Path(self._model_dir).absolute(),
            pipeline=self._source_files(),
            job={"env": same_import_path(), "details": partial(overview, round_.store) if round_ else dict},
        )
        try:
            result = run_training(training)
        except UnpicklableError as failure:
            switch = f"--conf ddp_ext.{request.get('model', 'MODEL')} false"
            raise UsageError(f"{failure} Create that object inside one of its methods, or set `{switch}`.") from None
        more = close_round(result.report, round_)
        return {**result.value, **more} if more and isinstance(result.value, dict) else result.value or {}

    def _round(self, request: dict[str, Any], folder: Path, options: Options) -> Round | None:
        """None if the app serves no file that this training writes."""
        own = folder / self._key_metric_filename
        if not (self._publish_path or infer_task(own)):
            return None
        served = Path(self._publish_path or own).absolute()
        round_ = Round(
            served,
            folder,
            options.publish,
            model=request.get("model"),
            name=request["name"],
            settings=recorded_settings(request),
            pretrained=served_until_published(served, self._load_path),
            strict=loads_strictly(served),
            stats=Path(self._stats_path).absolute() if self._stats_path else None,
        )
        return replace(round_, start=round_.better_start(own, bool(request.get("pretrained"))))

    def _fingerprint(self, request: dict[str, Any]) -> Fingerprint:
        settings = settings_of({name: value for name, value in request.items() if name not in _INCIDENTAL})
        for name in sorted(vars(self).keys() - _INCIDENTAL):
            settings = settings_of(getattr(self, name), name.lstrip("_")) | settings
        pretrained = self._load_path if self._load_path != self._publish_path else None
        return {"settings": settings, "pretrained model": case_facts([as_case(pretrained)], "weights")}

    def _source_files(self) -> list[str]:
        """Those of the app's package that has this task. Its labels and transforms are defined there."""
        packages = {kind.__module__.partition(".")[0] for kind in type(self).__mro__} - _LIBRARIES
        modules = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] in packages]
        return [file for each in modules if (file := getattr(each, "__file__", None))]

    def _options(self, request: dict[str, Any]) -> Options:
        return self._ddp_options or parse_conf(settings.MONAI_LABEL_APP_CONF).options(request.get("model", ""))

    def _split(self, request: dict[str, Any], datalist: list[Any], folder: Path) -> tuple[list[Any], list[Any]]:
        """Split once, here: the worker count depends on it, and an app's split may be random."""
        context = Context()
        context.request, context.datalist, context.run_id = request, datalist, request["run_id"]
        context.output_dir, context.cache_dir = str(folder), self.get_cache_dir(request)
        train_cases, val_cases = self.partition_datalist(context)
        if not train_cases and val_cases:
            raise UsageError(
                f"Training was not started: all {len(val_cases)} labelled case(s) would go to validation. "
                "Lower val_split, or label more cases."
            )
        if not train_cases:
            raise UsageError("Training was not started: there is no labelled case. Submit a label, then train again.")
        is_stock = getattr(self.partition_datalist, "__func__", None) is BasicTrainTask.partition_datalist
        if is_stock and not request.get("val_ds") and self._options(request).validation == "stable":
            return stable_split(Path(self._model_dir), train_cases, val_cases or [])
        return list(train_cases), list(val_cases or [])

    # In each worker.

    def _work(
        self,
        request: dict[str, Any],
        datalist: list[Any],
        train_cases: list[Any],
        val_cases: list[Any],
        round_: Round | None,
        seed: int,
        context: WorkerContext,
    ) -> Any:
        layout = "[%(asctime)s] [%(levelname)s] (%(name)s) - %(message)s"
        logging.basicConfig(level=logging.INFO, format=layout, force=True)
        self._worker = _Worker(context, train_cases, val_cases, round_)
        if context.tracking_uri:
            if request.get("tracking_uri", self._tracking_uri) and "MLFLOW_TRACKING_URI" in os.environ:
                os.environ["MLFLOW_TRACKING_URI"] = context.tracking_uri  # From MONAI 1.6, it would win.
            request["tracking_uri"] = context.tracking_uri
        if int(os.environ["WORLD_SIZE"]) > 1:
            context.init_process_group()
        torch.manual_seed(seed)
        # `multi_gpu` is off, or the stock method would join a second group. `_device` turns it on.
        return self.train(collectives.rank(), collectives.size(), {**request, "multi_gpu": False}, datalist)

    def _device(self, context: Context) -> torch.device:
        device = worker_device()
        context.multi_gpu = context.request["multi_gpu"] = context.world_size > 1
        context.request["device"] = str(device)
        logger.info("%d - Using Device: %s", context.local_rank, device)
        return device

    def _create_network_and_optimizer(self, context: Context) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        assert self._worker
        context.train_datalist, context.val_datalist = self._worker.train_cases, self._worker.val_cases
        network = context.network = self.network(context).to(context.device)
        optimizer = self.optimizer(context)
        if context.multi_gpu:
            from monai_ddp_ext.ddp import AutoDDP  # Here, so that a torch that it refuses still serves models.

            hint = bool(self._find_unused_parameters)
            network = AutoDDP(network, mode=self._worker.context.options.mode, find_unused_parameters=hint)
        return network, optimizer

    def _dataset(self, context: Context, datalist: list[Any], is_train: bool, replace_rate: float = 0.25) -> Any:
        whole = copy.copy(context)
        whole.multi_gpu = False  # Or the stock method would shard again, and pad validation.
        datalist = own_cases(datalist, is_train)
        if not datalist:
            whole.dataset_type = "Dataset"
        return super()._dataset(whole, datalist, is_train, replace_rate)

    def train_handlers(self, context: Context) -> Any:
        loss = from_engine(["loss"], first=True)
        return self._with_our_tracking(super().train_handlers, context, output_transform=loss)

    def val_handlers(self, context: Context) -> Any:
        return self._with_our_tracking(super().val_handlers, context, iteration_log=False)

    @staticmethod
    def _with_our_tracking(stock_handlers: Any, context: Context, **arguments: Any) -> Any:
        tracking, context.tracking = context.tracking, None  # Or the stock method would build MONAI's handler.
        handlers = stock_handlers(context)
        context.tracking = tracking
        if context.local_rank == 0 and tracks_with_mlflow(tracking):
            ours = MLFlowHandler(
                tracking_uri=context.tracking_uri,
                experiment_name=context.tracking_experiment_name,
                run_name=context.tracking_run_name,
                close_on_complete=True,
                **arguments,
            )
            handlers.append(ours)
        return handlers

    def _create_trainer(self, context: Context) -> Any:
        trainer = super()._create_trainer(context)
        assert self._worker
        instrument_trainer(trainer, self._worker.context, evaluator=context.evaluator, labels=self._labels)
        publisher = None
        if round_ := self._worker.round:
            own = Path(context.output_dir, self._key_metric_filename).absolute()
            publisher = Publisher(round_, self._worker.context, own, context.evaluator)
            publisher.attach(trainer)
        take_over_publishing(trainer, context.evaluator, publisher)
        return trainer

    def load_path(self, output_dir: str, pretrained: bool = True) -> Any:
        if self._worker and self._worker.round and self._worker.round.start:
            return str(self._worker.round.start)
        return super().load_path(output_dir, pretrained)
