"""The restart policy for bad cases, and `skipped.json`, which keeps them out of later jobs too. Imports no torch."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.data.checksums import file_checksums
from monai_ddp_ext.data.skipping import case_key, is_pipeline_at_fault
from monai_ddp_ext.diagnose.job.bad_cases import BadCase, bad_cases, naming_cases
from monai_ddp_ext.diagnose.job.records import Outcome
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.launch import Job, Report
from monai_ddp_ext.launch.supervisor import Restart
from monai_ddp_ext.options import CasePolicy
from monai_ddp_ext.training.fingerprint import checksum
from monai_ddp_ext.variables import SKIPPED, SKIPPED_NAMES

FORMAT = 1
SKIPPED_FILE = "skipped.json"
_LONGEST_TAG = 4000
_HOW_TO_SKIP = "To train without such a case, set cases to skip (--cases skip, or ddp_ext.cases in MONAI Label)."
_FIX_PIPELINE = (
    "So many failures point at the transforms, the network or the loss, or at the way all the data was prepared, "
    "and not at single files. Nothing was left out. Fix the error that is quoted, and train again."
)


class BadCases:
    """Names the cases at fault in each failed attempt and, under "skip", restarts without them.

    Args:
        policy: the setting `cases`.
        state_dir: where to keep the list for later jobs.
        pipeline: the files that define the training. After a change in one, every case is tried again.
    """

    def __init__(self, policy: CasePolicy, state_dir: Path | None, pipeline: Sequence[str]) -> None:
        self.may_restart = policy == "skip"
        self._path = state_dir / SKIPPED_FILE if state_dir else None
        self._pipeline, self._total = sorted(file_checksums(pipeline).values()), 0
        self._signatures: dict[BadCase, str] = dict(self._read()) if self.may_restart else {}
        self._left_out: set[str] = set()  # An earlier job's bad case may be in none of this job's lists.

    def variables(self) -> dict[str, str]:
        if not self.may_restart:
            return {}
        names = "; ".join(map(str, self._signatures))[:_LONGEST_TAG]
        return {SKIPPED: " ".join(case_key(case.files) for case in self._signatures), SKIPPED_NAMES: names}

    def after(self, verdict: Verdict | None, outcome: Outcome, job: Job) -> tuple[Verdict | None, Restart | None]:
        """The verdict with its cases, and a restart, if leaving them out can help."""
        sent = [notice for record in outcome.records for notice in record.notices]
        self._left_out.update(key for notice in sent for key in notice.get("left_out", ()))
        self._total = max([self._total, *(notice.get("cases_seen", 0) for notice in sent)])
        if verdict is None:
            return None, None
        cases, verdict = list(bad_cases(verdict, outcome)), naming_cases(verdict, outcome)
        too_many = next((notice["too_many"] for notice in sent if "too_many" in notice), None)
        if too_many and verdict.status == "failed":
            if not cases:
                last = self.skipped()[-1]
                verdict = replace(Verdict.of(last.cause, None, f"Case {last}."), case=last.file)
            return self._blame_pipeline(verdict, too_many), None
        if not cases:
            return verdict, None
        if not self.may_restart:
            hint = "If all cases fail like these, look at the pipeline first." if len(cases) > 1 else _HOW_TO_SKIP
            return replace(verdict, remedy=f"{verdict.remedy} {hint}"), None
        known = {case_key(case.files) for case in self._signatures}
        new = {key: case for case in cases if case.files and (key := case_key(case.files)) not in known}
        if not new:
            hint = "It cannot be left out, since it is not in a list of dictionaries given to one of MONAI's datasets."
            return replace(verdict, remedy=f"{verdict.remedy} {hint}"), None
        failed = len(self._left_out | new.keys())
        # Before the first batch, a worker may have got only to the validation cases. It checks again at that batch.
        has_begun = any(notice.get("has_begun") for notice in sent)
        if is_pipeline_at_fault(failed, self._total * (1 if has_begun else 4)):
            return self._blame_pipeline(verdict, f"At least {failed} of {self._total} cases fail."), None
        if has_begun and failed >= self._total:
            return verdict, None
        self._left_out.update(new)
        self._signatures |= {case: self._signature(case) for case in new.values()}
        self._write()
        without = replace(job, env={**job.env, **self.variables()})
        return verdict, Restart(without, "Restarting without the case(s) at fault.")

    def skipped(self) -> list[BadCase]:
        return [case for case in self._signatures if case_key(case.files) in self._left_out]

    def added_to(self, report: Report) -> Report:
        return replace(report, skipped=tuple(self.skipped()))

    def _blame_pipeline(self, verdict: Verdict, finding: str) -> Verdict:
        self._signatures, self._left_out = {}, set()
        self._write()
        return replace(verdict, evidence=f"{verdict.evidence}\n{finding}", remedy=_FIX_PIPELINE)

    def _signature(self, case: BadCase) -> str:
        return checksum([sorted(file_checksums(case.files).items()), self._pipeline])

    def _read(self) -> list[tuple[BadCase, str]]:
        """Those whose files are unchanged. If the list is damaged, its cases are simply found again."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads(self._path.read_bytes()) if self._path else {}
            entries = [(BadCase.from_dict(entry), entry["signature"]) for entry in content["cases"]]
            if content["format"] <= FORMAT:
                return [(case, signature) for case, signature in entries if signature == self._signature(case)]
        return []

    def _write(self) -> None:
        if self._path:
            with suppress(OSError):
                cases = [{**asdict(case), "signature": signature} for case, signature in self._signatures.items()]
                write_json(self._path, {"format": FORMAT, "cases": cases})
