"""A served model's rounds, for the status page."""

from datetime import datetime
from typing import Any

from monai_ddp_ext.publishing.store import ModelStore

_CASES_SHOWN = 5


def overview(store: ModelStore) -> dict[str, Any]:
    """The latest round first, and the cases on which the latest model scored lowest."""
    index = store.read()
    served, versions = index.history[-1] if index.history else None, index.versions[::-1]
    rounds = [
        {
            "version": each.number,
            "time": f"{datetime.fromisoformat(each.time).astimezone():%Y-%m-%d %H:%M}",
            "name": each.name,
            "score": each.score,
            "state": "served" if each.number == served else "held back" if each.held_back else "",
        }
        for each in versions
    ]
    scores = next((each.case_scores for each in versions if each.case_scores), {})
    known = sorted((score, case) for case, score in scores.items() if score is not None)
    lowest = [{"case": case, "score": score} for score, case in known[:_CASES_SHOWN]]
    return {"model": {"served": served, "rounds": rounds, "lowest": lowest}}
