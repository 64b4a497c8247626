"""The check before each training. It only warns, since the user's own pipeline decides what is bad."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from monai_ddp_ext import notices
from monai_ddp_ext.data.check.check import apply_rules, cohort_of
from monai_ddp_ext.data.check.cohort import TRAINING, VALIDATION, Cohort
from monai_ddp_ext.data.check.files.scan import Progress, scan
from monai_ddp_ext.data.check.findings import KINDS, CaseFinding, by_kind, listed
from monai_ddp_ext.data.check.rules.labels import are_masks, masks_by_key
from monai_ddp_ext.tracking.filestore.findings import counted, printable

logger = logging.getLogger(__name__)

_MANY_FILES = 20
_MOST_LINES = 5  # of one kind
_MOST_NAMES = 5  # in one line
_HARMLESS = ("empty_label", "missing_package")


def warn_of_cases(
    training: Iterable[Any], validation: Iterable[Any] = (), labels: Any = None, progress: Progress | None = None
) -> list[CaseFinding]:
    """Log what `check_cases` finds, and return it. Never raises. `progress` can keep a heartbeat going."""

    def on_progress(done: int, total: int) -> None:
        if not done and total >= _MANY_FILES:
            logger.info("Checking %s before training. Next time, only changed ones are read.", counted(total, "file"))
        if progress:
            progress(done, total)

    try:
        cohort = cohort_of(training, validation, labels)
        summaries, _ = scan(cohort.files(), None, on_progress)
        findings = apply_rules(cohort, summaries)
        targets = {path for masks in masks_by_key(cohort, summaries).values() if not are_masks(masks) for path in masks}
        _log(_without_intended(findings, cohort, targets))
    except Exception as error:
        logger.warning("The cases could not be checked (%r). Training goes on.", error)
        return []
    return [finding for finding in findings if finding.kind != "missing_package"]


def _without_intended(findings: list[CaseFinding], cohort: Cohort, targets: set[str]) -> list[CaseFinding]:
    """What holds for the whole dataset is probably meant, and gets one line."""
    if targets:
        level = logging.WARNING if cohort.labels else logging.INFO
        text = "Most labels, such as %s, hold fractions or very many values, so they are not checked as masks."
        logger.log(level, text, printable(min(targets)))
        findings = [each for each in findings if not (each.file in targets and each.kind.endswith("_label"))]
    trained, validated = (
        {path for case in cohort.cases if case.side == side for paths in case.images.values() for path in paths}
        for side in (TRAINING, VALIDATION)
    )
    if trained == validated and any(each.kind == "overlap" for each in findings):
        logger.warning("The validation cases are the training cases, so the score says nothing about new cases.")
        findings = [each for each in findings if each.kind != "overlap"]
    return findings


def _log(findings: list[CaseFinding]) -> None:
    for kind, group in by_kind(findings).items():
        level = logging.INFO if kind in _HARMLESS else logging.WARNING
        if len(group) > _MOST_LINES:
            logger.log(level, "%s: %s. The first is %s", KINDS[kind], _names(group), group[0])
        else:
            for finding in group:
                logger.log(level, "%s", finding)
    if grave := [finding for finding in findings if finding.kind not in _HARMLESS]:
        text = f"The check before training found {counted(len(grave), 'problem')}, in {_names(grave)}."
        notices.warn(logger, f"{text} The log's start has the details, and so has `monai-ddp cases check`.")


def _names(findings: list[CaseFinding]) -> str:
    """With its folder, since an image and its label, or all cases' images, may have one name."""
    files = dict.fromkeys(finding.file for finding in findings)
    return printable(listed((os.path.join(*file.split(os.sep)[-2:]) for file in files), _MOST_NAMES))
