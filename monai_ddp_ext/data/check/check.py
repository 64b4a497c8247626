"""Reading a cohort's files and applying the rules."""

from collections.abc import Iterable
from typing import Any

from monai_ddp_ext.data.check.cohort import TRAINING, VALIDATION, Cohort, case_files, label_values, training_side
from monai_ddp_ext.data.check.files.scan import Progress, scan
from monai_ddp_ext.data.check.files.summary import FileSummary, Summaries
from monai_ddp_ext.data.check.findings import CaseFinding, CaseReport, by_kind
from monai_ddp_ext.data.check.rules import alignment, integrity, layout, overlap
from monai_ddp_ext.data.check.rules import labels as label_rules


def check_cases(training: Iterable[Any], validation: Iterable[Any] = (), labels: Any = None) -> list[CaseFinding]:
    """The findings, gravest first. Files for which MONAI has no reader installed give none.

    Args:
        training: cases as in a MONAI data list. Without `validation`, a "fold" in them is the split.
        validation: the same.
        labels: the known label values: numbers, or a map of names to numbers or of numbers to names.
    """
    findings = check_cohort(cohort_of(training, validation, labels)).findings
    return [finding for finding in findings if finding.kind != "missing_package"]


def cohort_of(training: Iterable[Any], validation: Iterable[Any], labels: Any) -> Cohort:
    trained, validated = list(training), list(validation)
    sides = [TRAINING if validated else training_side(entry) for entry in trained] + [VALIDATION] * len(validated)
    return Cohort(case_files(trained + validated, sides), label_values(labels))


def check_cohort(cohort: Cohort, threads: int | None = None, progress: Progress | None = None) -> CaseReport:
    summaries, cached = scan(cohort.files(), threads, progress)
    return CaseReport(
        cases=len(cohort.cases),
        files=len(summaries),
        cached=cached,
        unopened=list(summaries.values()).count(FileSummary()),
        labels=sorted(cohort.labels) if cohort.labels else None,
        findings=apply_rules(cohort, summaries),
        notes=cohort.notes,
    )


def apply_rules(cohort: Cohort, summaries: Summaries) -> list[CaseFinding]:
    rules = (integrity, alignment, layout, label_rules, overlap)
    found = dict.fromkeys([*cohort.findings, *(each for rule in rules for each in rule.find(cohort, summaries))])
    return [finding for group in by_kind(list(found)).values() for finding in group]
