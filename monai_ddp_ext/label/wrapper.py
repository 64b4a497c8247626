"""The wrapper app: runs another app, unedited, with its trainers hardened."""

import os
from pathlib import Path
from typing import Any

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label.apps import app_class, find_app, working_folder
from monai_ddp_ext.label.conf import wrapped_app
from monai_ddp_ext.label.host import refusing_at_start
from monai_ddp_ext.label.scaffold import is_wrapper
from monai_ddp_ext.label.subclassing import harden
from monai_ddp_ext.label.wrapped import remember_wrapped


def wrap_app(app_dir: str, studies: str, conf: dict[str, str]) -> Any:
    """An instance of the app that `conf` names, which differs from the stock one in `init_trainers` alone."""
    with refusing_at_start():
        folder = find_app(wrapped_app(conf))
        if is_wrapper(folder):
            raise UsageError(f"ddp_ext.app names {folder}, which is a wrapper itself. Name the app that it should run.")
        stock: Any = app_class(folder)
    folder = working_folder(folder, Path(app_dir))
    remember_wrapped(Path(app_dir), folder.absolute())
    os.environ["PATH"] += os.pathsep + str(folder / "bin")

    def init_trainers(app: Any) -> dict[str, Any]:
        return harden(stock.init_trainers(app), conf)

    return type(stock.__name__, (stock,), {"init_trainers": init_trainers})(
        app_dir=str(folder), studies=studies, conf=conf
    )
