"""`monai-ddp explain`"""

import io
import json
from typing import BinaryIO

import click


@click.command("explain")
@click.argument("log", type=click.File("rb"))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(log: BinaryIO, as_json: bool) -> None:
    """Find the root cause in a saved or pasted training log.

    LOG is a file, or - for standard input. The job need not have used monai-ddp.
    """
    from monai_ddp_ext.diagnose.logs.explain import explain

    found = explain(io.TextIOWrapper(log, encoding="utf-8", errors="replace", newline="\n"))
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else found.message())
