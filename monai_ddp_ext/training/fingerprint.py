"""What tells one training from another, and saying in words what differs."""

import zlib
from typing import Any

Facts = dict[str, str]
Fingerprint = dict[str, Facts]
"""By topic, such as "optimizer", then by name, such as "lr". No fact depends on where the files lie."""

_CHECKSUM = "#"
_NAMES_SHOWN = 3


def checksum(content: Any) -> str:
    """A fact that can be compared, but not shown."""
    return f"{_CHECKSUM}{zlib.crc32(repr(content).encode(errors='backslashreplace')):08x}"


def changes(earlier: Fingerprint, now: Fingerprint) -> list[str]:
    """A phrase for each topic that differs. A fact that only one side has cannot be compared, and is no change."""
    phrases = []
    for topic, facts in now.items():
        before = earlier.get(topic, {})
        names = [name for name, value in facts.items() if before.get(name, value) != value]
        details = [_detail(name, before[name], facts[name]) for name in names[:_NAMES_SHOWN]]
        details += [f"and {len(names) - _NAMES_SHOWN} more"] * (len(names) > _NAMES_SHOWN)
        if names:
            phrases.append(f"its {topic} changed ({', '.join(details)})")
    return phrases


def _detail(name: str, before: str, now: str) -> str:
    if before.startswith(_CHECKSUM) or now.startswith(_CHECKSUM):
        return name or "its keys"
    return f"{name} from {before} to {now}".strip()
