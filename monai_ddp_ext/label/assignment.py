"""What the workers of one training are handed, and running them under the supervisor."""

import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from monai_ddp_ext.devices import Placement
from monai_ddp_ext.errors import TrainingFailed, UsageError
from monai_ddp_ext.launch import Job, supervise
from monai_ddp_ext.options import Options


@dataclass(frozen=True)
class Assignment:
    task: Any
    request: dict[str, Any]
    options: Options
    datalist: list[Any]
    train_cases: list[Any]
    val_cases: list[Any]
    seed: int

    def run(self, placement: Placement, folder: Path, env: dict[str, str]) -> dict[str, Any]:
        """Train, and return this training's statistics. Raises `TrainingFailed` unless it finished."""
        path = folder / "assignment.pickle"
        result = path.with_suffix(".result")
        result.unlink(missing_ok=True)
        # Bytes, since torch's own pickler would share the network's tensors between the workers.
        # cloudpickle, since classes in an app's main.py cannot be imported by name.
        try:
            content = cloudpickle.dumps(self)
        except (TypeError, pickle.PicklingError) as failure:
            raise UsageError(
                f"{type(self.task).__name__} cannot be sent to a worker process ({failure}). Create that object inside "
                f"one of the task's methods, or set `--conf ddp_ext.{self.request.get('model', 'MODEL')} false`."
            ) from None
        job = Job(
            argv=["-m", "monai_ddp_ext.label.worker", str(path)],
            placement=placement,
            state_dir=folder,
            max_restarts=self.options.max_restarts,
            hang_timeout=self.options.hang_timeout,
            env={**env, "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path)))},
        )
        try:
            path.write_bytes(content)
            supervise(job).raise_unless_finished()
            if not result.exists():
                raise TrainingFailed("Training failed: the app's own code ended the workers before the last epoch.")
            stats: dict[str, Any] = pickle.loads(result.read_bytes())
            return stats
        finally:
            path.unlink(missing_ok=True)
            result.unlink(missing_ok=True)
