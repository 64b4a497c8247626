"""`monai-ddp inspect`."""

import json
import math
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from monai_ddp_ext.errors import UsageError

if TYPE_CHECKING:
    from monai_ddp_ext.inspection.probe import Subject

_MOST_VALUES = 2**27
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
_SAMPLE_APPS = ("endoscopy", "monaibundle", "pathology", "radiology")
_IN_TORCH = {
    "default": "no flag",
    "find_unused": "find_unused_parameters=True",
    "static_graph": "static_graph=True",
    None: "no flag is enough",
}


@click.command()
@click.argument("target")
@click.option("--model", metavar="NAME", help="A Label app's model, or the network's key in a bundle's config.")
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="An argument of the network's class, an entry of the bundle's config, or a conf of the Label app.",
)
@click.option("--shape", "shapes", multiple=True, help="A batch's shape, such as 1,1,96,96,96. Once for each input.")
@click.option("--steps", type=click.IntRange(1, 1000), default=3, show_default=True, help="Passes to observe.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    target: str, model: str | None, settings: tuple[str, ...], shapes: tuple[str, ...], steps: int, as_json: bool
) -> None:
    """Say which DDP mode a network needs, and why.

    TARGET is a bundle's folder or config, a MONAI Label app's folder, a sample app's name (with --model), or an import
    path such as monai.networks.nets.UNETR or model.py:Net. Its code is run, on the CPU and on random input.
    """
    sizes, pairs = [_parse_shape(shape) for shape in shapes], dict(map(_parse_setting, settings))
    with redirect_stdout(sys.stderr):
        subject = _load(target.strip(), model, pairs)

        from monai_ddp_ext.inspection.probe import probe

        found = probe(subject, sizes, steps)
    decision, network, notes = found.decision, type(subject.network).__name__, list(subject.notes)
    if found.outputs > 1:
        notes.append(f"All {found.outputs} outputs were in the loss. Leaving one out may need another mode.")
    if as_json:
        report = {"network": network, **vars(decision), "shapes": found.shapes, "steps": steps, "notes": notes}
        click.echo(json.dumps(report, indent=2))
        return
    inputs = " and ".join("x".join(map(str, shape)) for shape in found.shapes)
    lines = [
        f"Network: {network}",
        f"Mode:    {decision.mode or 'none'} (in torch's DDP: {_IN_TORCH[decision.mode]})",
        f"Reason:  {decision.reason}",
        f"Unused:  {len(decision.unused) or 'none'}",
        *(f"  {name}" for name in decision.unused),
        "",
        *notes,
        f"Seen in {steps} steps on random input of {inputs}. Real data may take other paths, which AutoDDP follows.",
    ]
    click.echo("\n".join(lines))


def _load(target: str, model: str | None, settings: dict[str, str]) -> "Subject":
    path = Path(target).expanduser()
    if (path / "configs").is_dir() or (path.is_file() and path.suffix.lower() in _CONFIG_SUFFIXES):
        from monai_ddp_ext.bundle.inspection import bundle_network

        return bundle_network(path.resolve(), model, _typed(settings))
    if (path / "main.py").is_file() or (not path.exists() and (model or target.lower() in _SAMPLE_APPS)):
        from monai_ddp_ext.label.apps import find_app

        folder = find_app(target)

        from monai_ddp_ext.label.inspection import app_network

        return app_network(folder, model, settings)
    if path.is_file() and path.suffix == ".py":
        raise UsageError(f"Name the network in that file too, as in {target}:Net.")
    if path.exists() or not re.fullmatch(r"[\w.]+(:[\w.]+)?|.+\.py:[\w.]+", target):
        problem = "is no bundle (it has no configs folder) and no Label app (no main.py)"
        raise UsageError(
            f"'{target}' {problem if path.exists() else 'does not exist'}. Give the folder of a bundle or of a MONAI "
            "Label app, or an import path such as monai.networks.nets.UNETR or model.py:Net."
        )

    from monai_ddp_ext.inspection.importing import network_at

    return network_at(target, _typed(settings))


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"[\s,;xX*]+", text.strip("()[], "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}", size) for size in sizes):
        raise UsageError(f"--shape cannot be '{text}'. Give the batch, the channels and the size, as in 1,1,96,96,96.")
    shape = tuple(map(int, sizes))
    if math.prod(shape) > _MOST_VALUES:
        raise UsageError(f"--shape {text} has more than {_MOST_VALUES:,} values. A small input shows the same graph.")
    return shape


def _parse_setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise UsageError(f"--set cannot be '{text}'. Write KEY=VALUE, as in --set in_channels=1.")
    return key.strip(), value.strip()


def _typed(settings: dict[str, str]) -> dict[str, Any]:
    """Values as Python or JSON writes them. Anything else is text."""
    from fire.parser import DefaultParseValue

    words = {"true": True, "false": False, "none": None, "null": None}
    return {key: words.get(value.lower(), DefaultParseValue(value)) for key, value in settings.items()}
