"""Which apps a wrapper has run, so that commands can be given the wrapper's folder."""

import json
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.atomic import write_json

_WRAPPED = Path("model", "wrapped_apps.json")


def remember_wrapped(wrapper: Path, app: Path) -> None:
    """A wrapper may be read-only."""
    if app not in (known := wrapped_by(wrapper)):
        with suppress(OSError):
            (wrapper / _WRAPPED).parent.mkdir(exist_ok=True)
            write_json(wrapper / _WRAPPED, {"format": 1, "apps": [str(each) for each in (*known, app)]})


def wrapped_by(wrapper: Path) -> list[Path]:
    """The folders of the apps that this wrapper has run."""
    try:
        return list(map(Path, json.loads((wrapper / _WRAPPED).read_bytes())["apps"]))
    except (OSError, ValueError, TypeError, KeyError):
        return []
