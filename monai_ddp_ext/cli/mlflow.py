"""`monai-ddp mlflow`: check, repair, restore and migrate a file store."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from monai_ddp_ext import tracking
from monai_ddp_ext.tracking.filestore.findings import Finding, StoreReport, counted, printable, sorts_of
from monai_ddp_ext.tracking.filestore.progress import Progress, throttled

_PATHS_SHOWN = 10
_store = click.argument("store")
_json = click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
_quarantine = click.option("--quarantine", metavar="DIR", help="Where the originals are kept.  [STORE.quarantine]")


@click.group()
def command() -> None:
    """Check, repair, restore or migrate an MLflow file store.

    STORE is the path or file: URI of an mlruns folder.
    """


@command.command()
@_store
@_json
def check(store: str, as_json: bool) -> None:
    """List the damage, by file and line, and sum up what repeats. Writes nothing.

    Exits with 0 if the store is sound, 1 if it is damaged and 2 if it is no store.
    """
    with _progress("Checking") as progress:
        report = tracking.check_store(store, progress=progress)
    lines = _listed(report.damage, "Repair would: {}.")
    if report.ok:
        verdict = f"No damage in {_contents(report)}."
    else:
        verdict = f"{_extent(report.damage)}, in {_contents(report)}."
        if any(finding.kind not in ("dead_link", "no_access") for finding in report.damage):
            verdict += f'\nRun: monai-ddp mlflow repair "{store}"'
    _finish(report, as_json, [*lines, *_notes(report), verdict])


@command.command()
@_store
@_quarantine
@_json
def repair(store: str, quarantine: str | None, as_json: bool) -> None:
    """Repair in place, keeping the originals in quarantine.

    Exits with 1 if damage is left.
    """
    with _progress("Repairing") as progress:
        report = tracking.repair_store(store, quarantine, progress=progress)
    lines = _listed(report.repaired, "Repair: {}.")
    lines += _listed(report.left, "NOT repaired.")
    lines += _notes(report)
    if report.late_points:
        lines.append(f"Carried over {counted(report.late_points, 'point')} that a writer added to a replaced file.")
    if report.repaired:
        lines.append(f"Repaired {_extent(report.repaired)}. The originals are in {report.quarantine}.")
    if report.left:
        lines.append(f"Could not repair {_extent(report.left)}.")
    else:
        lines.append(f"No damage {'is left ' if report.repaired else ''}in {_contents(report)}.")
    _finish(report, as_json, lines)


@command.command()
@_store
@_quarantine
@_json
def restore(store: str, quarantine: str | None, as_json: bool) -> None:
    """Undo the last repair, byte for byte.

    If a file has changed since, it restores nothing and exits with 1.
    """
    report = tracking.restore_store(store, quarantine)
    summary = f"Restored {counted(len(report.restored), 'path')} in {report.store}."
    lines = [printable(path) for path in report.restored[:_PATHS_SHOWN]]
    if (more := len(report.restored) - _PATHS_SHOWN) > 0:
        lines.append(f"and {more:,} more (--json lists all)")
    _finish(report, as_json, [*lines, summary])


@command.command()
@_store
@click.option("--to", required=True, metavar="FILE.db", help="The SQLite database to create or add to.")
@_json
def migrate(store: str, to: str, as_json: bool) -> None:
    """Copy a store, damaged or not, into MLflow's SQLite, and verify it.

    The store is not changed. A second call adds only what is new.
    """
    with _progress("Migrating", first=0) as progress:
        report = tracking.migrate_store(store, to, progress=progress)
    lines = [*_listed(report.damage), *_notes(report, "newer_mlflow", "same_name", "store_path"), *report.remarks]
    unread = [finding for finding in report.damage if finding.is_unread]
    if passed := [finding for finding in report.damage if not finding.is_unread]:
        lines.append(f"Read past {_extent(passed)}, as repair would. The store is unchanged.")
    added = ", ".join(counted(count, kind.replace("_", " ")) for kind, count in report.added.items())
    lines += [
        f"Read {_contents(report)}. Added and verified: {added}.",
        f"Artifacts stay in {report.store}, so keep that folder.",
        f'To see the runs: mlflow ui --backend-store-uri "{report.uri}"',
    ]
    if unread:
        more = f" and {len(unread) - 1:,} more" * (len(unread) > 1)
        lines.append(f"Part of the store could not be read, and was NOT copied: {unread[0].place}{more}.")
        lines.append("Mount its disk or get access to it, then migrate again to add the rest.")
    _finish(report, as_json, lines)


def _finish(report: Any, as_json: bool, lines: list[str]) -> None:
    content = report.to_dict()
    text = json.dumps(content, indent=2) if as_json else "\n".join(lines)
    click.echo(text.encode(errors="backslashreplace"))
    sys.exit(0 if content["ok"] else 1)


def _contents(report: StoreReport) -> str:
    experiments, runs = counted(report.experiments, "experiment"), counted(report.runs, "run")
    return f"{experiments}, {runs} and {counted(report.points, 'point')}"


def _extent(findings: Sequence[Finding]) -> str:
    return f"{counted(len(findings), 'problem')} in {counted(len({finding.path for finding in findings}), 'file')}"


def _listed(findings: Sequence[Finding], remark: str = "") -> list[str]:
    """The findings by kind, each kind followed by `remark`, in which `{}` is what repair does."""
    lines: list[str] = []
    for shown, rest in sorts_of(findings):
        lines += map(str, shown)
        lines += [f"    {rest} (--json lists all)"] * bool(rest)
        lines += [f"    {remark.format(shown[0].repair)}"] * bool(remark)
    return lines


def _notes(report: StoreReport, *skipped: str) -> list[str]:
    """One line for each sort of note: a store that MLflow 3 wrote has one for every run."""
    sorts: dict[str, list[Finding]] = {}
    for note in report.notes:
        if note.kind not in skipped:
            sorts.setdefault(note.problem, []).append(note)
    return [f"Note: {first}" + (f", and {len(rest):,} more like it" if rest else "") for first, *rest in sorts.values()]


@contextmanager
def _progress(verb: str, first: float = 0.5) -> Iterator[Progress]:
    """A counter on standard error: rewritten in place on a terminal, and a line now and then in a log."""
    terminal = sys.stderr.isatty()
    width = 0

    def show(phrase: str) -> None:
        nonlocal width
        line = f"{verb}: {phrase}"
        width = max(width, len(line))
        click.echo(f"\r{line:{width}}" if terminal else line, nl=not terminal, err=True)

    try:
        yield throttled(show, first, every=0.1 if terminal else 2)
    finally:
        if terminal and width:
            click.echo("\r" + " " * width + "\r", nl=False, err=True)
