"""MONAI Label's basic train task, on the supervisor."""

import copy
import logging
import os
import pickle
from pathlib import Path
from typing import Any

import ignite.distributed
import torch
from monai.data import partition_dataset
from monai.handlers import from_engine
from monai.utils.misc import get_seed
from monailabel.config import settings
from monailabel.tasks.train.basic_train import BasicTrainTask, Context

from monai_ddp_ext import collectives
from monai_ddp_ext.compat import monailabel as label_compat
from monai_ddp_ext.devices import worker_device
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers import MLFlowHandler, ResilienceHandler
from monai_ddp_ext.label.assignment import Assignment
from monai_ddp_ext.label.conf import parse_conf
from monai_ddp_ext.label.folder import holding, set_aside_if_torn
from monai_ddp_ext.label.host import refusing_at_start, remember_gpu_mask, reporting_failure
from monai_ddp_ext.label.publishing import publish_atomically
from monai_ddp_ext.label.request import PLACEMENT, checked_numbers, fit_to_cases, place, tracks_with_mlflow
from monai_ddp_ext.launch import join_group
from monai_ddp_ext.options import Options
from monai_ddp_ext.tracking.prepare import prepare_store
from monai_ddp_ext.training.continuation import continue_or_clear
from monai_ddp_ext.variables import STORE_POLICY

logger = logging.getLogger(__name__)


class ResilientTrainTask(BasicTrainTask):
    """A `BasicTrainTask` that trains in supervised workers. Subclass it in its place; the arguments are the same.

    Its settings are the `ddp_ext.*` keys of the server's `conf`, or of the `conf` given to `harden`.
    """

    _ddp_options: Options | None = None  # Set by `harden`.
    _assignment: Assignment | None = None  # Set in a worker.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with refusing_at_start():
            parse_conf(settings.MONAI_LABEL_APP_CONF)
        remember_gpu_mask()

    # In the process that got the request.

    def __call__(self, request: dict[str, Any], datastore: Any) -> Any:
        with reporting_failure():
            label_compat.BASIC_TASK.require(self)
            asked = {**self._config, **request}
            numbers, placement = checked_numbers(asked), place(asked, self._options(request))
            # With `multi_gpu` off, the stock method pre-processes once and calls `train` in this process.
            ours = {"multi_gpu": False, "gpus": "all", PLACEMENT: placement}
            return super().__call__({**request, **numbers, **ours}, datastore)

    def train(self, rank: int, world_size: int, request: dict[str, Any], datalist: list[Any]) -> Any:
        if self._assignment:
            return super().train(rank, world_size, request, datalist)
        request, options = dict(request), self._options(request)
        folder = Path(self._model_dir, request["name"]).absolute()
        train_cases, val_cases = self._split(request, datalist, folder)
        placement = fit_to_cases(request.pop(PLACEMENT, None) or place(request, options), len(train_cases))
        batch = min(request["train_batch_size"], -(-len(train_cases) // placement.workers))
        logger.info(
            "Training on %d worker(s), with a batch size of %d per worker and %d in total.",
            *(placement.workers, batch, batch * placement.workers),
        )
        with holding(folder):
            set_aside_if_torn(folder / self._key_metric_filename)
            pretrained = self._load_path if self._load_path != self._publish_path else None
            own = {name: value for name, value in vars(self).items() if name not in ("_config", "_load_path")}
            cache = Path(self.get_cache_dir(request))
            continue_or_clear(folder, options, {**own, **request}, [train_cases, val_cases, pretrained], cache)
            env: dict[str, str] = {STORE_POLICY: options.store}
            if tracks_with_mlflow(request.get("tracking", self._tracking)):
                store = str(request.get("tracking_uri", self._tracking_uri) or "").strip()
                request["tracking_uri"] = prepare_store(store or (folder / "mlruns").as_uri(), options.store)
                if store and "MLFLOW_TRACKING_URI" in os.environ:  # From MONAI 1.6, it would beat the request's.
                    env["MLFLOW_TRACKING_URI"] = request["tracking_uri"]
            assignment = Assignment(self, request, options, datalist, train_cases, val_cases, get_seed() or 0)
            return assignment.run(placement, folder, env)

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
        return list(train_cases), list(val_cases or [])

    # In each worker.

    def _work(self, assignment: Assignment, result: Path) -> None:
        self._assignment = assignment
        if int(os.environ["WORLD_SIZE"]) > 1:
            join_group()
            ignite.distributed.set_local_rank(int(os.environ["LOCAL_RANK"]))
            ignite.distributed.sync()  # A collective, which rank 0 alone would start when it builds a saver.
        torch.manual_seed(assignment.seed)
        rank = collectives.rank()
        # `multi_gpu` is off, or the stock method would join a second group. `_device` turns it on.
        stats = self.train(rank, collectives.size(), {**assignment.request, "multi_gpu": False}, assignment.datalist)
        if rank == 0:
            result.write_bytes(pickle.dumps(stats))

    def _device(self, context: Context) -> torch.device:
        device = worker_device()
        context.multi_gpu = context.request["multi_gpu"] = context.world_size > 1
        context.request["device"] = str(device)
        logger.info("%d - Using Device: %s", context.local_rank, device)
        return device

    def _create_network_and_optimizer(self, context: Context) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        assert self._assignment
        context.train_datalist, context.val_datalist = self._assignment.train_cases, self._assignment.val_cases
        network = context.network = self.network(context).to(context.device)
        optimizer = self.optimizer(context)
        if context.multi_gpu:
            from monai_ddp_ext.ddp import AutoDDP  # Here, so that a torch that it refuses still serves models.

            hint = bool(self._find_unused_parameters)
            network = AutoDDP(network, mode=self._assignment.options.mode, find_unused_parameters=hint)
        return network, optimizer

    def _dataset(self, context: Context, datalist: list[Any], is_train: bool, replace_rate: float = 0.25) -> Any:
        whole = copy.copy(context)
        whole.multi_gpu = False  # Or the stock method would shard again, and pad validation.
        if is_train:  # Padded, as every worker must take equally many steps.
            shards = partition_dataset(datalist, num_partitions=context.world_size, even_divisible=True)
            datalist = shards[context.local_rank]
        else:
            datalist = datalist[context.local_rank :: context.world_size]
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
        ResilienceHandler(context.output_dir, context.evaluator).attach(trainer)
        return trainer

    def finalize(self, context: Context) -> None:
        super().finalize(context)
        publish_atomically(context.evaluator or context.trainer)
