"""`python -m monai.bundle run`'s arguments, read as it reads them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ddp_ext.bundle.config import read_file
from monai_ddp_ext.errors import UsageError

# In the order of `monai.bundle.run`'s signature.
POSITIONAL = ("run_id", "init_id", "final_id", "meta_file", "config_file", "logging_file", "tracking", "args_file")
_OF_THE_WORKFLOW = (*POSITIONAL, "workflow_type", "properties_path")


@dataclass(frozen=True)
class Arguments:
    files: list[str]
    workflow: dict[str, Any] = field(default_factory=dict)
    """`ConfigWorkflow`'s other named arguments."""
    overrides: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Arguments":
        given = read_file(keywords["args_file"]) if keywords.get("args_file") else {}
        for key, value in keywords.items():
            if value is not None and key != "args_file":  # MONAI, too, takes None for "not given".
                _update(given, key, value)
        if given.pop("workflow_name", "ConfigWorkflow") != "ConfigWorkflow":
            raise UsageError("A workflow class is not a config. Start it with `monai-ddp run -m monai.bundle`.")
        workflow = {name: given.pop(name) for name in _OF_THE_WORKFLOW if name in given}
        files = _file_names(workflow.pop("config_file", ()))
        if not files:
            raise UsageError("Name the bundle's config, as in --config_file configs/train.json.")
        if str(workflow.get("tracking")).strip().lower() in ("none", "", "false"):
            workflow.pop("tracking", None)
        elif str(workflow["tracking"]).strip().lower() == "mlflow":
            workflow["tracking"] = "mlflow"
        elif not (isinstance(workflow["tracking"], dict) or Path(str(workflow["tracking"])).is_file()):
            raise UsageError(f"--tracking cannot be '{workflow['tracking']}'. Use mlflow, or a file of settings.")
        if isinstance(logging_file := workflow.get("logging_file"), str) and not Path(logging_file).is_file():
            raise UsageError(f"The logging file {Path(logging_file).absolute()} does not exist.")
        return cls(files, workflow, given)

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Arguments":
        import fire

        found: dict[str, Any] = {}

        def run(*values: Any, **keywords: Any) -> None:
            free = [name for name in POSITIONAL if name not in keywords]
            if len(values) > len(free):
                raise UsageError(f"'{values[len(free)]}' belongs to no option. Put a value with spaces in quotes.")
            found.update(zip(free, values, strict=False), **keywords)

        # Fire treats these as separators, and would read what follows as its own flags.
        if stray := {"-", "--"}.intersection(words):
            raise UsageError(f"'{stray.pop()}' is not an argument of a bundle. Write an override as --key value.")
        fire.Fire(run, command=list(words))
        if _looks_like_config(found.get("run_id")):
            raise _several_files()
        return cls.from_keywords(found)


def _update(given: dict[str, Any], key: str, value: Any) -> None:
    name = key.removeprefix("+")
    if isinstance(value, dict) and isinstance(given.get(name), dict):
        for inner, item in value.items():
            _update(given[name], inner, item)
    elif name != key and isinstance(value, list) and isinstance(given.get(name), list):
        given[name] += value
    else:
        given[name] = value


def _file_names(given: Any) -> list[str]:
    """One name, a list, or a list that lost its quotes to the shell."""
    if not isinstance(given, list | tuple):
        given = [given] if Path(str(given)).is_file() else re.split(r"[,;]", str(given).strip().strip("[]()"))
    names = (str(name).strip().strip("'\"") for name in given)
    return [str(Path(name).expanduser()) for name in names if name]


def _looks_like_config(value: Any) -> bool:
    return str(value).lower().rstrip("]'\", ").endswith((".json", ".yaml", ".yml"))


def _several_files() -> UsageError:
    return UsageError("Config files follow --config_file as one argument: --config_file \"['a.json','b.json']\".")
