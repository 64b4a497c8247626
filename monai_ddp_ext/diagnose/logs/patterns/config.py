"""Mistakes in a bundle's config. In a supervised bundle, `bundle.config_errors` adds the file and the key."""

import re

from monai_ddp_ext.diagnose import monai_names
from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText, innermost

AT_KEY = "At the key "
"""How a message starts to which the file and the key were added."""
NOT_INSTANTIATED = r"Failed to instantiate (component \W?([\w.]*\w)|ConfigComponent|\{)"
WRONG_ARGUMENT = r"got an unexpected keyword argument \W?(\w+)"
_NO_TARGET = r"Cannot locate class or function path: \W?([\w.]*\w)"


def callee(error: ErrorText) -> str | None:
    """The class or function that refused its arguments. Before Python 3.10, the message says only `__init__()`."""
    if called := re.search(r"(\w+)\.\w+\(\) (?:got|missing)|\b(?!_*init)(\w+)\(\) (?:got|missing)", error.message):
        return called[1] or called[2]
    component = re.search(NOT_INSTANTIATED, error.whole)
    return component[2].rpartition(".")[2] if component and component[2] else None


def check_arguments(error: ErrorText) -> Advice:
    name, wrong = callee(error), re.search(WRONG_ARGUMENT, error.message)
    if wrong and AT_KEY in error.message:
        return Advice("Correct that key, or remove it.")
    if name and wrong:
        near = "" if "Did you mean" in error.message else monai_names.suggest_argument(name, wrong[1])
        return Advice(f"{name} has no argument {wrong[1]}: correct that key in the config, or remove it.{near}")
    above = " Its own error stands higher up in the log." if re.search(NOT_INSTANTIATED, error.message) else ""
    return Advice(f"Check the arguments that the config gives to {name or 'that component'}.{above}")


def _target(error: ErrorText) -> Advice:
    found = re.search(_NO_TARGET, error.message, re.IGNORECASE)
    path = found[1] if found else ""
    module, _, name = path.rpartition(".")
    if "Did you mean" in error.message:
        return Advice("Correct that _target_.")
    if module and not module.startswith("monai"):
        return Advice(
            f"Check the spelling of the _target_ {path}, and that {module} can be imported. For a bundle's own "
            "scripts, add the bundle's folder to PYTHONPATH."
        )
    if known := monai_names.module_of(name):
        return Advice(f"Write that _target_ in full, as {known}.{name}. If that fails too, upgrade MONAI.")
    return Advice(
        f"MONAI has no {name}.{monai_names.suggest_name(name)} A _target_ from another package needs its full path."
    )


def _reference(error: ErrorText) -> Advice:
    near = re.search(r"did you mean '([\w:#]+)'", error.related)
    hint = f" Did you mean '{near[1].replace('::', '#')}'?" if near else ""
    return Advice(f"Correct that name, or list the config file that defines it in --config_file.{hint}")


_COMPONENT = ErrorPattern("config_error", NOT_INSTANTIATED, remedy=check_arguments)


def of_component(error: ErrorText) -> ErrorPattern | None:
    """For an error with which a component of a config refused its arguments."""
    if AT_KEY in error.message:
        return _COMPONENT
    is_refusal = re.match(r"(Type|Value|FileNotFound|NotADirectory)Error", error.message)
    return _COMPONENT if is_refusal and re.search(NOT_INSTANTIATED, error.related) else None


PATTERNS = (
    ErrorPattern("config_error", _NO_TARGET, remedy=_target),
    ErrorPattern(
        "config_error",
        r"the referring item \S+ is not defined|is not found in the config resolver|can not find expected ID"
        r"|run ID \S+ doesn.t exist in the config|^KeyError\W+query key: ",
        remedy=_reference,
    ),
    ErrorPattern(
        "config_error",
        r"Data ?list file .{0,400}(does not exist|is not found)|Datalist file is not found"
        r"|Cannot find the (logging |metadata )?config file|Cannot find dataset directory"
        rf"|Root directory .{{0,40}}must be a dir|{AT_KEY}.{{1,600}} does not exist",
        remedy="Correct that path, in the config or with an override such as --dataset_dir. A relative path starts at "
        "the working directory.",
    ),
    ErrorPattern(
        "config_error",
        r"detected circular references|only support JSON or YAML config|unknown file input: |Config keys are missing"
        r"|Data list \S+ not specified in|Datalist files has no training key|Fold numbers are not continuous"
        rf"|num_fold is greater than the maximum fold|is out of the range of config content|{AT_KEY}\S+ of ",
    ),
    ErrorPattern(
        "config_error",
        r"^(Name|Syntax)Error",
        where=r"config_item\.py.* in evaluate\n.*\n" + innermost("File .<string>"),
        remedy="Correct that expression in the config. Another key is written @key, and a module needs a '$import'.",
    ),
)
