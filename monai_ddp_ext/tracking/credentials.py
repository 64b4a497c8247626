"""Keep a tracking URI's password and tokens out of what MLflow, MONAI Label and Python print in this process."""

import logging
import os
import sys
import traceback
from contextlib import suppress
from functools import cache
from types import ModuleType, TracebackType
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.redaction import MASK, redact, redact_all, redact_uri, remember
from monai_ddp_ext.tracking.filestore.layout import is_mistyped_uri

_LINK_PRINTER = "mlflow.tracking._tracking_service.client"


def protect(uri: str) -> None:
    """Call it with each tracking URI, before anything uses that.

    Raises:
        UsageError: it would be taken for a path, and its password would become a folder's name.
    """
    if is_mistyped_uri(uri):
        raise UsageError(
            f"The tracking URI {redact_uri(uri)} has a password, but does not begin with a scheme. "
            "Write it as in https://USER:PASSWORD@HOST, with no quotation marks."
        )
    if remember(uri.strip()):
        redact_output()


@cache
def redact_output() -> None:
    """From now on, redact log records, the traceback of an uncaught error, and MLflow's links to a run."""
    remember(os.environ.get("MLFLOW_TRACKING_URI", "").strip())
    make_record, print_error = logging.getLogRecordFactory(), sys.excepthook

    def make_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with suppress(Exception):  # wrong arguments, which the record's handler reports
            _redact_record(record)
        return record

    def print_redacted_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        with suppress(Exception):  # as when memory has run out
            text = "".join(traceback.format_exception(kind, error, trace))
            if (redacted := redact(text)) != text:
                sys.stderr.write(redacted)
                return
        print_error(kind, error, trace)

    patches.install("redacted_logs", logging.setLogRecordFactory, make_redacted_record)
    patches.install("redacted_logs", setattr, sys, "excepthook", print_redacted_error)
    redact_links()


@cache
def redact_links() -> None:
    def replace_sys(module: ModuleType) -> None:
        if getattr(module, "sys", None) is sys:  # Early versions log the links instead.
            patches.install("mlflow_links", setattr, module, "sys", _SysForLinks())

    after_import(_LINK_PRINTER, replace_sys)


class _SysForLinks:
    """`sys`, for the MLflow module that writes "View run ... at" to `sys.stdout` before it ends a run."""

    def __getattr__(self, name: str) -> Any:
        return _LinkStream() if name == "stdout" else getattr(sys, name)


class _LinkStream:
    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)

    def write(self, text: str) -> None:
        # A stream that is closed, or cannot encode the line's emoji, must not keep the run from ending.
        with suppress(OSError, ValueError, AttributeError):
            link, encoding = redact(text).replace(f"://{MASK}@", "://"), sys.stdout.encoding or "utf-8"
            sys.stdout.write(link.encode(encoding, "ignore").decode(encoding))


def _redact_record(record: logging.LogRecord) -> None:
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        if (redacted := redact(text)) != text:
            record.exc_info, record.exc_text = None, redacted
    if (text := record.getMessage()) == (redacted := redact(text)):
        return
    # Some formatters, such as uvicorn's, read the arguments. So those stay apart if that hides everything.
    record.args = redact_all(record.args)
    if record.getMessage() != redacted:
        record.msg, record.args = redacted, ()
