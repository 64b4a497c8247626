"""MONAI Label's bundle train task, on the supervisor."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from ignite.engine import Engine
from monailabel.config import settings
from monailabel.tasks.train.bundle import BundleTrainTask

from monai_ddp_ext.bundle.arguments import Arguments
from monai_ddp_ext.bundle.config import Config, get, read_config, target
from monai_ddp_ext.bundle.shape import needed_keys
from monai_ddp_ext.bundle.training import Addition, BundleTraining
from monai_ddp_ext.checkpoint.files import set_aside_if_torn
from monai_ddp_ext.compat import monailabel as label_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label.conf import parse_switch
from monai_ddp_ext.label.credentials import with_masked_uri, without_masked_uri
from monai_ddp_ext.label.host import reporting_failure
from monai_ddp_ext.label.progress import with_progress
from monai_ddp_ext.label.publishing import close_round, loads_strictly, recorded_settings
from monai_ddp_ext.label.request import PLACEMENT, checked_numbers, fit_to_cases, place
from monai_ddp_ext.options import LABEL_ONLY, Options
from monai_ddp_ext.publishing.overview import overview
from monai_ddp_ext.publishing.publisher import Publisher
from monai_ddp_ext.publishing.round import Round
from monai_ddp_ext.publishing.split import stable_split
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.run import same_import_path

_REPLY = "ddp_ext_reply"  # The stock method drops what `run_single_gpu` returns.


class ResilientBundleTask(BundleTrainTask):
    """What `harden` puts between an app's class and `BundleTrainTask`."""

    _ddp_options = Options()  # Set by `harden`.
    _start_from: str | None = None

    def info(self) -> Any:
        return with_masked_uri(super().info())

    def __call__(self, request: dict[str, Any], datastore: Any) -> Any:
        path, self._start_from = list(sys.path), None
        more: dict[str, str] = {}
        with reporting_failure():
            label_compat.BUNDLE_TASK.require()
            request = without_masked_uri(request, settings.MONAI_LABEL_TRACKING_URI)
            ours = {
                **checked_numbers(request),
                "pretrained": parse_switch("The request's pretrained", request.get("pretrained", True)),
                "model_filename": request.get("model_filename") or self.const.model_pytorch(),
                _REPLY: more,
                PLACEMENT: place(request, self._ddp_options),
                # The stock method then calls `run_single_gpu`, whose overrides are data and not a command line.
                "multi_gpu": False,
                "force_multi_gpu": False,
                "gpus": "all",
            }
            try:
                reply = super().__call__({**self._displayed_defaults(), **request, **ours}, datastore)
                return {**reply, **more} if more else reply
            finally:
                sys.path[:] = path

    def stats(self) -> dict[str, Any]:
        return with_progress(self, super().stats())

    def _ddp_folder(self) -> Path:
        return Path(self.bundle_path)

    def _displayed_defaults(self) -> dict[str, Any]:
        """The stock method takes it for granted that a request repeats every one of the bundle's own options."""
        keys = filter(self.bundle_config.get, self.const.key_displayable_configs())
        return {name: value for key in keys for name, value in self.bundle_config.get_parsed_content(key).items()}

    def _partition_datalist(self, datalist: list[Any], request: dict[str, Any], shuffle: bool = False) -> Any:
        if not datalist:
            raise UsageError("Training was not started: there is no labelled case. Submit a label, then train again.")
        if len(datalist) == 1 and request.get("val_split", 0.2) > 0:
            raise UsageError(
                "Training was not started: one labelled case cannot be split for validation. Label another case."
            )
        train, val = super()._partition_datalist(datalist, request, shuffle)
        is_stock = type(self)._partition_datalist is ResilientBundleTask._partition_datalist
        if is_stock and val is not None and self._ddp_options.validation == "stable":  # None: the bundle's own cases
            return stable_split(Path(self.bundle_path, "models"), train, val)
        return train, val

    def _load_checkpoint(self, model_pytorch: str, pretrained: bool, train_handlers: list[Any]) -> None:
        """The stock method changes the list for all later requests, and fails without `pretrained`."""
        self._start_from = model_pytorch if pretrained else None

    def run_single_gpu(self, request: dict[str, Any], overrides: dict[str, Any]) -> None:
        """Train on any number of workers. An app may call this more than once, as for HoVer-Net's two stages."""
        placement = request[PLACEMENT]
        if isinstance(cases := overrides.get(self.const.key_train_dataset_data()), list):
            placement = fit_to_cases(placement, len(cases))
        configs = Path(self.bundle_path, "configs")
        multi_gpu = [str(configs / name) for name in self.const.multi_gpu_configs() if (configs / name).exists()]
        files = [self.bundle_config_path, *multi_gpu[: int(placement.workers > 1)]]
        keywords = {
            **overrides,
            self.const.key_device(): None,
            self.const.key_train_handlers(): self._handlers(files, overrides.get(self.const.key_train_handlers())),
            "config_file": files,
            "meta_file": self.bundle_metadata_path,
            "run_id": request.get("run_id"),
        }
        arguments = Arguments.from_keywords(keywords)
        arguments.overrides.update(_without_idle_closing(read_config(files, arguments.overrides)))
        training = BundleTraining.plan(arguments, self._ddp_options.model_dump(exclude=set(LABEL_ONLY)))
        env = same_import_path()
        if overrides.get("tracking_uri") and "MLFLOW_TRACKING_URI" in os.environ:
            env["MLFLOW_TRACKING_URI"] = overrides["tracking_uri"]  # From MONAI 1.6, it would beat the request's.
        served = Path(self.bundle_path, "models", self.const.model_pytorch()).absolute()
        round_ = Round(
            served,
            training.folder,
            self._ddp_options.publish,
            model=request.get("model") or Path(self.bundle_path).name,
            settings=recorded_settings(request),
            strict=loads_strictly(served),
        )
        addition = Addition(
            partial(_publish_safely, round_), round_.fingerprint(request["pretrained"]), partial(overview, round_.store)
        )
        report = training.run(placement, "train a copy of the bundle", env, addition)
        request[_REPLY].update(close_round(report, round_))

    def _handlers(self, files: list[str], asked: list[Any] | None) -> list[Any] | None:
        key = self.const.key_train_handlers()
        alone, merged = get(read_config(files[:1]), key), get(read_config(files), key)
        handlers = asked if merged == alone else merged  # A multi-GPU config may bring its own list, and slice it.
        if not isinstance(handlers, list):
            return None
        if self._start_from is None or "CheckpointLoader" in map(target, handlers):
            return handlers
        set_aside_if_torn(Path(self._start_from))
        loader = {
            "_target_": "CheckpointLoader",
            # Asked in the worker, so that the config stays the same once an unfinished training has saved a model.
            "_disabled_": "$not os.path.exists(@#load_path)",
            "_requires_": "$import os",
            "load_path": self._start_from,
            "load_dict": {self.model_dict_key: f"@{self.const.key_network()}"},
            "strict": self.load_strict,
        }
        return [loader, *handlers]


def _publish_safely(round_: Round, trainer: Engine, context: WorkerContext) -> None:
    Publisher(round_, context).attach(trainer)


def _without_idle_closing(config: Config) -> dict[str, Any]:
    """Overrides for a `finalize` that would open the bundle's own list of cases, which is not there, to close it."""
    needed, steps = needed_keys(config, ["initialize", "run"]), config.get("finalize")
    closed = [re.fullmatch(r"\$@(\w+)\.close\(\)", str(step)) for step in steps] if isinstance(steps, list) else []
    return {f"finalize#{number}": "$None" for number, file in enumerate(closed) if file and file[1] not in needed}
