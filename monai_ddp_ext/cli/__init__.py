"""The `monai-ddp` command. Each subcommand is the `command` of the module with its name, imported when called."""

from importlib import import_module
from typing import Any

import click

from monai_ddp_ext import __version__
from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.launch import streams

COMMANDS = ("bundle", "cases", "demo", "doctor", "explain", "inspect", "label", "mlflow", "models", "run", "status")


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        streams.open_closed_streams()
        return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DDPExtError as failure:
            click.echo(str(failure), err=True)
            ctx.exit(2 if isinstance(failure, UsageError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="monai-ddp")
def main() -> None:
    """Multi-GPU training for MONAI that starts, survives and explains itself."""
