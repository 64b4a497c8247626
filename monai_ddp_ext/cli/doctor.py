"""`monai-ddp doctor`"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from monai_ddp_ext.diagnose.preflight import CheckResult

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
_TRIAL_TIMEOUT = 60.0


@click.command("doctor")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where training writes: its disk and its MLflow stores are checked.  [default: here]",
)
@click.option("--store", "stores", multiple=True, help="An MLflow store to check in place of those: a path or URI.")
@click.option("--gpus", default="all", help="The GPUs to try, such as 2,3.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(folder: Path, stores: tuple[str, ...], gpus: str, as_json: bool) -> None:
    """Check whether this machine can train, ending with a real all-reduce over all its GPUs.

    Changes nothing. Exits with 1 if it finds something that cannot work.
    """
    results = []
    for result in _examine(folder, stores, gpus):
        results.append(result)
        if not as_json:
            level = click.style(f"{result.level:8}", fg=_COLOURS[result.level])
            click.echo(f"{level}{result.check.replace('_', ' '):15}{result.message}")
    ok = all(result.level != "error" for result in results)
    if as_json:
        click.echo(json.dumps({"ok": ok, "checks": [asdict(result) for result in results]}, indent=2))
    else:
        click.echo("This machine can train." if ok else "Fix the errors above before training.")
    sys.exit(0 if ok else 1)


def _examine(folder: Path, stores: tuple[str, ...], gpus: str) -> Iterator["CheckResult"]:
    from monai_ddp_ext.compat.system import why_unsupervised
    from monai_ddp_ext.devices import Placement, choose, inventory
    from monai_ddp_ext.diagnose.preflight import CheckResult, cheap_checks
    from monai_ddp_ext.doctor import checks
    from monai_ddp_ext.doctor.trial import check_links

    found = inventory()
    placement = choose(found, gpus=gpus)
    yield from checks.check_gpus(found)
    yield from cheap_checks(folder.absolute(), placement.workers)
    yield from checks.check_stores(list(stores) or checks.stores_near(folder))
    try:
        backend = checks.check_backend(checks.torch_build(), len(found.gpus))
    except (ImportError, OSError) as failure:
        backend = CheckResult("backend", "error", f"torch cannot be imported: {failure}. Reinstall it.")
    yield backend
    if backend.level == "error":
        yield CheckResult("all_reduce", "warning", "Not tried, because of the back end.")
        return
    if reason := why_unsupervised():
        lacks = "Training runs on one worker, with no restarts and no hang detection. Linux and WSL 2 have those."
        yield CheckResult("supervision", "warning", f"Not available, because {reason}. {lacks}")
        return
    # Workers cannot share a GPU, so a single GPU is tried alone, and the pair on the CPU.
    trials = [placement] * bool(placement.gpus) + [Placement.cpu(2)] * (len(placement.gpus) < 2)
    for trial in trials:
        with _stdout_to_stderr():
            outcome = check_links(trial, lambda some, env: checks.check_all_reduce(some, _TRIAL_TIMEOUT, env))
        yield outcome


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """NCCL and gloo print to the workers' standard output, which would break --json."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
