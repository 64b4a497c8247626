"""An error in the network, the loss, post-processing or a metric: which case of the batch is at fault."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from monai.inferers import Inferer
from monai.metrics import Metric
from monai.transforms import Transform
from torch import nn

from monai_ddp_ext.data.failing import batches, frames, labels
from monai_ddp_ext.data.failing.items import Named, case_at, case_in, crops_of, shapes, tensors_of
from monai_ddp_ext.diagnose.job.bad_cases import BadCase

Test = Callable[[Named, dict[str, torch.Tensor]], BadCase | None]
"""Whether another case, loaded, would fail in the same way."""

_ABOUT_SHAPES = re.compile(r"shape|size|channel|dimension|\d-?D\b", re.IGNORECASE)


@dataclass(frozen=True)
class Member:
    """One case of a batch."""

    case: Named
    rows: slice
    tensors: dict[str, torch.Tensor]
    """Its rows of the batch."""

    @property
    def first(self) -> dict[str, torch.Tensor]:
        return {key: tensor[0] for key, tensor in self.tensors.items()}


def members(batch: Any = None) -> list[Member]:
    """Of the batch that this thread is working on. A case may have several rows, one for each crop."""
    draw, taken = batches.current.draw, batches.current.batch
    tensors = tensors_of(batch if taken is None else taken)
    count = len(next(iter(tensors.values()), ()))
    plain = {key: tensor.as_subclass(torch.Tensor) for key, tensor in tensors.items() if len(tensor) == count}
    cases = [case_at(draw.dataset(), index) for index in draw.indices] if draw else [None]
    if None in cases or (count % len(cases) and len(cases) > 1):
        cases = [case_in({key: tensors[key][row] for key in plain}) for row in range(count)]
    each = count // max(len(cases), 1)
    rows = (slice(number * each, (number + 1) * each) for number in range(len(cases)))
    return [
        Member(case, own, {key: tensor[own] for key, tensor in plain.items()})
        for case, own in zip(cases, rows, strict=True)
        if case
    ]


def is_step_error(error: BaseException) -> bool:
    """False for one in a handler or a script's other code, which has nothing to do with the last batch."""
    computing = frames.methods_of(nn.Module | Inferer | Metric | Transform, frames.calls(error))
    return any(True for _ in computing) or "device-side assert" in str(error)


def cases_in_step(error: BaseException, batch: list[Member]) -> tuple[list[BadCase], Test | None]:
    calls = frames.calls(error)
    if classes := labels.classes_in(error, calls):
        return _labels_out_of_range(classes, batch)
    call = next((call for call in frames.methods_of(nn.Module, calls) if "args" in call and "kwargs" in call), None)
    transform = frames.failing_transform(calls)
    text = frames.headline(error)
    is_about_shapes = bool(_ABOUT_SHAPES.search(text.partition(":")[2]))
    if not is_about_shapes and (batches.current.draw is None or batches.current.draw.is_first):
        return [], None  # Nothing shows that any case would pass.
    if call:
        failing, module = _failing_alone(call, batch, text), call["self"]
        name = type(module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module).__name__
    else:
        failing, name = batch if len(batch) == 1 else [], transform[0] if transform else "validation"
    cause = "shape_mismatch" if is_about_shapes else "transform_failed" if transform else "bad_case"

    def bad(case: Named, tensors: dict[str, torch.Tensor]) -> BadCase:
        return case.bad(cause, f"{name} fails on it ({shapes(tensors)}) with {text}")

    def outline(tensors: dict[str, torch.Tensor]) -> object:
        return [
            (each.ndim, len(each)) if "channel" in text else each.shape for each in tensors.values() if each.ndim > 1
        ]

    def test(case: Named, tensors: dict[str, torch.Tensor]) -> BadCase | None:
        return bad(case, tensors) if outline(tensors) == outline(failing[0].first) else None

    return [bad(member.case, member.first) for member in failing], test if is_about_shapes else None


def _labels_out_of_range(classes: int, batch: list[Member]) -> tuple[list[BadCase], Test]:
    def test(case: Named, tensors: dict[str, torch.Tensor]) -> BadCase | None:
        wrong = labels.outside(tensors, classes)
        reason = f"label value {wrong and wrong[1]}, but the network has {classes} classes"
        return case.bad("label_out_of_range", reason, wrong[0]) if wrong else None

    found = [test(member.case, member.tensors) for member in batch]
    if not any(found):  # CUDA may report it only in the next step.
        found = [test(case, crop) for case, crop in recent_crops()]
    return list(filter(None, found)), test


def recent_crops(draws: int = 4) -> Iterator[tuple[Named, dict[str, torch.Tensor]]]:
    """The cases of the last few batches, loaded again."""
    for draw in list(batches.recent)[-draws:]:
        dataset: Any = draw.dataset()
        for index in draw.indices if dataset is not None else ():
            if case := case_at(dataset, index):
                yield from ((case, crop) for crop in crops_of(dataset[index]))


def _failing_alone(call: frames.Variables, batch: list[Member], text: str) -> list[Member]:
    """Repeat the call with each case's rows. An error that does not recur was not the case's."""
    module, count = call["self"], batch[-1].rows.stop
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    for layer in module.modules():
        if "BatchNorm" in type(layer).__name__:  # It would need several rows, or the other ranks.
            layer.eval()

    def part(value: Any, rows: slice) -> Any:
        if type(value) in (list, tuple):
            return type(value)(part(each, rows) for each in value)
        return value[rows] if isinstance(value, torch.Tensor) and value.ndim and len(value) == count else value

    def fails(member: Member) -> bool:
        try:
            with torch.no_grad():
                module(*part(call["args"], member.rows), **call["kwargs"])
        except Exception as again:
            return _without_numbers(frames.headline(again)) == _without_numbers(text)
        return False

    return list(filter(fails, batch))


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)[:60]
