"""A `meta.yaml` as far as it can be read, and the means to complete it."""

import re
from collections.abc import Callable
from typing import Any

import yaml

Test = Callable[[Any], bool]
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ENTRY_START = re.compile(rb"(?<=\n)(?=[^\s\-'\"])")


class Document:
    """The readable `fields` of a YAML file, whose bytes are `raw` (None: no file).

    `problem` says why the file as a whole is unsound. `lost` names fields that had to be rebuilt, and `corrected`
    those whose right value is known, with the kind of damage and a detail.
    """

    def __init__(self, raw: bytes | None) -> None:
        self.raw = raw
        self.problem: str | None = None
        self.line: int | None = None
        self.lost: list[str] = []
        self.corrected: dict[str, tuple[str, str]] = {}
        self.unrecoverable = False
        self.fields = self._read(raw)

    def _read(self, raw: bytes | None) -> dict[str, Any]:
        if not raw or not raw.strip():
            self.problem = "the file is missing" if raw is None else "the file is empty"
            return {}
        fields = _parse(raw)
        # MLflow sorts the fields and ends the last line. An editor need do neither.
        if not raw.endswith((b"\n", b"\r")) and (fields is None or list(fields)[:-1] == sorted(list(fields)[:-1])):
            self.problem, self.line = "the file ends in mid-line", raw.count(b"\n") + 1
            # MLflow writes these fields last. Keep a truncated name rather than none.
            if fields is not None and raw.rpartition(b"\n")[2].startswith((b"name:", b"user_id:")):
                return fields
            raw = raw[: raw.rfind(b"\n") + 1]
            fields = _parse(raw)
        if fields is not None:
            return fields
        fields, line = {}, 1
        for entry in _ENTRY_START.split(raw):
            readable = _parse(entry)
            if readable is None and self.problem is None:
                self.problem, self.line = "not YAML in UTF-8", line
            fields.update(readable or {})
            line += entry.count(b"\n")
        self.problem = self.problem or "not YAML in UTF-8"
        return fields

    @property
    def broken(self) -> bool:
        return bool(self.problem or self.lost or self.unrecoverable)

    def need(self, key: str, test: Test, rebuild: Any) -> None:
        """Rebuild a field that is absent or fails `test`. `rebuild` is the value, or a function that gives it."""
        if key in self.fields:
            value = self.fields[key]
            if test(value):
                return
            for spelling in _spellings(value):
                if test(spelling):
                    return self.correct(key, spelling, "bad_field")
        self.fields[key] = rebuild() if callable(rebuild) else rebuild
        self.lost.append(key)

    def allow(self, key: str, test: Test, rebuild: Any = None) -> None:
        """As `need`, for a field that MLflow can do without. It may be among what a broken file lost."""
        if key in self.fields or self.broken:
            self.need(key, test, rebuild)

    def require(self, key: str, test: Test) -> None:
        """Mark the record as unrecoverable if this field fails `test`."""
        self.unrecoverable = self.unrecoverable or not test(self.fields.get(key))

    def pin(self, key: str, value: str | int, either_type: bool = False) -> None:
        """Set a field to the value that the folder's name or location dictates."""
        if key not in self.fields:
            self.need(key, is_text, value)
        elif self.fields[key] != value and not (either_type and str(self.fields[key]) == str(value)):
            self.correct(key, value, "wrong_id")

    def correct(self, key: str, value: Any, kind: str) -> None:
        self.corrected[key] = (kind, f"{key}: {str(self.fields.get(key))[:200]}")
        self.fields[key] = value

    def line_of(self, key: str) -> int | None:
        start = (b"\n" + (self.raw or b"")).find(b"\n%s:" % key.encode())
        return self.raw.count(b"\n", 0, start) + 1 if self.raw and start >= 0 else None

    def dump(self) -> bytes:
        return yaml.safe_dump(self.fields, allow_unicode=True, encoding="utf-8")


def _parse(raw: bytes) -> dict[str, Any] | None:
    try:
        content = yaml.load(raw.decode(), _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError):  # bad `!!tags` raise any of them
        return None
    return content if isinstance(content, dict) and all(isinstance(key, str) for key in content) else None


def _spellings(value: Any) -> list[Any]:
    """What someone who edited the file, or passed MLflow the wrong type, may have meant."""
    if isinstance(value, str):
        return [int(value)] if re.fullmatch(r"\d{1,18}", value) else [value.lower(), value.upper()]
    if isinstance(value, float) and abs(value) < 2**63:
        return [str(value), int(value)]
    return [] if value is None or isinstance(value, list | dict | bytes | set) else [str(value)]


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_name(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def is_whole(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


def is_text_map(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_text, value))


def optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def one_of(*values: Any) -> Test:
    return lambda value: type(value) is type(values[0]) and value in values
