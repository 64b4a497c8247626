"""Building the network that a MONAI Label app trains, for `monai-ddp inspect`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from monai_ddp_ext.compat import monailabel as label_compat
from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.inspection.probe import Subject
from monai_ddp_ext.label.apps import load_app
from monai_ddp_ext.options import clean, suggest

# The sample apps otherwise download weights, and load tools that have no bearing on a network's graph.
_OFFLINE = {"use_pretrained_model": "false", "sam2": "false", "scribbles": "false"}


def app_network(folder: Path, model: str | None, conf: Mapping[str, str]) -> Subject:
    """The network of the app's trainer `model`, which may be left out if there is only one."""
    conf = {**_OFFLINE, **({"models": model.strip()} if model else {}), **conf}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as studies:
        try:
            app = load_app(folder, studies, conf)
            label_compat.APP.require(app)
            trainers = app._trainers
        except DDPExtError:
            raise
        except SystemExit:
            raise UsageError(f"The app in {folder} did not start. Name one of its models with --model.") from None
        except Exception as failure:
            raise UsageError(
                f"The app in {folder} did not start ({type(failure).__name__}: {failure}). "
                "Give the conf that it needs with --set KEY=VALUE."
            ) from failure
    chosen = [name for name in trainers if model is None or clean(name) == clean(model)]
    if len(chosen) != 1:
        problem = f"trains no model '{model}'.{suggest(model, trainers)}" if model else "does not train one model."
        raise UsageError(f"The app in {folder} {problem} --model takes: {', '.join(trainers) or 'none'}.")
    task = trainers[chosen[0]]

    if hasattr(task, "bundle_config_path"):
        from monai_ddp_ext.bundle.inspection import bundle_network

        return bundle_network(Path(task.bundle_config_path), None, {})

    from monailabel.tasks.train.basic_train import BasicTrainTask, Context

    if not isinstance(task, BasicTrainTask):
        raise UsageError(
            f"'{chosen[0]}' is trained by {type(task).__name__}, which is not a BasicTrainTask and does not show its "
            "network. Give the network's import path instead."
        )
    context = Context()
    context.device, context.request = torch.device("cpu"), {}
    return Subject(task.network(context))
