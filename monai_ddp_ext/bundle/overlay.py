"""What `overlay.json` imports.

A config cannot put code ahead of another config's `initialize`, nor name a key that differs between bundles. But MONAI
evaluates every import before anything else, so that import finds the parser that asked for it and adapts its config.
"""

import inspect
import traceback
from typing import TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_ddp_ext.bundle.protection import protect
from monai_ddp_ext.errors import UsageError

T = TypeVar("T")


def __getattr__(name: str) -> bool:
    if name != "applied":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # MONAI swallows any `Exception` from an import, and would go on to train unprotected.
    try:
        parser, workflow = _caller(ConfigParser), _caller(ConfigWorkflow)
        if parser is None:
            raise UsageError("The overlay is a config file: list it after the bundle's own, in --config_file.")
        protect(parser, workflow.config_root_path if workflow else None)
    except UsageError as failure:
        raise SystemExit(str(failure)) from None
    except Exception as failure:
        traceback.print_exc()
        raise SystemExit(f"The overlay could not be applied. {type(failure).__name__}: {failure}") from failure
    return True


def _caller(kind: type[T]) -> T | None:
    frame = inspect.currentframe()
    while frame:
        if isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
        frame = frame.f_back
    return None
