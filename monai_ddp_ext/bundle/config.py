"""A bundle's config as plain data: merged as MONAI merges it, and searched without evaluating anything."""

import ast
import copy
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import suggest

Config = dict[str, Any]

MISSING: Any = object()
SEPARATOR = "::"
_REFERENCE = re.compile(r"@(\w*(?:::\w*)*)")
_MACRO = re.compile(r"%(.*\.(?:json|yaml|yml)(?=::|$))?(?:(?(1)::)(.*))?", re.IGNORECASE | re.DOTALL)


def read_file(path: str | Path) -> Config:
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".yaml", ".yml"):
        raise UsageError(f"The config file {path} must end in .json, .yaml or .yml.")
    try:
        text = Path(path).read_text(encoding="utf-8")
        content = json.loads(text) if suffix == ".json" else yaml.safe_load(text)
    except OSError as failure:
        raise UsageError(f"The config file {Path(path).absolute()} cannot be read: {failure.strerror}.") from None
    except (ValueError, yaml.YAMLError) as failure:
        raise UsageError(f"The config file {path} is not valid {suffix[1:].upper()} in UTF-8: {failure}") from None
    if not isinstance(content, dict):
        raise UsageError(f"The config file {path} holds no keys with values, so it is not a bundle's config.")
    return content


def read_config(files: Iterable[str | Path], overrides: Mapping[str, Any] | None = None) -> Config:
    """The files merged in order, then the overrides, with macros expanded."""
    config: Config = {}
    for path in files:
        for key, value in read_file(path).items():
            _merge(config, str(key), value, f"{path} sets")
    for key, value in (overrides or {}).items():
        _put(config, key, copy.deepcopy(value), "An override sets")
    for key, value in list(walk(config)):
        if isinstance(value, str) and (macro := _MACRO.fullmatch(_absolute(key, value))):
            source = read_file(macro[1]) if macro[1] else config
            copied = get(source, macro[2]) if macro[2] else source
            if copied is MISSING:
                raise UsageError(f"'{shown(key)}' copies '{value}', but {missing_key(source, macro[2])}")
            _put(config, key, copy.deepcopy(copied), "A macro sets")
    return config


def _merge(config: Config, key: str, value: Any, who: str) -> None:
    earlier = get(config, key[1:]) if key.startswith("+") else MISSING
    if earlier is MISSING:
        _put(config, key.removeprefix("+"), value, who)
    elif isinstance(earlier, dict) and isinstance(value, dict):
        earlier.update(value)
    elif isinstance(earlier, list) and isinstance(value, list):
        earlier.extend(value)
    else:
        raise UsageError(f"{who} '{key}', but only two lists or two dicts can be merged.")


def _put(config: Config, key: str, value: Any, who: str) -> None:
    parent, _, last = normal(key).rpartition(SEPARATOR)
    holder = get(config, parent) if parent else config
    if isinstance(holder, dict):
        holder[last] = value
    elif isinstance(holder, list) and get(holder, last) is not MISSING:
        holder[int(last)] = value
    elif holder is MISSING or isinstance(holder, list):
        raise UsageError(f"{who} '{shown(key)}', but {missing_key(config, key)}")
    else:
        raise UsageError(f"{who} '{shown(key)}', but '{shown(parent)}' is {holder!r}, which has no keys.")


def normal(key: str) -> str:
    return key.replace("#", SEPARATOR)


def shown(key: str) -> str:
    return key.replace(SEPARATOR, "#")


def get(config: Any, key: str) -> Any:
    """The value at a key such as `train#handlers#0`, or `MISSING`."""
    for part in normal(key).split(SEPARATOR):
        try:
            config = config[int(part)] if isinstance(config, list) else config[part]
        except (LookupError, TypeError, ValueError):
            return MISSING
    return config


def missing_key(config: Config, key: str) -> str:
    """The end of a sentence that names the first part of `key` that is not there."""
    parts = normal(key).split(SEPARATOR)
    depth = next(n for n in range(len(parts)) if get(config, SEPARATOR.join(parts[: n + 1])) is MISSING)
    holder = get(config, SEPARATOR.join(parts[:depth])) if depth else config
    prefix = "".join(f"{part}#" for part in parts[:depth])
    near = suggest(parts[depth], map(str, holder), prefix) if isinstance(holder, dict) else ""
    return f"the config has no key '{prefix}{parts[depth]}'.{near}"


def walk(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in `value` with its key, parents first."""
    if key:
        yield key, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, f"{key}{SEPARATOR}{name}" if key else str(name))


def target(value: Any) -> str:
    """The class or function that a component names, without its module. Empty for anything else."""
    return str(value.get("_target_", "")).rpartition(".")[2] if isinstance(value, dict) else ""


def is_expression(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("$")


def references(key: str, value: Any) -> list[str]:
    """The keys that the text at `key` refers to."""
    if not isinstance(value, str):
        return []
    text = _absolute(key, value)
    return list(filter(None, _REFERENCE.findall(text))) if is_expression(text) or _REFERENCE.fullmatch(text) else []


def _absolute(key: str, text: str) -> str:
    """`@#x` is a sibling of `key`, `@##x` a sibling of its parent, and so on."""

    def from_top(match: re.Match[str]) -> str:
        parents = key.split(SEPARATOR)[: -match[2].count(SEPARATOR)]
        return match[1] + "".join(parent + SEPARATOR for parent in parents)

    return re.sub(r"([@%])((?:::)+)", from_top, normal(text))


def origin(config: Config, key: str) -> str:
    """The key at the end of a chain of plain references."""
    seen = set()
    while key not in seen and not is_expression(value := get(config, key)) and (referred := references(key, value)):
        seen.add(key)
        key = referred[0]
    return key


def literal_path(config: Config, key: str) -> str | None:
    """The text at `key`, if it is only joined from other text. None if it takes running code to know."""

    def text_at(key: str) -> str:
        value = get(config, key := origin(config, key))
        if not is_expression(value):
            return os.fspath(value)
        source = _REFERENCE.sub(lambda match: f"config[{match[1]!r}]", _absolute(key, value)[1:].strip())
        return text_of(ast.parse(source, mode="eval").body)

    def text_of(node: ast.expr) -> str:
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Subscript(ast.Name("config"), ast.Constant(str(name))):
                return text_at(name)
            case ast.BinOp(left, ast.Add(), right):
                return text_of(left) + text_of(right)
            case ast.Call(function, parts) if ast.unparse(function) == "os.path.join":
                return os.path.join(*map(text_of, parts))
        raise TypeError

    with suppress(TypeError, SyntaxError, RecursionError):
        return text_at(key)
    return None
