"""`monai-ddp models`: the versions of a MONAI Label app's models."""

import json
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from monai_ddp_ext.cli.table import aligned
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label.apps import find_app
from monai_ddp_ext.label.wrapped import wrapped_by
from monai_ddp_ext.publishing import restore as restoring
from monai_ddp_ext.publishing.catalog import choose_model, find_models
from monai_ddp_ext.publishing.index import FORMAT
from monai_ddp_ext.publishing.store import ModelStore, sha256_of

_COLUMNS = ("Version", "Time", "Score", "Cases", "From", "Name", "MLflow run", "Status")


@click.group()
def command() -> None:
    """List or restore the versions of a MONAI Label app's models.

    APP is the app's folder, the folder of the wrapper that has run it, or the name of an installed sample app.
    """


@command.command("list")
@click.argument("app")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with settings and each case's score.")
def list_versions(app: str, as_json: bool) -> None:
    """Show the models that were served or held back. Writes nothing."""
    models = [_describe(name, store) for name, store in _models(app).items()]
    if as_json:
        click.echo(json.dumps({"format": FORMAT, "models": models}))
    else:
        click.echo("\n\n".join(map(_table, models)) or _none_yet(app))


@command.command()
@click.argument("app")
@click.argument("model")
@click.argument("version", required=False)
def restore(app: str, model: str, version: str | None) -> None:
    """Serve VERSION, or the one served before this one.

    A running server uses it at its next request.
    """
    number = version and version.strip().lower().removeprefix("v")
    if number is not None and not number.isdecimal():
        raise UsageError(f"VERSION cannot be '{version}'. Give a number from `monai-ddp models list`.")
    if not (models := _models(app)):
        raise UsageError(_none_yet(app))
    name = choose_model(models, model)
    served, before = restoring.restore(models[name], int(number) if number else None)
    if before and before.number == served.number:
        click.echo(f"{name} already serves version {served.number}.")
    else:
        in_place = f", in place of version {before.number}" if before else ""
        click.echo(
            f"{name} now serves version {served.number}{in_place}. A running server uses it at its next request."
        )


def _models(app: str) -> dict[str, ModelStore]:
    folder = Path(app).expanduser().absolute()
    if not folder.is_dir():
        folder = find_app(app)
    return find_models(folder, *wrapped_by(folder))


def _none_yet(app: str) -> str:
    return f"{app} has no model versions. They are kept from the first training behind the wrapper, or after `harden`."


def _describe(name: str, store: ModelStore) -> dict[str, Any]:
    index = store.read()
    file = store.served_file(index)
    served = index.find(sha256_of(file))
    return {
        "model": name,
        "file": str(file) if file else None,
        "served": served and served.number,
        "best": index.best,
        "versions": [
            {**asdict(version), "file": str(store.path(version)), "was_served": version.number in index.history}
            for version in index.versions
        ],
    }


def _table(model: dict[str, Any]) -> str:
    metrics = " or ".join(dict.fromkeys(each["metric"] for each in model["versions"] if each["score"] is not None))
    rows = [_COLUMNS, *(_row(model, version) for version in model["versions"])]
    lines = [f"{model['model']}: {model['file'] or 'no file is served'}", *aligned(rows)]
    if metrics:
        lines.append(f"Score is {metrics} on that round's validation cases. Cases are training + validation.")
    if model["file"] and model["served"] is None:
        lines.append("The served file is none of these. It will be kept as a version before it is replaced.")
    return "\n".join(lines)


def _row(model: dict[str, Any], version: dict[str, Any]) -> tuple[str, ...]:
    number, start, run = version["number"], version["started_from"], version["mlflow"] or {}
    status = {
        "served": number == model["served"],
        "best": number == model["best"],
        "held back": version["held_back"] and not version["was_served"],
        "not finite": not version["finite"],
        f"found as {version['found_as']}": version["found_as"],
    }
    origin = "-" if version["found_as"] else "scratch"
    return (
        str(number),
        f"{datetime.fromisoformat(version['time']).astimezone():%Y-%m-%d %H:%M}",
        "-" if version["score"] is None else f"{version['score']:.4g}",
        f"{len(version['training_cases']) or '?'} + {len(version['validation_cases'])}",
        str(start["version"] or start["file"]) if start else origin,
        version["name"] or "-",
        run.get("run_name") or run.get("run_id") or "-",
        ", ".join(word for word, holds in status.items() if holds),
    )
