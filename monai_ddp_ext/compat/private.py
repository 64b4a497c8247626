"""Checking, before a training starts, that a library still has the private names that a feature uses."""

import logging
import pkgutil
from collections.abc import Callable
from importlib import import_module

from monai_ddp_ext.compat.installed import SUPPORTED, version_text
from monai_ddp_ext.errors import UsageError

logger = logging.getLogger(__name__)


class PrivateNames:
    """The private names of `library` that `feature` uses.

    A name is "module:attribute.attribute", or without a colon, an attribute of the instance that a check is given.
    A method that we override is listed too: if the library dropped it, ours would silently never be called.
    """

    def __init__(self, library: str, feature: str, *names: str) -> None:
        self.library, self.feature, self.names = library, feature, names
        self._has_warned = False

    def require(self, instance: object = None) -> None:
        if missing := self.missing(instance):
            raise UsageError(f"{self.feature} cannot work: {self._explain(missing)}")

    def available(self, instance: object = None, warn: Callable[[str], None] = logger.warning) -> bool:
        """For a feature that a training can do without. Warns once."""
        missing = self.missing(instance)
        if missing and not self._has_warned:
            self._has_warned = True
            warn(f"{self.feature} is switched off: {self._explain(missing)}")
        return not missing

    def missing(self, instance: object = None) -> list[str]:
        return [name for name in self.names if not (_exists(name) if ":" in name else _holds(instance, name))]

    def _explain(self, missing: list[str]) -> str:
        installed = f"{self.library} {version_text(self.library)}".strip()
        if package := next(filter(None, map(_absent_dependency, missing)), None):
            return f"{installed} imports {package}, which is not installed. Install it."
        names = ", ".join(name.replace(":", ".") for name in missing)
        return f"{installed} has no {names}. {version_remedy(self.library)}"


def version_remedy(library: str) -> str:
    return f"Upgrade monai-ddp-ext, or run: pip install '{library}=={SUPPORTED[library].newest}.*'"


def _holds(instance: object, name: str) -> bool:
    """Avoids `hasattr(instance)`, which is true for any name on Ignite's metrics."""
    return name in getattr(instance, "__dict__", ()) or hasattr(type(instance), name)


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _absent_dependency(name: str) -> str | None:
    """Another package without which this name's module cannot be imported, as happens with mlflow-skinny."""
    if ":" not in name:
        return None
    module = name.partition(":")[0]
    try:
        import_module(module)
    except ModuleNotFoundError as failure:
        package = (failure.name or "").partition(".")[0]
        return package if package != module.partition(".")[0] else None
    except ImportError:
        pass
    return None
