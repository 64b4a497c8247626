"""How the commands that train end."""

import json
from typing import TYPE_CHECKING, NoReturn

import click

from monai_ddp_ext.launch import streams

if TYPE_CHECKING:
    from monai_ddp_ext.launch import Report

REQUEUE_HELP = "Requeue the SLURM job when its time limit stops the training."


def close(report: "Report", as_json: bool, requeues: bool, is_quiet: bool = False) -> NoReturn:
    from monai_ddp_ext.launch import requeue

    if report.status == "stopped":
        streams.discard_if_unread(2)
        if as_json:
            streams.discard_if_unread(1)
    _say("" if is_quiet else report.message())
    _say(json.dumps(report.to_dict()) if as_json else "", err=False)
    if requeues:  # Last, since SLURM then ends this process.
        requeue.after(report, _say)
    elif report.status == "stopped" and report.attempts[-1].notices("time_limit"):
        _say("To have the job queued again by itself, give monai-ddp the flag --requeue too.")
    raise SystemExit(0 if report.status == "finished" else 1)


def _say(text: str, err: bool = True) -> None:
    """Print any text, and flush. A stream that fails must not change the exit code, as it would at Python's exit."""
    try:
        click.echo(text, nl=bool(text), err=err)
    except OSError:
        streams.discard(2 if err else 1)
