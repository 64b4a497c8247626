"""`monai-ddp cases`: check a dataset before training on it."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click
from rich import progress as bars
from rich.console import Console

from monai_ddp_ext.data.check.check import check_cohort
from monai_ddp_ext.data.check.files.scan import Progress
from monai_ddp_ext.data.check.findings import KINDS, CaseReport, by_kind, listed
from monai_ddp_ext.data.check.sources.discover import find_cohort
from monai_ddp_ext.tracking.filestore.findings import counted, printable

_MOST_SHOWN = 20  # of one kind


def _label_values(context: click.Context, option: click.Parameter, text: str | None) -> set[int] | None:
    if text is None:
        return None
    values = {0}
    for word in re.split(r"[,\s]+", text.strip(", ")):
        match = re.fullmatch(r"(-?\d{1,9})|(\d{1,5})-(\d{1,5})", word)
        span = range(int(match[1] or match[2]), int(match[1] or match[3]) + 1) if match else ()
        if not span:
            raise click.BadParameter(f"{word!r} is no whole number or range. Write such as 1,2,5 or 1-13.")
        values.update(span)
    return values


@click.group()
def command() -> None:
    """Check a dataset's images and labels."""


@command.command()
@click.argument("data")
@click.option("--labels", metavar="VALUES", callback=_label_values, help="The label values, such as 1,2,5 or 1-13.")
@click.option(
    "--root",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="Where a data list's relative paths start.  [the list's folder]",
)
@click.option("--threads", metavar="N", type=click.IntRange(1, 64), help="Files read at once.  [one a core, up to 4]")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
def check(data: str, labels: set[int] | None, root: str | None, threads: int | None, as_json: bool) -> None:
    """Name each file that would stop or spoil a training. Changes none.

    DATA is a MONAI Label studies folder, a folder with imagesTr and labelsTr, a Decathlon or Auto3DSeg data list, or
    Auto3DSeg's input.yaml.

    Exits with 0 if the data is sound, 1 if there are findings and 2 after a bad call.
    """
    cohort = find_cohort(data, root)
    cohort.labels = labels or cohort.labels
    with _progress() as progress:
        report = check_cohort(cohort, threads, progress)
    text = json.dumps(report.to_dict(), indent=2) if as_json else "\n".join(_lines(report))
    click.echo(text.encode(errors="backslashreplace"))
    sys.exit(1 if report.findings else 0)


def _lines(report: CaseReport) -> Iterator[str]:
    for kind, group in by_kind(report.findings).items():
        yield f"{KINDS[kind]} ({len(group):,})"
        for finding in group[:_MOST_SHOWN]:
            yield f"  {printable(finding.file)}"
            yield f"      {printable(finding.problem[0].upper() + finding.problem[1:])}."
            yield f"      {finding.remedy}."
        if len(group) > _MOST_SHOWN:
            yield f"  And {len(group) - _MOST_SHOWN:,} more, which --json lists."
        yield ""
    yield from (f"Note: {printable(note)}" for note in report.notes)
    if report.unopened:
        yield f"Note: Only the presence of {counted(report.unopened, 'file')} was checked, such as slides or archives."
    if report.labels:
        yield f"Known label values: {listed(report.labels, 20)}."
    found = counted(len(report.findings), "problem") if report.findings else "No problems"
    unchanged = f", {report.cached:,} unchanged since the last check" if report.cached else ""
    yield f"{found} in {counted(report.cases, 'case')} ({counted(report.files, 'file')}{unchanged})."


@contextmanager
def _progress() -> Iterator[Progress]:
    columns = bars.TextColumn("Reading"), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
