"""The classes and functions of the installed MONAI. They are read from its source, since importing it loads torch."""

import ast
import difflib
import re
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_DEFINITION = re.compile(r"^(?:class|def) ([A-Za-z]\w*)", re.MULTILINE)


@cache
def _files() -> dict[str, tuple[str, Path]]:
    """Each public name's module and file. Where there are several, the core's comes before that of `apps`."""
    spec = find_spec("monai")
    if spec is None or spec.origin is None:
        return {}
    root = Path(spec.origin).parent
    return {
        name: (".".join(path.relative_to(root.parent).with_suffix("").parts), path)
        for path in sorted(root.rglob("*.py"))
        for name in _DEFINITION.findall(path.read_text(encoding="utf-8"))
    }


def module_of(name: str) -> str | None:
    return _files()[name][0] if name in _files() else None


def suggest_name(typed: str) -> str:
    return _suggest(typed, _files())


def suggest_argument(owner: str, typed: str) -> str:
    if owner not in _files():
        return ""
    tree = ast.parse(_files()[owner][1].read_bytes())
    definitions = (node for node in tree.body if getattr(node, "name", None) == owner)
    return _suggest(typed, {node.arg for each in definitions for node in ast.walk(each) if isinstance(node, ast.arg)})


def _suggest(typed: str, known: Iterable[str]) -> str:
    """Stricter than `options.suggest`: among a thousand names, something is always half alike."""
    nearest = difflib.get_close_matches(typed, [name for name in known if name != typed], n=1, cutoff=0.75)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
