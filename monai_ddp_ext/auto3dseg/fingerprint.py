"""What tells one run of an algo's script from another, and where its record lies."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser

from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.data.cases import as_case
from monai_ddp_ext.training.cases import case_facts
from monai_ddp_ext.training.fingerprint import Facts, Fingerprint
from monai_ddp_ext.training.record import TrainingRecord
from monai_ddp_ext.training.settings import settings_of

SEARCH = "search"
_HOME = "monai_ddp"


def state_dir_of(algo_folder: Path, command: Command) -> Path:
    return algo_folder / _HOME / command.script.stem


def unfinished(algo_folder: Path) -> dict[Path, TrainingRecord]:
    """By state folder. An architecture search is not among them: it leaves the trained model alone."""
    folders = [folder for folder in algo_folder.glob(f"{_HOME}/*/") if folder.name != SEARCH]
    records = {folder: TrainingRecord.read(folder) for folder in folders}
    return {folder: record for folder, record in records.items() if record and record.status != "completed"}


def configs_fingerprint(algo_folder: Path) -> Fingerprint:
    """Templates rewrite their config files, so this is taken again as the training goes on."""
    facts: Facts = {}
    for path in sorted(algo_folder.glob("configs/*")):
        if path.name.endswith(("yaml", "json")):
            with suppress(OSError, ValueError, yaml.YAMLError):  # cut short by a kill, which the script will report
                facts |= settings_of(ConfigParser.load_config_file(path), path.stem)
    return {"config": facts}


def request_fingerprint(command: Command, config: ConfigParser) -> Fingerprint:
    fingerprint = {"training parameters": settings_of(command.without(["config_file"]).flags), "cases": {}}
    with suppress(OSError, ValueError, KeyError, TypeError):  # a template with other keys, or data that it will refuse
        root = config["data_file_base_dir"]
        for name, cases in ConfigParser.load_config_file(config["data_list_file_path"]).items():
            if name != "testing" and isinstance(cases, list):
                fingerprint["cases"] |= case_facts((as_case(_under(root, case)) for case in cases), f"{name} cases")
    return fingerprint


def _under(root: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _under(root, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_under(root, item) for item in value]
    return os.path.join(root, value) if isinstance(value, str) else value
