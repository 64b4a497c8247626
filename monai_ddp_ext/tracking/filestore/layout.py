"""Where a file store is, and what its folders are."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from monai_ddp_ext.compat.system import IS_WINDOWS
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.redaction import redact_uri

Location = str | os.PathLike[str]

META = "meta.yaml"
TRASH = ".trash"
MODELS = "models"
REPAIRED_TAG = "monai_ddp.repaired"
RUN_FOLDERS = ("artifacts", "metrics", "params")
EXPERIMENT_FOLDERS = ("datasets", MODELS, "tags", "traces")

# The names that MLflow accepts, and the ones that it makes up itself.
EXPERIMENT_ID = re.compile(r"[a-zA-Z0-9][\w\-]{0,63}")
RUN_ID = re.compile(r"[a-zA-Z0-9][\w\-]{0,255}")
GENERATED_RUN_ID = re.compile(r"[0-9a-f]{32}")
_KEY = re.compile(r"(?!\.\.)[/\w.\- :]*")
# Left by file managers, editors and NFS, under names that MLflow would take for keys.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.ipynb_checkpoints|__MACOSX|\.AppleDouble|Thumbs\.db|desktop\.ini|\.directory"
    r"|\.git(keep|ignore)|\..*\.sw[a-p]|\.nfs[0-9a-f]{8,}|\.fuse_hidden[0-9a-f]+|.*:Zone\.Identifier",
    re.IGNORECASE,
)
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.\-]+:/|databricks(-uc)?$|sqlite:")


def is_key(key: str) -> bool:
    """Whether a path below `metrics`, `params` or `tags` is one that MLflow wrote and can read."""
    return bool(_KEY.fullmatch(key)) and not _LITTER.fullmatch(key.rpartition("/")[2])


def is_mistyped_uri(text: str) -> bool:
    """Whether this has a password, but would be taken for a path: its scheme is missing, misspelt or in quotes."""
    has_password = re.match(r"[^/\\]*:([^/\\]+|//[^/]*)@", text.strip())
    return bool(has_password) and not (
        _SCHEME.match(text.strip()) or re.match("(?i)file:|[a-z]:", text.strip()) or os.path.lexists(text)
    )


def local_path(location: Location) -> Path | None:
    """The path that a path or `file:` URI names, or None for any other URI."""
    if not isinstance(location, str):
        return Path(location)
    text = location if os.path.lexists(location) else location.strip()
    if text[:5].lower() == "file:":
        if IS_WINDOWS:
            return _windows_path(unquote(text[5:], errors="surrogateescape"))
        return Path(unquote(urlsplit("file:" + re.sub(r"^//[^/]*", "//", text[5:])).path, errors="surrogateescape"))
    return None if _SCHEME.match(text) or is_mistyped_uri(text) else Path(os.path.expanduser(text))


def _windows_path(rest: str) -> Path:
    """What follows `file:`. A drive may follow any number of slashes, and a host is a file server."""
    drive = re.match(r"[/\\]*(localhost[/\\])?([a-z]:.*)", rest, re.IGNORECASE)
    return Path(drive[2] if drive else re.sub(r"^//(localhost)?(?=/)", "", rest))


def find_store(location: Location) -> Path:
    """The real path of the file store at `location`. Anything else is refused."""
    path = local_path(location)
    if path is None or not str(location).strip():
        shown = redact_uri(str(location))
        raise UsageError(f"'{shown}' is not a file store. Give the path or file: URI of an mlruns folder.")
    root = Path(os.path.realpath(path))
    try:
        if not root.is_dir():
            state = "is a file, not a folder" if root.exists() else "does not exist"
            if path.is_symlink() and not root.exists():
                raise UsageError(f"{path} is a link to {root}, which is not there. Mount its disk.")
            raise UsageError(f"{path} {state}. Give the path or file: URI of an mlruns folder.")
        if is_store(root):
            return root
    except OSError as failure:
        raise UsageError(f"{path} cannot be read ({failure.strerror}). Ask its owner for access.") from None
    hint = "Give the folder that holds the numbered experiment folders, usually named mlruns."
    for near in (root / "mlruns", root.parent, root.parent.parent):
        with suppress(OSError):
            if is_store(near):
                hint = f"Did you mean {near}?"
                break
    raise UsageError(f"{path} is not an MLflow file store, and was left as it is. {hint}")


def is_store(root: Path) -> bool:
    """Whether MLflow wrote this folder. The test is strict, because repair moves files."""
    names = set(os.listdir(root))
    has_trash = (root / TRASH).is_dir()
    if has_trash and (root.name == "mlruns" or names <= {TRASH, MODELS, "0"}):
        return True
    for folder in subfolders(root) + subfolders(root / TRASH):
        text = peek(folder / META)
        if b"artifact_location:" in text and b"experiment_id:" in text and b"model_id:" not in text:
            return True
        if folder.name.isdecimal() and ((has_trash and os.path.lexists(folder / META)) or holds_runs(folder)):
            return True
    return False


def is_run(folder: Path) -> bool:
    """Whether a folder holds a run's records. Runs in a database leave a folder too, with only `artifacts`."""
    if GENERATED_RUN_ID.match(folder.name):
        return any(os.path.lexists(folder / name) for name in (META, "metrics", "params", "tags"))
    return describes_run(folder) or all(os.path.isdir(folder / name) for name in ("metrics", "params", "tags"))


def describes_run(folder: Path) -> bool:
    text = peek(folder / META)
    return b"artifact_uri:" in text and b"artifact_location:" not in text


def holds_runs(folder: Path) -> bool:
    return any(is_run(child) for child in subfolders(folder) if child.name not in EXPERIMENT_FOLDERS)


def subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return [folder / name for name in sorted(entry.name for entry in entries if is_folder(entry))]
    except OSError:
        return []


def is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def has_entries(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except (OSError, ValueError):
        return False


def peek(path: Path) -> bytes:
    """The start of a file, or nothing if there is no such file to read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return stream.read(8192)
    return b""
