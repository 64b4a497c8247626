"""`monai-ddp label`."""

import shlex
from pathlib import Path

import click

from monai_ddp_ext.label.scaffold import write_wrapper


@click.group()
def command() -> None:
    """Use resilient training in MONAI Label."""


@command.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write the wrapper app, which runs any MONAI Label app unedited."""
    write_wrapper(folder.expanduser())
    click.echo(
        f"The wrapper app is in {folder}. Start it with the app that it should run, for example:\n\n"
        f"  python -m monailabel.main start_server --app {shlex.quote(str(folder))} --studies DATA \\\n"
        "      --conf ddp_ext.app radiology --conf models segmentation_spleen"
    )
