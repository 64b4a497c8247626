"""Whether a model is clearly worse than another. All scores are of the same validation cases."""

import math

MARGIN = 0.02
ERROR_MARGIN = 0.1


def is_number(score: float | None) -> bool:
    return score is not None and math.isfinite(score)


def margin(reference: float, lower_is_better: bool) -> float:
    """A distance or a loss has no natural scale, so its margin is a share of it. So is a negated loss's."""
    if lower_is_better or reference < 0:
        return ERROR_MARGIN * abs(reference)
    return MARGIN * max(1, reference)


def shortfall(score: float, reference: float, lower_is_better: bool) -> float:
    """How much worse `score` is; negative if it is better."""
    return score - reference if lower_is_better else reference - score


def clearly_worse_than(score: float, served: float | None, best: float | None, lower_is_better: bool) -> str | None:
    """Which of the two holds a model back: "served", "best" or neither.

    The best version counts so that small losses cannot add up over rounds. It never blocks an improvement.
    """
    if served is None or not is_number(served):
        return None
    if not is_number(score):
        return "served"
    if shortfall(score, served, lower_is_better) <= 0:
        return None
    for name, reference in (("served", served), ("best", best)):
        if reference is not None and is_number(reference):
            excess = shortfall(score, reference, lower_is_better) - margin(reference, lower_is_better)
            if excess > 1e-9:
                return name
    return None
