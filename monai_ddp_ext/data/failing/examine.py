"""After the error that ends a worker: find the cases at fault, and tell the supervisor."""

import random
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

from monai_ddp_ext import notices
from monai_ddp_ext.data import skipping
from monai_ddp_ext.data.failing import batches, frames, loading, non_finite, step
from monai_ddp_ext.data.failing.items import Named, case_at, crops_of
from monai_ddp_ext.diagnose.job.bad_cases import BadCase
from monai_ddp_ext.diagnose.job.records import Raised, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import from_error
from monai_ddp_ext.launch.worker.stack_reporter import describe

_SECONDS_FOR_OTHERS = 40.0  # The agent waits 60.
_NAMED = 3
_OF_CASES = ("exception", "bad_case", "label_out_of_range", "transform_failed", "shape_mismatch")
_PROOF_OF_BROKEN_PIPELINE = 10  # If at most a fifth were bad, so many in a row would be one chance in a million.


def report_case(case: BadCase) -> None:
    notices.send(bad_case=asdict(case), cases_seen=skipping.cases_seen(), has_begun=bool(batches.recent))


def examine(error: BaseException) -> None:
    raised = Raised.from_dict(describe(error, with_source=False))
    if raised.is_secondary:
        return
    verdict, calls = from_error(raised, WorkerRecord(0)), frames.calls(error)
    # A full disk or GPU, or a file server's hiccup, strikes whichever case comes by.
    may_be_case = verdict.cause in _OF_CASES and not verdict.transient
    dataset, draw = loading.failing_dataset(calls), loading.failed_draw(calls)
    if dataset is not None and (case := loading.case_in_traceback(error)):
        notices.send(working_on=f"It was loading {case.file}.")
        if may_be_case:
            _report([case], loading.without_cache(dataset), _fails_to_load)
    elif draw:
        _say_working_on(case_at(draw.dataset(), index) for index in draw.indices)
        if may_be_case:
            cases, differing = loading.cases_in_draw(draw)
            if differing:
                notices.send(working_on=differing, cause="shape_mismatch")
            _report(cases, draw.dataset(), _fails_to_load)
    elif step.is_step_error(error) and (batch := step.members()) and verdict.cause != non_finite.CAUSE:
        _say_working_on(member.case for member in batch)
        if may_be_case:
            cases, test = step.cases_in_step(error, batch)
            dataset = batches.current.draw and batches.current.draw.dataset()
            _report(cases, dataset if test else None, partial(_fails_test, test))
    elif verdict.cause == non_finite.CAUSE and not any(
        getattr(each, "is_named", False) for each in frames.chain(error)
    ):
        non_finite.suspect_all_drawn()


def _say_working_on(cases: Iterable[Named | None]) -> None:
    if files := list(dict.fromkeys(case.file() for case in cases if case)):
        more = f" and {len(files) - 4} more" * (len(files) > 4)
        notices.send(working_on=f"It was working on {', '.join(files[:4])}{more}.")


def _report(cases: list[BadCase], dataset: Any, attempt: Callable[[Any, int], BadCase | None]) -> None:
    """Then try other cases while most fail. A broken pipeline would otherwise cost a restart for each case."""
    found = {case.file: case for case in cases}
    for case in found.values():
        report_case(case)
    if not found or dataset is None:
        return
    passed, deadline = 0, time.monotonic() + _SECONDS_FOR_OTHERS
    for index in random.Random(0).sample(range(len(dataset)), len(dataset)):  # Bad cases may lie side by side.
        if not passed and len(found) >= _PROOF_OF_BROKEN_PIPELINE:
            return notices.send(too_many=f"All {len(found)} cases that were tried fail.")
        if passed > len(found) or time.monotonic() > deadline or (len(found) >= _NAMED and not skipping.is_on()):
            return
        case_bad = attempt(dataset, index)
        passed += case_bad is None
        if case_bad and case_bad.file not in found:
            found[case_bad.file] = case_bad
            report_case(case_bad)


def _fails_to_load(dataset: Any, index: int) -> BadCase | None:
    return loading.load_alone(dataset, index)[1]


def _fails_test(test: step.Test | None, dataset: Any, index: int) -> BadCase | None:
    (item, bad), case = loading.load_alone(dataset, index), case_at(dataset, index)
    if item is None or case is None or test is None:
        return bad
    return next(filter(None, (test(case, crop) for crop in crops_of(item))), None)
