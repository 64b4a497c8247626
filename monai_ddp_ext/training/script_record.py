"""`script.json`: how far a script under `--resume` has got. It exists until the script has run to its end."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.checkpoint.files import FORMAT, check_format

_FILE = "script.json"


@dataclass
class ScriptRecord:
    seed: int
    completed: list[int] = field(default_factory=list)
    """Which of its calls of a trainer's `run` have trained to their end, counted from 0."""

    @classmethod
    def read(cls, state_dir: Path) -> "ScriptRecord | None":
        try:
            content = json.loads((state_dir / _FILE).read_bytes())
            record = cls(int(content["seed"]), list(content["completed"]))
            content["format"] = int(content["format"])
        except (OSError, ValueError, TypeError, KeyError):
            return None
        check_format(content, state_dir / _FILE)
        return record

    def write(self, state_dir: Path) -> None:
        state_dir.mkdir(parents=True, exist_ok=True)
        write_json(state_dir / _FILE, {"format": FORMAT, **asdict(self)})

    @staticmethod
    def remove(state_dir: Path) -> None:
        with suppress(FileNotFoundError):
            (state_dir / _FILE).unlink()
