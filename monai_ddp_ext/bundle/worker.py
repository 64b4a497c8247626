"""One worker of a bundle's training."""

import copy
import logging
import sys
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS

from monai_ddp_ext.bundle.arguments import Arguments
from monai_ddp_ext.bundle.config_errors import naming_keys
from monai_ddp_ext.bundle.protection import protect
from monai_ddp_ext.bundle.shape import OURS, bundle_folder
from monai_ddp_ext.training.context import WorkerContext


def work(arguments: Arguments, context: WorkerContext, evaluates: bool = False) -> None:
    """What `monai.bundle.run` does with the overlay, except that an error in applying it keeps its type."""
    sys.path.insert(1, str(bundle_folder(Path(arguments.files[0]).parent)))  # Tracking already imports `scripts`.
    named, ours = (
        dict(arguments.workflow),
        context.options.model_dump(include={"mode", "store", "resume", "cases", "checkpoint_every"}),
    )
    if named.get("tracking") == "mlflow":
        named["tracking"], ours["tracking"] = _mlflow_for_any_shape(), {"trainer": [], "validator": []}
    workflow = ConfigWorkflow(arguments.files, **named, **{OURS: ours, **arguments.overrides})
    logging.basicConfig(level=logging.INFO, format="%(asctime)s - %(name)s - %(levelname)s - %(message)s")
    protect(workflow.parser, workflow.config_root_path, context.state_dir, context.fingerprint, evaluates)
    with naming_keys(arguments):
        workflow.initialize()
        workflow.run()
    workflow.finalize()


def _mlflow_for_any_shape() -> dict[str, Any]:
    """MONAI's settings, but its handlers go into lists of ours: it finds only `train#trainer` and its like."""
    settings: dict[str, Any] = copy.deepcopy(DEFAULT_MLFLOW_SETTINGS)
    del settings["configs"]["evaluator"]
    lists = {engine: {"id": OURS, "handlers": f"{OURS}::tracking::{engine}"} for engine in ("trainer", "validator")}
    return {**settings, "handlers_id": lists}
