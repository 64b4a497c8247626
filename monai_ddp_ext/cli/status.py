"""`monai-ddp status`."""

import json
import time
from pathlib import Path
from typing import Any

import click

from monai_ddp_ext.cli.table import aligned
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label.wrapped import wrapped_by
from monai_ddp_ext.status import words
from monai_ddp_ext.status.files import FORMAT, PAGE_FILE, find_statuses, read_status

_SECONDS = 2


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
@click.option("--watch", is_flag=True, help="Show it anew every 2 seconds, until nothing runs or Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(folder: Path, watch: bool, as_json: bool) -> None:
    """Show how far a training is.

    DIR is a state folder, or any folder above some: an app, its wrapper, a bundle or Auto3DSeg's work folder.
    """
    while True:
        found = _find(folder.expanduser().absolute())
        if watch and not as_json:
            click.clear()
        if as_json:
            click.echo(json.dumps(found[0] if len(found) == 1 else {"format": FORMAT, "trainings": found}))
        else:
            text = "\n\n".join(_describe(each) if is_full else _line(each) for each, is_full in _chosen(found))
            click.echo("".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text))
        if not (watch and any(each["status"] == "running" for each in found)):
            return
        time.sleep(_SECONDS)


def _find(folder: Path) -> list[dict[str, Any]]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is no folder. Give a training's state folder, or any folder above it.")
    if own := read_status(folder):
        return [own]
    found = {each["folder"]: each for top in (folder, *wrapped_by(folder)) for each in find_statuses(top)}
    if not found:
        raise UsageError(
            f"No training has left a status in or under {folder}. One that was just started may need a minute, and "
            "`monai-ddp run` needs --state-dir."
        )
    return sorted(found.values(), key=lambda status: -status["started"])


def _chosen(found: list[dict[str, Any]]) -> list[tuple[dict[str, Any], bool]]:
    """The running ones and the latest are shown in full, and last, where they stay in sight."""
    marked = [(each, each is found[0] or each["status"] == "running") for each in reversed(found)]
    return sorted(marked, key=lambda pair: pair[1])


def _line(status: dict[str, Any]) -> str:
    best = status["score"] and f"best {status['score']['name']} {status['score']['best']:.4g}"
    cause = status["status"] == "failed" and status["failure"]["summary"]
    return f"{status['folder']}: {'; '.join(filter(None, [status['status'], words.position(status), best, cause]))}"


def _describe(status: dict[str, Any]) -> str:
    lines = [f"{status['folder']}: {words.headline(status)}"]
    facts = words.facts(status) | {"Page": str(Path(status["folder"], PAGE_FILE))}
    lines += [f"  {heading:<16} {text}" for heading, text in facts.items()]
    for heading, items in words.lists(status).items():
        lines += [f"  {heading}", *(f"    {item}" for item in items)]
    if rows := words.worker_rows(status):
        lines += [f"  {line}" for line in aligned([words.WORKER_COLUMNS, *rows])]
    return "\n".join([*lines, *filter(None, words.failure(status))])
