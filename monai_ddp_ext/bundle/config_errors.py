"""In a worker: tracing an error back to the file and the key of the config that are at fault."""

import inspect
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle import ConfigItem

from monai_ddp_ext.bundle import shape
from monai_ddp_ext.bundle.arguments import Arguments
from monai_ddp_ext.bundle.config import (
    MISSING,
    SEPARATOR,
    Config,
    get,
    literal_path,
    normal,
    read_config,
    read_file,
    shown,
    walk,
)
from monai_ddp_ext.data.failing import frames
from monai_ddp_ext.diagnose.causes import classify
from monai_ddp_ext.diagnose.logs.patterns.config import AT_KEY, WRONG_ARGUMENT
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import suggest

_PATH_KEY = re.compile(r"(dir|folder|root|path|file|data_?list|json)$", re.IGNORECASE)
_OUTPUT_KEY = re.compile(r"cache|out|log|ckpt|save", re.IGNORECASE)


@contextmanager
def naming_keys(arguments: Arguments) -> Iterator[None]:
    """Replace an error that the config caused with one that says where. Any other passes through."""
    try:
        yield
    except Exception as error:
        mistake = None
        with suppress(Exception):  # The error must not be buried under one of ours.
            mistake = _mistake(error, read_config(arguments.files, arguments.overrides))
        if mistake is None:
            raise
        key, what = mistake
        named = UsageError(f"{AT_KEY}'{shown(key)}' of {_source(key, arguments)}: {what}")
        raise named.with_traceback(frames.chain(error)[-1].__traceback__) from None


def _mistake(error: Exception, config: Config) -> tuple[str, str] | None:
    """The key, and what is wrong with it."""
    cause = classify("".join(traceback.format_exception(error)))
    if cause is None:
        return None
    if cause.name in ("empty_batch", "bad_case", "config_error") and (missing := _missing_data(config)):
        key, path = missing
        if cause.name == "empty_batch" or path.name in str(frames.chain(error)[-1]):
            return key, f"{path} does not exist.{_nearest_path(path)}"
    calls = frames.calls(error)
    items = [call["self"] for call in frames.methods_of(ConfigItem, calls)]
    if cause.name not in ("config_error", "version_mismatch") or not items:
        return None
    key, inner = normal(items[-1].get_id()), frames.chain(error)[-1]
    what = f"{type(inner).__name__}: {inner}".rstrip(".") + "."
    if unknown := re.search(r"Cannot locate class or function path: '(.*)'", what):
        key = re.sub(f"({SEPARATOR}ddp_ext_make)?$", f"{SEPARATOR}_target_", key, count=1)
        module, _, name = unknown[1].rpartition(".")
        if module and (found := locate(module)):
            what += suggest(name, dir(found), f"{module}.")
    elif (wrong := re.search(WRONG_ARGUMENT, what)) and get(config, f"{key}{SEPARATOR}{wrong[1]}") is not MISSING:
        key = f"{key}{SEPARATOR}{wrong[1]}"
        if cause.name == "config_error" and "Did you mean" not in what:
            what += suggest(wrong[1], _parameters(calls))
    elif "run(" in str(items[-1].get_config()) and not isinstance(inner, NameError | SyntaxError):
        return None  # The whole training runs inside that expression.
    return (key, what) if get(config, key) is not MISSING else None


def _parameters(calls: list[frames.Variables]) -> list[str]:
    """Those of the innermost component that MONAI was building."""
    called = next(call.get("ddp_ext_make") or call["component"] for call in reversed(calls) if _is_building(call))
    called = getattr(called, "func", called)
    kinds: Any = called.__mro__[:-1] if isinstance(called, type) else [called]
    return [name for kind in kinds for name in inspect.signature(kind).parameters if name not in ("args", "kwargs")]


def _is_building(call: frames.Variables) -> bool:
    return "ddp_ext_make" in call or ("component" in call and "kwargs" in call)


def _missing_data(config: Config) -> tuple[str, Path] | None:
    """The key of a folder or file that a data loader needs, and that is not there."""
    loaders = [key for key, _ in walk(config) if key.endswith(("train_data_loader", "val_data_loader"))]
    needed = shape.needed_keys(config, loaders)
    keys = dict.fromkeys(key for start in needed for key, _ in walk(get(config, start), start))
    paths = {key: literal_path(config, key) for key in keys if _PATH_KEY.search(key) and not _OUTPUT_KEY.search(key)}
    missing = [(key, Path(path).absolute()) for key, path in paths.items() if path and not os.path.exists(path)]
    return min(missing, key=lambda each: len(each[1].parts), default=None)


def _nearest_path(path: Path) -> str:
    folder = next(parent for parent in path.parents if parent.is_dir())
    return suggest(path.relative_to(folder).parts[0], os.listdir(folder), os.path.join(folder, ""))


def _source(key: str, arguments: Arguments) -> str:
    """Where the key was last set."""

    def sets(entries: Config) -> bool:
        for name, value in entries.items():
            name = normal(str(name)).removeprefix("+")
            below = key.removeprefix(name + SEPARATOR)
            if name == key or (below != key and (isinstance(value, list) or get(value, below) is not MISSING)):
                return True
        return False

    if sets(arguments.overrides):
        return "the overrides"
    return next((name for name in reversed(arguments.files) if sets(read_file(name))), arguments.files[0])
