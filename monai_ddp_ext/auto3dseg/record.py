"""What is known about the latest run of one of an algo's scripts: whether it finished, and what it has saved."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.errors import UsageError

FORMAT = 1
FILE = "training.json"
SEARCH = "search"
_HOME = "monai_ddp"


@dataclass
class Record:
    request: int
    """Changes with the command and the cases."""
    configs: int
    """Changes with the config files. Templates rewrite those, so it is taken again as the training goes on."""
    finished: bool = False
    saved: list[str] = field(default_factory=list)
    """The files that this training has saved, newest last. Others beside them are from an earlier one."""
    run: dict[str, Any] | None = None
    """The MLflow run, at the last save."""

    @classmethod
    def read(cls, state_dir: Path) -> "Record | None":
        try:
            content = json.loads((state_dir / FILE).read_bytes())
            if (version := content.pop("format")) <= FORMAT:
                return cls(**content)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            return cls(0, 0)  # of no request, and not known to have finished
        raise UsageError(
            f"{state_dir / FILE} has format {version}, and this version reads {FORMAT}. Upgrade monai-ddp-ext."
        )

    def write(self, state_dir: Path) -> None:
        state_dir.mkdir(parents=True, exist_ok=True)
        write_json(state_dir / FILE, {"format": FORMAT, **asdict(self)})


def state_dir_of(algo_folder: Path, command: Command) -> Path:
    return algo_folder / _HOME / command.script.stem


def unfinished(algo_folder: Path) -> dict[Path, Record]:
    """By state folder. An architecture search is not among them: it leaves the trained model alone."""
    records = {folder: Record.read(folder) for folder in algo_folder.glob(f"{_HOME}/*/") if folder.name != SEARCH}
    return {folder: record for folder, record in records.items() if record and not record.finished}


def configs_digest(algo_folder: Path) -> int:
    files = sorted(path for path in algo_folder.glob("configs/*") if path.name.endswith(("yaml", "json")))
    return zlib.crc32(b"".join(path.read_bytes() for path in files))


def request_digest(command: Command, config: ConfigParser) -> int:
    facts: list[Any] = [sorted(command.flags.items())]
    with suppress(OSError, ValueError, KeyError, TypeError):  # a template with other keys, or data that it will refuse
        cases = ConfigParser.load_config_file(config["data_list_file_path"])
        cases.pop("testing", None)
        facts += [cases, list(_file_marks(cases, config["data_file_base_dir"]))]
    return zlib.crc32(json.dumps(facts, default=str).encode())


def _file_marks(value: Any, root: str) -> Iterator[tuple[int, int]]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _file_marks(item, root)
    elif isinstance(value, str) and os.path.isfile(path := os.path.join(root, value)):
        status = os.stat(path)
        yield status.st_size, status.st_mtime_ns
