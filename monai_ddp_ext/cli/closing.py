"""How the commands that train end."""

import json
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from monai_ddp_ext.launch import Report

REQUEUE_HELP = "Requeue the SLURM job when its time limit stops the training."


def close(report: "Report", as_json: bool, requeues: bool, is_quiet: bool = False) -> NoReturn:
    from monai_ddp_ext.launch import requeue

    if not is_quiet:
        click.echo(report.message(), err=True)
    if as_json:
        click.echo(json.dumps(report.to_dict()))
    if requeues:  # Last, since SLURM then ends this process.
        requeue.after(report, lambda line: click.echo(line, err=True))
    elif report.status == "stopped" and report.attempts[-1].notices("time_limit"):
        click.echo("To have the job queued again by itself, give monai-ddp the flag --requeue too.", err=True)
    raise SystemExit(0 if report.status == "finished" else 1)
