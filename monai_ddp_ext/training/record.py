"""`training.json`: which training has a state folder, and how far it got. `docs/formats.md` describes the format."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.checkpoint.files import FORMAT, Checkpoints, check_format
from monai_ddp_ext.training.fingerprint import Fingerprint

RECORD_FILE = "training.json"
Ending = Literal["completed", "interrupted"]


@dataclass
class TrainingRecord:
    status: Literal["running"] | Ending = "running"
    """It stays "running" after a crash."""
    job: str | None = None
    seed: int | None = None
    fingerprint: Fingerprint = field(default_factory=dict)
    # For a script that saves its own checkpoints, as Auto3DSeg's do:
    saved: list[str] = field(default_factory=list)
    """The files that this training has saved, newest last. Others beside them are from an earlier one."""
    run: dict[str, Any] | None = None
    """The MLflow run, at the last save."""

    @classmethod
    def read(cls, state_dir: Path) -> "TrainingRecord | None":
        path = state_dir / RECORD_FILE
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format")
            if version == 1:  # Only Auto3DSeg's. Its checksums held absolute paths, so they cannot be compared.
                return cls(
                    "completed" if content["finished"] else "running", saved=content["saved"], run=content["run"]
                )
            if version <= FORMAT:
                return cls(**content)
        except FileNotFoundError:
            return cls("completed") if Checkpoints(state_dir).metadata("finished") else None  # format 1's marker
        except (ValueError, TypeError, KeyError, AttributeError):
            return cls()  # damaged, so not known to have been completed
        check_format({"format": version}, path)
        return None

    def write(self, state_dir: Path) -> None:
        state_dir.mkdir(parents=True, exist_ok=True)
        write_json(state_dir / RECORD_FILE, {"format": FORMAT, **asdict(self)})


def unfinished_seed(state_dir: Path) -> int | None:
    """The seed of an unfinished training in this folder, or in that of one of a bundle's several trainers."""
    records = map(TrainingRecord.read, [state_dir, *sorted(state_dir.glob("trainer_*/"))])
    return next((record.seed for record in records if record and record.status != "completed"), None)
