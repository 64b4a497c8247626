"""Whether the installed libraries are ones that we support, and fit each other. Reads metadata; imports none."""

import re
from collections.abc import Mapping
from importlib import metadata
from typing import Literal

from monai_ddp_ext.compat.installed import SUPPORTED, release

Problem = tuple[Literal["warning", "error"], str]


def installed() -> dict[str, str]:
    """Versions by distribution. A library that runs from a source folder has none."""
    names = [name for main, supported in SUPPORTED.items() for name in (main, *supported.aliases)]
    found = {}
    for name in (*names, "torchvision", "pydicom"):
        for distribution in metadata.distributions(name=name):
            found[name] = distribution.version or ""
            break
    return found


def torch_for_torchvision() -> str | None:
    """The one torch that the installed torchvision was compiled against."""
    for distribution in metadata.distributions(name="torchvision"):
        pins = (re.match(r"torch ?\(?==([\d.]+)", requirement) for requirement in distribution.requires or ())
        return next((pin[1] for pin in pins if pin), None)
    return None


def problems(versions: Mapping[str, str], torchvision_needs: str | None = None) -> list[Problem]:
    found: list[Problem] = []
    for main, supported in SUPPORTED.items():
        name = next((name for name in (main, *supported.aliases) if name in versions), main)
        numbers, newest = release(versions.get(name, "")), release(supported.newest)
        if not any(numbers):  # absent, or built from a checkout with no tag
            continue
        if numbers < release(supported.oldest):
            # The workers cannot be started on an older torch. A job may well use none of the other libraries.
            fatal = main == "torch"
            consequence = "is too old" if fatal else "is not supported, and training that uses it may go wrong"
            upgrade = f"pip install '{main}>={supported.oldest}'"
            found.append(("error" if fatal else "warning", f"{name} {versions[name]} {consequence}. Run: {upgrade}"))
        elif numbers[: len(newest)] > newest:
            advice = f"If training misbehaves, run: pip install '{main}=={supported.newest}.*'"
            found.append(
                ("warning", f"{name} {versions[name]} is newer than any that monai-ddp was tested on. {advice}")
            )
    return found + [("warning", clash) for clash in _clashes(versions, torchvision_needs)]


def _clashes(versions: Mapping[str, str], torchvision_needs: str | None) -> list[str]:
    clashes = [
        f"{name} and {name}-weekly are both installed, over each other's files. Uninstall both, then install one."
        for name in ("monai", "monailabel")
        if name in versions and f"{name}-weekly" in versions
    ]
    torch = versions.get("torch")
    if torch and torchvision_needs and release(torch)[:2] != release(torchvision_needs)[:2]:
        clashes.append(
            f"torchvision {versions.get('torchvision')} was built for torch {torchvision_needs}, not {torch}, which "
            f"can break `import monai`. Run: pip install -U torchvision 'torch=={torch}'"
        )
    if "monailabel" in versions and release(versions.get("pydicom", "")) >= (3,):
        clashes.append(f"MONAI Label may not start with pydicom {versions['pydicom']}. Run: pip install 'pydicom<3'")
    return clashes
