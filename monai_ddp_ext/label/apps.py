"""Finding and loading the app that the wrapper runs."""

import logging
import os
import shutil
import site
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label import require_monailabel
from monai_ddp_ext.options import clean, suggest

logger = logging.getLogger(__name__)


def find_app(name: str) -> Path:
    """The folder of an app, given as a folder or as the name of an installed sample app."""
    folder = Path(name).expanduser()
    if (folder / "main.py").is_file():
        return folder.resolve()
    samples = _sample_apps()
    if clean(name) in samples:
        return samples[clean(name)]
    problem = "has no main.py, so it is not a MONAI Label app" if folder.exists() else "does not exist"
    raise UsageError(
        f"The app folder '{folder.absolute()}' {problem}.{suggest(clean(name), samples)} "
        f"Give an app's folder, or one of the installed sample apps: {', '.join(samples) or 'none found'}."
    )


def _sample_apps() -> dict[str, Path]:
    require_monailabel()
    import monailabel

    # Installed for everyone, for one user, run from MONAI Label's source, or where uv leaves its wheel's data.
    beside = Path(monailabel.__path__[0]).parent
    roots = (
        Path(sys.prefix, "monailabel"),
        Path(site.getuserbase(), "monailabel"),
        beside,
        *beside.glob("monailabel*.data/data/monailabel"),
    )
    return {main.parent.name: main.parent for root in roots for main in sorted(root.glob("sample-apps/*/main.py"))}


def app_class(folder: Path) -> type:
    """Import the app's class. Once in a process: loading an app discards the `lib` modules of the one before."""
    require_monailabel()
    from monailabel.utils.others.class_utils import get_class_of_subclass_from_file

    sys.path.insert(0, str(folder))  # It stays, for the app's late imports and for the workers.
    found: type | None = get_class_of_subclass_from_file("main", str(folder / "main.py"), "MONAILabelApp")
    if found is None:
        raise UsageError(f"{folder / 'main.py'} has no subclass of MONAILabelApp, so it is not a MONAI Label app.")
    return found


def load_app(folder: Path, studies: str, conf: Mapping[str, str]) -> Any:
    """The app as MONAI Label itself would build it."""
    return app_class(folder)(app_dir=str(folder), studies=studies, conf=dict(conf))


def working_folder(app: Path, wrapper: Path) -> Path:
    """The folder in which the app keeps its models: its own, or if that is read-only, a stand-in in the wrapper."""
    folder = app
    if not os.access(app / "model" if (app / "model").is_dir() else app, os.W_OK):
        folder = wrapper / "model" / app.name
        logger.warning("%s is read-only, so its models are kept in %s.", app, folder / "model")
        if not (folder / "model").exists() and (app / "model").is_dir():
            shutil.copytree(app / "model", folder / "model.new", copy_function=shutil.copyfile, dirs_exist_ok=True)
            for copied, _, _ in os.walk(folder / "model.new"):
                os.chmod(copied, 0o755)
            (folder / "model.new").rename(folder / "model")
        folder.mkdir(parents=True, exist_ok=True)
        for entry in app.iterdir():
            if not os.path.lexists(folder / entry.name):
                (folder / entry.name).symlink_to(entry)
    (folder / "model").mkdir(exist_ok=True)  # As the server does for the app that it was given.
    return folder
