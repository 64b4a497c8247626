"""`monai-ddp demo`."""

import time
from importlib.util import find_spec
from pathlib import Path

import click

from monai_ddp_ext.compat.system import why_unsupervised
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label import require_monailabel

_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_NEEDS = ("einops", "matplotlib", "nibabel", "nilearn", "requests", "SimpleITK", "tensorboard")


@click.command()
@click.option("--studies", type=_FOLDER, help="Your own cases, in MONAI Label's layout, with labels 0, 1 and 2.")
@click.option("--out", type=_FOLDER, default="demo", show_default=True, help="Where the picture and the run go.")
def command(studies: Path | None, out: Path) -> None:
    """Train on real MRI with two workers, past three faults, and draw the result."""
    require_monailabel()
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        raise UsageError(f"The demo needs more packages. Run: pip install {' '.join(missing)}")
    if reason := why_unsupervised():
        raise UsageError(f"The demo restarts two supervised workers, and cannot because {reason}. Use Linux or WSL 2.")
    started = time.monotonic()

    def say(text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        click.echo(f"{minutes}:{seconds:02d}  {text}")

    from monai_ddp_ext.demo.story import run_demo

    run_demo(out, studies, say)
