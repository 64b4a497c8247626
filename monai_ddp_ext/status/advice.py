"""Signs that a running training wastes its time. Each has a floor in seconds, so that quick steps never raise it."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median, median_low
from typing import Any

Status = Mapping[str, Any]


def advice(status: Status, epoch_seconds: Sequence[float]) -> Iterator[tuple[str, str]]:
    """Each with a name for its kind."""
    workers = [each for each in status["workers"] if each["steps_timed"] >= 8]
    found = {
        "slow_worker": _slow_worker(workers),
        "waiting_for_data": _waiting_for_data(workers),
        "slowing_epochs": _slowing(epoch_seconds),
        "zero_score": _zero_score(status),
    }
    return ((name, text) for name, text in found.items() if text)


def _slow_worker(workers: list[Status]) -> str | None:
    timed = sorted((each for each in workers if each["own_seconds"] is not None), key=lambda each: each["own_seconds"])
    if len(timed) < 2:
        return None
    slowest, usual = timed[-1], median(each["own_seconds"] for each in timed[:-1])
    own, step = slowest["own_seconds"], slowest["step_seconds"]
    if own < 2 * usual or own - usual < max(0.1, step / 3) or slowest["steps_timed"] * step < 3:
        return None
    is_data = (slowest["data_seconds"] or 0) > own / 2
    hint = "It waits for data: look at its cases and its disk." if is_data else "See whether another job shares it."
    return (
        f"Worker {slowest['rank']} ({slowest['device']}) holds the others up: its own part of a step takes "
        f"{own:.2g} s, and theirs {usual:.2g} s. {hint}"
    )


def _waiting_for_data(workers: list[Status]) -> str | None:
    def waits(worker: Status) -> bool:
        data = worker["data_seconds"] or 0
        return bool(data >= max(0.1, 0.6 * worker["step_seconds"]) and data * worker["steps_timed"] >= 3)

    if not workers or 2 * len(waiting := list(filter(waits, workers))) <= len(workers):
        return None
    data, step = (median(each[name] for each in waiting) for name in ("data_seconds", "step_seconds"))
    return (
        f"The workers mostly wait for data: {data:.2g} s of each step's {step:.2g} s. Raise the loader's num_workers, "
        "or cache the cases with CacheDataset or PersistentDataset."
    )


def _slowing(seconds: Sequence[float]) -> str | None:
    if (third := len(seconds) // 3) < 2:
        return None
    first, middle, last = map(median_low, (seconds[:third], seconds[third:-third], seconds[-third:]))
    if middle < 1.2 * first or last < max(1.2 * middle, 1.6 * first, first + 1):
        return None
    return (
        f"Epochs keep slowing: their steps took {first:.3g} s at first, then {middle:.3g} s, and now {last:.3g} s. "
        "Look for a list or a graph that grows with each step, RAM that runs out, or a GPU that overheats."
    )


def _zero_score(status: Status) -> str | None:
    """A small structure can take some epochs to be found."""
    scores = [value for _, value in status["curves"]["score"]]
    if len(scores) < 5 or any(abs(value) > 1e-6 for value in scores) or status["epoch"] < (status["epochs"] or 0) / 10:
        return None
    return (
        f"{status['score']['name']} has been 0 in all {len(scores)} validations, up to epoch {status['epoch']}. Check "
        "the labels with `monai-ddp cases check`, and that post-processing turns prediction and label into one form."
    )
