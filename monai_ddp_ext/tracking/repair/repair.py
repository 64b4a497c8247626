"""Repair a file store in place."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_ddp_ext.compat.system import RENAMES_OPEN_FILES
from monai_ddp_ext.errors import DDPExtError
from monai_ddp_ext.tracking.filestore.check import read_all
from monai_ddp_ext.tracking.filestore.findings import Finding, StoreReport
from monai_ddp_ext.tracking.filestore.fixes import Fix
from monai_ddp_ext.tracking.filestore.layout import Location, find_store
from monai_ddp_ext.tracking.filestore.progress import Progress
from monai_ddp_ext.tracking.filestore.scan import Scanner
from monai_ddp_ext.tracking.repair.changes import Changer, Declined, carry_late_points, late_entries
from monai_ddp_ext.tracking.repair.quarantine import Quarantine

_LATE_WRITE_SECONDS = 0.25


@dataclass
class RepairReport(StoreReport):
    """`damage` is what was found: each finding is in `repaired` or, with the reason, in `left`."""

    repaired: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    quarantine: Path | None = None
    late_points: int = 0

    @property
    def ok(self) -> bool:
        return not self.left


class _Damaged(Exception):
    pass


def repair_store(
    store: Location, quarantine: Location | None = None, *, progress: Progress | None = None
) -> RepairReport:
    """Repair the file store at a path or `file:` URI. Originals go to `quarantine`, by default `STORE.quarantine`.

    A sound store is not touched, and gets no quarantine. The report is `ok` if no damage is left.

    Args:
        store: the path or `file:` URI of an `mlruns` folder.
        quarantine: a folder outside the store.
        progress: called often, with a phrase such as "run 12 of 40, 600,000 points".

    Raises:
        UsageError: `store` is not a file store, or `quarantine` is inside it.
        DDPExtError: the quarantine cannot be written.

    Example::

        report = repair_store("mlruns")
        print(len(report.repaired), report.left, report.quarantine)
    """
    root = find_store(store)
    keeper = Quarantine(root, quarantine)
    try:
        if all(session.finished and not late_entries(session) for session in keeper.sessions()):
            try:
                report = RepairReport(root)
                read_all(Scanner(report, progress, _stop))
                return report
            except _Damaged:
                pass
        with keeper.locked():
            return _Repair(keeper).run(progress)
    except OSError as failure:
        raise DDPExtError(
            f"The repair of {root} stopped: {failure}. Nothing was lost. "
            f"Make room in {keeper.folder}, or give a writable folder with --quarantine, and repair again."
        ) from failure


def _stop(findings: Sequence[Finding], fixes: Sequence[Fix]) -> None:
    raise _Damaged


class _Repair:
    """One pass over the store, under the lock. Each fix is made as soon as its damage is found."""

    def __init__(self, keeper: Quarantine) -> None:
        self._keeper = keeper
        self._report = RepairReport(keeper.root)
        self._changer: Changer | None = None
        self._interrupted = False

    def run(self, progress: Progress | None) -> RepairReport:
        report, sessions = self._report, self._keeper.recover()
        for session in sessions:
            report.late_points += carry_late_points(session, late_entries(session))
        read_all(Scanner(report, progress, self._fix))
        if self._changer and (session := self._changer.session).changes:
            if self._changer.writers_near:
                time.sleep(_LATE_WRITE_SECONDS)
            report.late_points += carry_late_points(session, late_entries(session))
            report.quarantine = session.folder
            sessions.append(session)
        elif self._changer:
            self._changer.session.discard()
        if not self._interrupted:
            for session in sessions:
                if not session.finished:
                    # `restore` undoes an interrupted repair together with the one that completed it.
                    session.record({"action": "done", "continued": session is not sessions[-1]})
        return report

    def _fix(self, findings: Sequence[Finding], fixes: Sequence[Fix]) -> None:
        reason = ""
        try:
            for fix in fixes:
                self._changer = self._changer or Changer(self._keeper.begin())
                self._changer.apply(fix, sorted({finding.kind for finding in findings}))
        except Declined as refusal:
            reason = str(refusal)
        except OSError as failure:
            reason = f"could not be changed: {failure.strerror or failure}"
            if isinstance(failure, PermissionError) and not RENAMES_OPEN_FILES:
                reason += "; close any program that has it open, and repair again"
            self._interrupted |= not isinstance(failure, PermissionError | FileNotFoundError)
        if fixes and not reason:
            self._report.repaired += findings
        else:
            self._report.left += [replace(finding, detail=reason or finding.detail) for finding in findings]
