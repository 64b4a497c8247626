"""The apps that ship with the package, and writing the wrapper app to a folder."""

import shutil
from pathlib import Path

from monai_ddp_ext.errors import UsageError


def shipped_app(name: str) -> Path:
    """A wheel has `apps/` inside the package; a checkout has it beside it."""
    package = Path(__file__).resolve().parents[1]
    return next(folder for folder in (package / "apps" / name, package.parent / "apps" / name) if folder.is_dir())


def is_wrapper(folder: Path) -> bool:
    return b"monai_ddp_ext.label.wrapper" in (folder / "main.py").read_bytes()


def write_wrapper(folder: Path) -> None:
    """Write the wrapper app. Writing it again changes nothing, and another app is never overwritten."""
    try:
        if (folder / "main.py").exists():
            if is_wrapper(folder):
                return
            raise UsageError(
                f"{folder} already holds an app, which is left as it is. Give a new folder for the wrapper, "
                f"and start that with `--conf ddp_ext.app {folder}`."
            )
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shipped_app("ddp_ext") / "main.py", folder / "main.py")
    except OSError as failure:
        raise UsageError(f"Cannot write the app to {folder}: {failure.strerror}. Give another folder.") from None
