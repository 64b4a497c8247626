"""`monai-ddp explain`"""

import io
import json
from typing import BinaryIO

import click

from monai_ddp_ext.errors import UsageError

# How each kind of compressed file starts, and the program that prints its content.
_COMPRESSED = {
    b"\x1f\x8b": "zcat",
    b"BZh": "bzcat",
    b"\xfd7zXZ": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"\x04\x22\x4d\x18": "lz4cat",
    b"PK\x03\x04": "unzip -p",
    b"7z\xbc\xaf": "7z x -so",
}


@click.command("explain")
@click.argument("log", type=click.File("rb"))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(log: BinaryIO, as_json: bool) -> None:
    """Find the root cause in a saved or pasted training log.

    LOG is a file, or - for standard input. The job need not have used monai-ddp.
    """
    from monai_ddp_ext.diagnose.logs.explain import explain

    stream = io.BufferedReader(log)  # type: ignore[type-var]
    for start, program in _COMPRESSED.items():
        if stream.peek().startswith(start):
            raise UsageError(f"This log is compressed. Unpack it on the way: {program} FILE | monai-ddp explain -")
    found = explain(io.TextIOWrapper(stream, encoding="utf-8", errors="replace", newline="\n"))
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else found.message())
