"""Installed versions, from metadata, since importing these libraries takes seconds."""

import re
from importlib import metadata
from typing import NamedTuple


class Supported(NamedTuple):
    oldest: str
    newest: str
    """The newest series that the tests have run on."""
    aliases: tuple[str, ...] = ()
    """Other distributions of the same package."""


# A test holds these equal to the bounds in pyproject.toml and to the stacks in requirements/versions.txt.
SUPPORTED = {
    "torch": Supported("2.4", "2.15"),
    "monai": Supported("1.3", "1.6", ("monai-weekly",)),
    "pytorch-ignite": Supported("0.4.11", "0.5"),
    "mlflow": Supported("2.15", "3.18", ("mlflow-skinny",)),
    "monailabel": Supported("0.8.5", "0.8", ("monailabel-weekly",)),
}


def version_text(library: str) -> str:
    """Empty if it is not installed, or runs from a source folder."""
    for name in (library, *(SUPPORTED[library].aliases if library in SUPPORTED else ())):
        for distribution in metadata.distributions(name=name):
            return distribution.version or ""
    return ""


def version(library: str) -> tuple[int, ...]:
    return release(version_text(library))


def release(text: str) -> tuple[int, ...]:
    """(2, 6, 0) for "2.6.0a0+ecf3bae.nv25.01". A pre-release counts as its release."""
    numbers = re.match(r"\d+(\.\d+)*", text)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
