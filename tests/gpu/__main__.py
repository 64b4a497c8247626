"""Test monai-ddp-ext on this machine's GPUs, without a network, and print one table. See docs/gpu-kit.md."""

import argparse
import shutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from tests.gpu import ROOT, wheels
from tests.gpu.checks import CHECKS
from tests.gpu.jobs import Failed, Job, Skipped, environment
from tests.gpu.table import Row, passed, table

CACHE = ROOT / ".gpu-kit"
SECONDS = 465  # leaves time to end the last job within 8 minutes
_SECONDS_TO_START = 150  # for the first imports, which compile


def run_check(check, job):
    started = time.monotonic()
    job.folder.mkdir(parents=True)
    try:
        result, figures = "ok", check.function(job)
    except Skipped as reason:
        result, figures = "skipped", str(reason)
    except Exception as failure:
        result, figures = "FAILED", str(failure) if isinstance(failure, Failed) else repr(failure)
        (job.folder / "failure.log").write_text(traceback.format_exc())
    if result != "FAILED":
        shutil.rmtree(job.folder, ignore_errors=True)
    return Row(check.name, result, time.monotonic() - started, figures, "" if job.on_gpu else check.stand_in)


def run_checks(checks, logs, env, machine, deadline):
    """One row for each check, whatever happens to the others."""
    rows, why_not = [], "no time was left"
    try:
        for check in checks:
            if (now := time.monotonic()) >= deadline:
                break
            rows.append(run_check(check, Job(logs / check.name, env, min(now + check.seconds, deadline), machine)))
            print(f"{check.name}: {rows[-1].result}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        why_not = "interrupted"
    return rows + [Row(check.name, "NOT RUN", 0, why_not) for check in checks[len(rows) :]]


def describe_machine(folder, env):
    job = Job(folder, env, time.monotonic() + _SECONDS_TO_START, {})
    with suppress(Failed):  # It describes the machine first, and then only compiles.
        job.python("tests.gpu.machine")
    try:
        return job.read("machine.json")
    except Failed as failure:
        sys.exit(f"Importing torch and asking it for GPUs failed ({failure}). See {folder / 'output.log'}.")


def parse(words):
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"run only these: {', '.join(names)}")
    parser.add_argument("--cpu", action="store_true", help="rehearse, with the CPU in the GPU's place")
    parser.add_argument("--installed", action="store_true", help="use this Python's packages, not the wheels")
    parser.add_argument("--out", type=Path, default=CACHE / "out", help="folder for the table and failed checks' logs")
    given = parser.parse_args(words)
    if unknown := sorted(set(given.checks) - set(names)):
        parser.error(f"no check is named {', '.join(unknown)}. There are: {', '.join(names)}.")
    return given


def main(words):
    started, given = time.monotonic(), parse(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    site = None if given.installed else CACHE / "site"
    if site:
        wheels.unpack(wheels.WHEELS, site)
        sys.path.append(str(site))
    env = environment(CACHE, site) | ({"CUDA_VISIBLE_DEVICES": ""} if given.cpu else {})
    checks = [check for check in CHECKS if check.name in given.checks or not given.checks]
    work = CACHE / "work"
    shutil.rmtree(work, ignore_errors=True)

    machine = describe_machine(work / "machine", env)
    if not (machine["gpus"] or given.cpu):
        sys.exit(f"torch sees no GPU (driver: {machine['driver']}). To rehearse on the CPU, pass --cpu.")
    rows = run_checks(checks, work, env, machine, started + SECONDS)
    text = table(machine, rows, time.monotonic() - started)
    print(text, flush=True)
    keep(text, work, [row.check for row in rows if row.result == "FAILED"], given.out)
    return 0 if passed(rows) else 1


def keep(text, work, failed, out):
    """Two files, since they may have to be fetched from another machine."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "table.md").write_text(f"{text}\n")
    (out / "failures.log").unlink(missing_ok=True)
    if failed:
        files = [
            file for name in failed for kind in ("*.log", "report.json") for file in sorted((work / name).rglob(kind))
        ]
        parts = [f"===== {file.relative_to(work)}\n{file.read_text(errors='replace')}\n" for file in files]
        (out / "failures.log").write_text("".join(parts))
        print(f"The logs of the failed checks are in {out / 'failures.log'}.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
