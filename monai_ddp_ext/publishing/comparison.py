"""The scores of several models on one round's validation cases, and saying in words how they compare."""

from dataclasses import dataclass, field

from monai_ddp_ext.publishing.decision import clearly_worse_than, is_number, margin, shortfall
from monai_ddp_ext.publishing.index import Version

_COLLAPSE = 20  # margins, which is 0.4 of Dice: more than random transforms explain


@dataclass
class Comparison:
    cases: list[str]
    metric: str | None = None
    lower_is_better: bool = False
    scores: dict[str, float] = field(default_factory=dict)
    """By a model's checksum. A score may be NaN."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why a model has no score."""

    def has_tried(self, version: Version) -> bool:
        return version.sha256 in self.scores or version.sha256 in self.problems

    def score(self, version: Version | None) -> float | None:
        """None unless it is finite."""
        score = self.scores.get(version.sha256) if version else None
        return score if is_number(score) else None

    def beats(self, score: float | None, best: Version | None) -> bool:
        if score is None or not is_number(score):
            return False
        if best and not self.has_tried(best):  # It is not scored yet, or another round has just made it.
            return False
        other = self.score(best)
        return other is None or shortfall(score, other, self.lower_is_better) <= 0

    def describe(self, score: float) -> str:
        return f"{self.metric} {score:.4g} on {len(self.cases)} validation case{'s' * (len(self.cases) != 1)}"

    def reason_to_hold(self, score: float, served: Version, best: Version | None) -> str | None:
        than = clearly_worse_than(score, self.score(served), self.score(best), self.lower_is_better)
        if than is None:
            return None
        reference = self.scores[served.sha256]
        said = f"it has {self.describe(score)}, against {reference:.4g} for the served version {served.number}"
        if than == "best" and best:
            reference = self.scores[best.sha256]
            said += f" and {reference:.4g} for the best, version {best.number}"
        return f"{said} (the margin is {margin(reference, self.lower_is_better):.2g})"

    def published(self, number: int, score: float | None, baseline: Version | None) -> tuple[str, bool]:
        """A line on a version that is now served, and whether the user may well want the baseline back."""
        said = f"Version {number} is published"
        if score is None:
            why = f"{self.metric} is not one number" if self.metric else "the validation has no key metric"
            return f"{said} without a check, since {why if self.cases else 'there is no validation case'}.", True
        said += f": it has {self.describe(score)}"
        if baseline is None:
            return f"{said}. No model was served before, so there was none to compare it with.", False
        if (before := self.score(baseline)) is None:
            problem = self.problems.get(baseline.sha256, "has no finite score")
            return f"{said}. The model served before {problem}, and is kept as version {baseline.number}.", False
        said += f", against {before:.4g} for version {baseline.number}, which was served before."
        is_worse = bool(clearly_worse_than(score, before, None, self.lower_is_better))
        return said + " That is clearly worse." * is_worse, is_worse

    def collapsed(self, version: Version, by_case: dict[str, float | None]) -> list[str]:
        """The cases on which the same model now scores far worse than it did, so that their files must have changed."""
        pairs = {case: (version.case_scores.get(case), now) for case, now in by_case.items()}
        return [
            case
            for case, (then, now) in sorted(pairs.items())
            if version.metric == self.metric and then is not None and now is not None
            if shortfall(now, then, self.lower_is_better) > _COLLAPSE * margin(then, self.lower_is_better)
        ]

    def leak(self, version: Version | None) -> str | None:
        if version and (seen := set(version.training_cases) & set(self.cases)):
            return f"Version {version.number} has trained on {len(seen)} of these cases, so its score may be too good."
        return None
