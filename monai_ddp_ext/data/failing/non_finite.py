"""A loss or weights that are not finite: which case brought that about."""

import logging
from collections.abc import Iterable
from dataclasses import asdict

import torch

from monai_ddp_ext import notices
from monai_ddp_ext.data.cases import listed_cases
from monai_ddp_ext.data.failing import batches
from monai_ddp_ext.data.failing.items import Named, case_at, listed_case
from monai_ddp_ext.data.failing.step import recent_crops
from monai_ddp_ext.diagnose.job.bad_cases import BadCase

logger = logging.getLogger(__name__)

CAUSE = "non_finite_loss"


def holding_non_finite(case: Named, tensors: dict[str, torch.Tensor]) -> BadCase | None:
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            what = "NaN" if tensor.isnan().any() else "an infinite value"
            return case.bad(CAUSE, f"its {key} holds {what} after the transforms, so the loss is not finite", key)
    return None


def warn_of_recent_cases() -> None:
    """The weights have just turned NaN, in a loop whose loss we do not see."""
    draws = list(batches.recent)[-4:]
    cases = [case_at(draw.dataset(), index) for draw in draws if draw.dataset() is not None for index in draw.indices]
    # The file too, since another random crop may miss the voxel.
    found = [*_in_files(filter(None, cases)), *(holding_non_finite(*crop) for crop in recent_crops())]
    for case in {case.file: case for case in found if case}.values():
        notices.warn(logger, f"The NaN probably came from case {case}.", suspect=asdict(case))


def suspect_all_drawn() -> None:
    """The training has ended with NaN. Any case that it drew from may have been the cause."""
    listed = (case for dataset in batches.datasets()[:1] for case in listed_cases(dataset) or ())
    for case in _in_files(filter(None, map(listed_case, listed))):
        notices.send(suspect=asdict(case))


def _in_files(cases: Iterable[Named]) -> list[BadCase]:
    from monai_ddp_ext.data.check import check_cases

    by_file = {file: case for case in cases for files in case.case.values() for file in files if isinstance(file, str)}
    findings = check_cases([case.case for case in {id(case): case for case in by_file.values()}.values()])
    files = [str(finding.file) for finding in findings if finding.kind == "non_finite"]
    reason = "the file holds NaN or an infinite value"
    return [by_file[file].bad(CAUSE, reason, file=file) for file in files if file in by_file]
