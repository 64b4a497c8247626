"""The cases that workers found at fault, and the verdict that names them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from monai_ddp_ext.diagnose.job.records import Outcome
from monai_ddp_ext.diagnose.job.root_cause import Verdict

_NAMED = 3


@dataclass(frozen=True)
class BadCase:
    cause: str
    file: str
    """The one of its files to name."""
    reason: str
    files: tuple[str, ...] = ()
    """All its files, as the data list has them. Empty if the case cannot be left out of that list."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "BadCase":
        return cls(data["cause"], data["file"], data["reason"], tuple(data["files"]))

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


def bad_cases(verdict: Verdict, outcome: Outcome) -> dict[BadCase, int]:
    """Each with the rank that found it. A suspect counts only once the training has ended with NaN."""
    kinds = ("bad_case", "suspect") if verdict.cause == "non_finite_loss" else ("bad_case",)
    found: dict[str, tuple[BadCase, int]] = {}
    for record in sorted(outcome.records, key=lambda record: record.rank != verdict.rank):
        for case in (BadCase.from_dict(notice[kind]) for notice in record.notices for kind in kinds if kind in notice):
            found.setdefault(case.file, (case, record.rank))
    return dict(found.values()) if verdict.status == "failed" else {}


def naming_cases(verdict: Verdict, outcome: Outcome) -> Verdict:
    """The verdict with the cases at fault, or else with the files that the failing worker was busy with."""
    if cases := bad_cases(verdict, outcome):
        first, rank = next(iter(cases.items()))
        lines = [f"Case {case}." for case in list(cases)[:_NAMED]]
        lines += [f"{len(cases) - _NAMED} more cases fail too."] * (len(cases) > _NAMED)
        named = Verdict.of(first.cause, rank, "\n".join([*lines, verdict.evidence]))
        # The error's own remedy is the more exact one, unless it would repeat what these lines say.
        is_more_exact = first.cause == verdict.cause == "shape_mismatch"
        return replace(named, case=first.file, remedy=verdict.remedy if is_more_exact else named.remedy)
    for record in sorted(outcome.records, key=lambda record: record.rank != verdict.rank):
        is_its_error = record.rank == verdict.rank
        for notice in reversed(record.notices):
            if is_its_error and "working_on" in notice:
                evidence = f"{verdict.evidence}\n{notice['working_on']}"
                cause = notice.get("cause") if verdict.cause == "exception" else None
                return Verdict.of(cause, verdict.rank, evidence) if cause else replace(verdict, evidence=evidence)
            if verdict.cause == "non_finite_loss" and "first_nan" in notice:
                return replace(verdict, evidence=f"{verdict.evidence}\n{notice['first_nan']}")
    return verdict
