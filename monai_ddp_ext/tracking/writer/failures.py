"""What an error of MLflow's means for the item that was sent.

Only an error that is known to repeat counts as a refusal. Any other may pass, so its item is tried again.
"""

import errno
import re

from monai_ddp_ext.redaction import redact

_REFUSED = re.compile(
    r"Is a directory|Not a directory|File name too long"  # A file store cannot hold both the keys `a` and `a/b`.
    r"|cannot contain NUL|embedded null|codec can't encode|surrogates not allowed"
    r"|\((\w+\.)+(DataError|StringDataRightTruncation|NumericValueOutOfRange|UntranslatableCharacter)\)"
    r"|\((\w+\.)+CharacterNotInRepertoire\)|index row (size|requires)|Incorrect string value|Data too long for column"
    r"|Changing param values is not allowed|error code 413 "
)
_ARTIFACT_REFUSED = re.compile(
    r"NoCredentialsError|DefaultCredentialsError|AccessDenied|NoSuchBucket|find a registered artifact repository"
    r"|\b(400|403|404|405|413) Client Error"
)
_BAD_PATH = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)


class RunBlocked(Exception):
    """The store answers, but cannot take this run until the user acts."""


class ItemsWaiting(Exception):
    """The store has the run's points and its end, but not yet all of its other items."""


def brief(error: BaseException) -> str:
    """One line from an error. SQLAlchemy's hold the whole statement, and the useful part of urllib3's is last."""
    line = _first_line(redact(str(error))) or type(error).__name__
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"


def _first_line(text: str) -> str:
    """SQLAlchemy may put a line of advice before the reason."""
    return re.sub(r"\(raised as a result of Query-invoked autoflush.*\n", "", text).strip().partition("\n")[0]


def error_code(error: BaseException) -> str | None:
    return getattr(error, "error_code", None)


def is_refusal(error: Exception) -> bool:
    """Whether the store will never take what it was sent."""
    # The lines after the first quote the values that were sent, and those may hold any words.
    reason = _first_line(str(error))
    if "'active' state" in reason or "'active' lifecycle" in reason:
        return False  # A run deleted under us refuses everything. The next delivery opens a new one.
    return (
        error_code(error) == "INVALID_PARAMETER_VALUE"
        or isinstance(error, UnicodeEncodeError)
        or bool(_REFUSED.search(reason))
    )


def is_artifact_refusal(error: Exception) -> bool:
    """Whether this machine lacks the package, the credentials or the folder for the run's artifact store."""
    if isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno in _BAD_PATH):
        return True
    return is_refusal(error) or bool(_ARTIFACT_REFUSED.search(f"{type(error).__name__}: {error}"))


def is_outage(error: Exception) -> bool:
    """Whether a store that may still be read takes no write: its database is locked, or its disk is full."""
    is_full = re.search("No space left|Disk quota exceeded|File too large", _first_line(str(error)))
    return error_code(error) == "TEMPORARILY_UNAVAILABLE" or bool(is_full)


def is_server_error(error: Exception) -> bool:
    """HTTP 500, of which MLflow's client keeps no reason. A proxy or a database that is down gives 502 to 504."""
    return "too many 500 error responses" in str(error)
