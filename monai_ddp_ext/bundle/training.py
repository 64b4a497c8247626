"""A bundle's arguments as a `Training`."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from monai_ddp_ext.bundle import OVERLAY, shape
from monai_ddp_ext.bundle.arguments import Arguments
from monai_ddp_ext.bundle.config import Config, normal, read_config, read_file, references, walk
from monai_ddp_ext.bundle.shape import OURS
from monai_ddp_ext.compat.monai import TRACKING_KEYS
from monai_ddp_ext.devices import Placement, within_reach
from monai_ddp_ext.launch import Report
from monai_ddp_ext.options import Options, suggest
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.fingerprint import Fingerprint
from monai_ddp_ext.training.run import Training, run_training

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Addition:
    """What a caller adds to a bundle's training. It is pickled for the workers."""

    on_trainer: Callable[[Any, WorkerContext], None] | None = None
    """Called in each worker with each trainer, once that is instrumented."""
    fingerprint: Fingerprint = field(default_factory=dict)
    details: Callable[[], Mapping[str, Any]] = dict
    """Gives more entries for the status."""


@dataclass(frozen=True)
class BundleTraining:
    arguments: Arguments
    config: Config
    options: Options
    folder: Path
    evaluates: bool = False
    """Its section runs an evaluator, and no trainer."""

    @classmethod
    def plan(
        cls, arguments: Arguments, settings: Mapping[str, Any], folder: Path | None = None, may_evaluate: bool = False
    ) -> "BundleTraining":
        """Read the config with the overlay, and refuse what cannot be trained. `settings` beat the overlay's."""
        files = [name for name in arguments.files if Path(name).resolve() != OVERLAY.resolve()] or arguments.files
        config = read_config([OVERLAY, *files], arguments.overrides)
        workflow = dict(arguments.workflow)
        if not workflow.get("run_id"):  # Older bundles have one section, `training`.
            workflow["run_id"] = "training" if "run" not in config and "training" in config else "run"
        sections = [str(workflow.get("init_id", "initialize")), str(workflow.get("final_id", "finalize"))]
        tracking = workflow.get("tracking")
        added = ("_meta_", "device", *(TRACKING_KEYS if tracking else ()))
        run = str(workflow["run_id"])
        evaluates = may_evaluate and shape.only_evaluates(config, run)
        shape.check_sections(config, run, sections, added if tracking in (None, "mlflow") else None, evaluates)
        _warn_of_idle_overrides(config, [key for key in arguments.overrides if key not in added], files)

        options = shape.overlay_options(config, dict(settings))
        bundle = shape.bundle_folder(Path(files[0]).parent)
        folder = (
            folder.expanduser().absolute()
            if folder
            else shape.state_folder(config, bundle) / ("evaluation" * evaluates)
        )
        overrides = {key: value for key, value in arguments.overrides.items() if normal(key).split("::")[0] != OURS}
        return cls(Arguments(files, workflow, overrides), config, options, folder, evaluates)

    def named_device(self) -> str | None:
        """The device that an override such as `--device cuda:1` asks for."""
        device = str(self.arguments.overrides.get("device")).strip().lower()
        return device if re.fullmatch(r"cpu|cuda:\d+", device) else None

    def run(
        self,
        placement: Placement,
        elsewhere: str,
        env: Mapping[str, str] | None = None,
        addition: Addition | None = None,
    ) -> Report:
        """Train. `elsewhere` says how to choose another folder, for when this one is in use."""
        placement = within_reach(placement)
        if placement.workers > 1 and not self.evaluates:
            shape.check_divisible(self.config)
        addition = addition or Addition()
        main = partial(_work, self.arguments, addition, self.evaluates)
        job = {
            "env": env or {},
            "details": addition.details,
            "activity": "Evaluation" if self.evaluates else "Training",
        }
        scripts = shape.bundle_folder(Path(self.arguments.files[0]).parent).glob("scripts/**/*.py")
        files = [*self.arguments.files, *map(str, scripts)]
        training = Training(
            main, self.folder, self.options, placement, name="the bundle", elsewhere=elsewhere, pipeline=files, job=job
        )
        return run_training(training).report


def _work(arguments: Arguments, addition: Addition, evaluates: bool, context: WorkerContext) -> None:
    from monai_ddp_ext.bundle import engines, worker  # Only here, since they import MONAI.

    engines.on_trainer.extend(filter(None, [addition.on_trainer]))
    worker.work(arguments, replace(context, fingerprint=addition.fingerprint), evaluates)


def _warn_of_idle_overrides(config: Config, keys: list[str], files: list[str]) -> None:
    """MONAI takes a misspelt override for a new key, and trains as though it had not been given."""
    own = {OURS, "initialize", "run", "finalize", *(str(key) for name in files for key in read_file(name))}
    used = {referred.split("::")[0] for key, value in walk(config) for referred in references(key, value)}
    for key in keys:
        if "::" not in normal(key) and key not in own and key not in used:
            logger.warning("Nothing in the config uses --%s.%s", key, suggest(key, own, "--"))
