"""A template's `progress.yaml`: a row for each best model. MONAI takes the last row's score for the algo's."""

import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from monai_ddp_ext.atomic import replacing

PROGRESS_FILE = "progress.yaml"
SCORE, EPOCH = "best_avg_dice_score", "best_avg_dice_score_epoch"
_AT_ORIGINAL_RESOLUTION = "inverted_best_validation"


class Progress:
    """The file beside `model`."""

    def __init__(self, model: Path) -> None:
        self.path = model.with_name(PROGRESS_FILE)

    def text(self) -> str:
        try:
            return self.path.read_text(encoding="utf-8", errors="surrogateescape")
        except FileNotFoundError:
            return ""

    def best(self) -> dict[str, Any] | None:
        """The last row whose score can be compared with a validation's."""
        return next((row for row in reversed(rows_in(self.text()) or []) if not row.get(_AT_ORIGINAL_RESOLUTION)), None)

    def add(self, score: float, epoch: int) -> None:
        """Append a row, with the keys that the stock templates read back."""
        text = self.text()
        if rows_in(text) is None:  # torn by a full disk
            keep_copy(self.path, "damaged")
            while rows_in(text) is None:
                text = text[: text.rfind("\n- ") + 1]
        row = {SCORE: score, EPOCH: epoch, f"{SCORE}_iteration": -1, _AT_ORIGINAL_RESOLUTION: False}
        with replacing(self.path) as partial:
            partial.write_text(text + yaml.safe_dump([row]), encoding="utf-8", errors="surrogateescape")

    def put_back(self, text: str) -> None:
        """In place, since the template may have it open."""
        with self.path.open("w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())


def rows_in(text: str) -> list[dict[str, Any]] | None:
    """None unless it is whole rows, each with a score."""
    with suppress(yaml.YAMLError):
        rows = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or []
        if isinstance(rows, list) and (not text or text.endswith("\n")):
            has_scores = all(isinstance(row, dict) and isinstance(row.get(SCORE), int | float) for row in rows)
            return rows if has_scores else None
    return None


def keep_copy(path: Path, label: str) -> None:
    names = (path.with_suffix(f".{label}_{number}{path.suffix}") for number in count(1))
    with replacing(next(name for name in names if not name.exists())) as partial:
        shutil.copyfile(path, partial)
