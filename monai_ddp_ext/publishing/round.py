"""One training of a served model, as the process that got the request sees it."""

import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.checkpoint.best_model import has_written
from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.options import Publish
from monai_ddp_ext.publishing.catalog import restore_command
from monai_ddp_ext.publishing.store import ModelStore, sha256_of
from monai_ddp_ext.training.fingerprint import Fingerprint

UNCHANGED = "The served model is unchanged."


@dataclass(frozen=True)
class Outcome:
    lines: list[str]
    is_held_back: bool = False
    unguarded: tuple[int, str] | None = None
    """The served version and its checksum, where the training's own code may write the served file."""


@dataclass(frozen=True)
class Round:
    """What an integration knows. It is pickled for the workers."""

    served: Path
    state_dir: Path
    policy: Publish
    model: str | None = None
    name: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    pretrained: Path | None = None
    """What inference loads while `served` does not exist."""
    strict: bool = False
    """Whether inference refuses a file that has other keys than the network."""
    stats: Path | None = None
    start: Path | None = None
    """The served file, if the round starts from it and not from the file that stock would load."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def store(self) -> ModelStore:
        return ModelStore(self.served)

    def fingerprint(self, pretrained: bool) -> Fingerprint:
        """A round that was stopped before a restore must not be continued after it."""
        return {"served model": {"number of restores": str(self.store.read().restores)}} if pretrained else {}

    def better_start(self, own: Path, pretrained: bool) -> Path | None:
        """The served file, if the round should start from it. `own` is the best model of this name's last round."""
        index, sha256 = self.store.read(), sha256_of(own)
        file = self.store.served_file(index)
        if file is None or sha256 == (served := sha256_of(file)):
            return None
        # A kill between saving and deciding leaves a model that has not been judged.
        is_unjudged = not index.find(sha256) and has_written(Checkpoints(self.state_dir), own)
        if not (index.is_restored or sha256 in index.rejected or is_unjudged):
            return None
        if pretrained:
            return file
        # Stock goes on from a name's own model even so. A trial that was never served is left to go on.
        names = {version.name for version in filter(None, [index.find(served), *map(index.get, index.history)])}
        return file if sha256 and self.name in names else None

    def write_outcome(self, outcome: Outcome) -> None:
        write_json(self._outcome_file, {"token": self.token, **vars(outcome)})

    def take_outcome(self) -> Outcome:
        """After the workers have ended, however they did."""
        try:
            content = json.loads(self._outcome_file.read_bytes())
        except (OSError, ValueError):
            content = {}
        if content.pop("token", None) != self.token:
            return Outcome([UNCHANGED])
        with suppress(OSError):
            self._outcome_file.unlink()
        outcome = Outcome(**content)
        if outcome.unguarded and sha256_of(self.store.served_file(self.store.read())) != outcome.unguarded[1]:
            said = "The served file was replaced without a check, since no MONAI or Ignite saver writes it."
            return Outcome([f"{said} To go back: {restore_command(self.store)} {outcome.unguarded[0]}"])
        return outcome

    @property
    def _outcome_file(self) -> Path:
        return self.state_dir / "publishing.json"
