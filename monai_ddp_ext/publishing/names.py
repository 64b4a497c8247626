"""Naming cases by their image files, in a way that lasts when the studies folder moves."""

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Any

from monai_ddp_ext.data.cases import as_case


def case_file(case: Any) -> str:
    """Its image's path; or else its first text, or a checksum of a case that is in memory."""
    if isinstance(case, Mapping) and isinstance(case.get("image"), str | os.PathLike):
        return os.fspath(case["image"])
    plain = as_case(case)
    texts = (value for key in ("image", *plain) for value in plain.get(key, ()) if isinstance(value, str))
    return next(texts, None) or f"case {zlib.crc32(repr(plain).encode()):08x}"


def short_names(*groups: Iterable[str]) -> dict[str, str]:
    """For each path, its file's name, with as many folders as tell it from the others of its group."""
    parts = [{path: PureWindowsPath(path).parts or (path,) for path in group} for group in groups]
    depths: dict[str, int] = defaultdict(lambda: 1)
    for group in parts:
        namesakes = defaultdict(set)
        for each in group.values():
            namesakes[each[-1]].add(each)
        for name, paths in namesakes.items():
            while max(Counter(each[-depths[name] :] for each in paths).values()) > 1:
                depths[name] += 1
    return {path: "/".join(each[-depths[each[-1]] :]) for group in parts for path, each in group.items()}
