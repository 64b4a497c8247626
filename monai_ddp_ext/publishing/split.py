"""The stable split: a case stays on its side, so that the served model has not trained on the validation cases."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.checkpoint.files import set_aside
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.publishing.names import case_file, short_names

logger = logging.getLogger(__name__)

FORMAT = 1
SPLIT_FILE = "validation_split.json"
_SIDES = ("training", "validation")

Sides = dict[str, list[str]]
"""By image file: the side of each case that is cut from it. Usually there is one."""


def stable_split(folder: Path, train: Sequence[Any], val: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Turn the stock split into the stable one, and remember it in `folder`.

    Where stock validates on nothing, all cases train. The known ones keep their side for later rounds.
    """
    path, cases = folder / SPLIT_FILE, [*train, *val]
    known = _read(path)
    if not train or not (val or known):  # a request that will be refused, or nothing has been split yet
        return list(train), list(val)
    sides, updated = assign(known, list(map(case_file, cases)), len(val))
    if updated != known:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_json(path, {"format": FORMAT, "cases": updated})
        except OSError as failure:
            raise UsageError(f"Cannot write {path}: {failure.strerror}. Make it writable, with free space.") from None
    if not val:
        return list(train), []
    ours = [[case for case, side in zip(cases, sides, strict=True) if side == wanted] for wanted in _SIDES]
    if sides != _as_stock(len(cases), len(val)):
        logger.info("Each case stays on its side of the split: %d train, and %d validate.", *map(len, ours))
    return ours[0], ours[1]


def assign(known: Sides, files: list[str], wanted: int) -> tuple[list[str], Sides]:
    """Each case's side, and what to remember. `wanted` is the number of cases that stock would validate on."""
    names = short_names(known, files)
    remembered = {names[file]: (file, list(sides)) for file, sides in known.items()}
    seen: Counter[str] = Counter()
    places, sides = [], []
    for file in files:
        earlier, place = remembered.get(names[file], (file, []))[1], seen[names[file]]
        seen[names[file]] += 1
        places.append(place)
        sides.append(earlier[place] if place < len(earlier) else "")

    missing = wanted - sides.count("validation")
    for number in reversed(range(len(sides))):  # Stock validates on the last ones.
        if not sides[number]:
            sides[number], missing = _SIDES[missing > 0], missing - 1
    if wanted and len(set(sides)) == 1:
        logger.warning("No case is left on one side of the split, so the cases are split anew.")
        sides = _as_stock(len(files), wanted)

    for file, place, side in zip(files, places, sides, strict=True):
        earlier = remembered.get(names[file], (file, []))[1]
        earlier[place : place + 1] = [side]
        remembered[names[file]] = (file, earlier)
    return sides, dict(remembered.values())


def _as_stock(cases: int, validated: int) -> list[str]:
    return ["training"] * (cases - validated) + ["validation"] * validated


def _read(path: Path) -> Sides:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            return {file: [_SIDES[_SIDES.index(side)] for side in sides] for file, sides in content["cases"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError, KeyError, AttributeError):
        logger.warning("%s is damaged, and is kept as %s. The cases are split anew.", path, set_aside(path).name)
        return {}
    raise UsageError(
        f"{path} has format {content['format']}, written by a newer monai-ddp-ext; this one reads up to {FORMAT}. "
        "Upgrade it, or delete that file to split the cases anew."
    )
