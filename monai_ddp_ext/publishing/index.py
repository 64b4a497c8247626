"""`index.json`: the versions of one served model, and which of them to keep."""

from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from typing import Any

FORMAT = 1
KEPT = 10
_REMEMBERED = 200


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass
class Version:
    number: int
    sha256: str
    time: str = field(default_factory=_now)
    found_as: str | None = None
    """The name of a file that was served, though no round had published it. Such a version is never pruned."""
    pinned: bool = False
    finite: bool = True
    held_back: str | None = None
    """Why its round did not serve it."""
    round: str | None = None
    name: str | None = None
    epoch: int | None = None
    started_from: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    mlflow: dict[str, Any] | None = None
    metric: str | None = None
    score: float | None = None
    baseline: dict[str, Any] | None = None
    """The version that was served when its round began, with its score on the same cases."""
    case_scores: dict[str, float | None] = field(default_factory=dict)
    training_cases: list[str] = field(default_factory=list)
    validation_cases: list[str] = field(default_factory=list)

    @property
    def file(self) -> str:
        """With the checksum, so that a round's next epoch never overwrites a file that the index still names."""
        return f"{self.number:04d}-{self.sha256[:12]}.pt"


@dataclass
class Index:
    model: str | None = None
    pretrained: str | None = None
    """What is served while there is no published file. Like `stats`, relative to the folder of that file."""
    stats: str | None = None
    best: int | None = None
    history: list[int] = field(default_factory=list)
    """The versions that were served, in order."""
    restores: int = 0
    is_restored: bool = False
    """Whether `models restore` chose the served version."""
    rejected: list[str] = field(default_factory=list)
    """The checksums of models that no round should start from. They outlast their versions."""
    last_number: int = 0
    versions: list[Version] = field(default_factory=list)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Index":
        values = {name: value for name, value in content.items() if name != "format"}
        return cls(**{**values, "versions": [Version(**version) for version in content["versions"]]})

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def get(self, number: int | None) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)

    def find(self, sha256: str | None) -> Version | None:
        """Of versions with the same bytes, the one that was served last, or else the newest."""
        known = [*self.versions, *filter(None, map(self.get, self.history))]
        return next((version for version in reversed(known) if version.sha256 == sha256), None)

    def served_before(self, number: int | None) -> Version | None:
        earlier = (self.get(each) for each in reversed(self.history) if each != number)
        return next((version for version in earlier if version and version.finite), None)

    def new_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def put(self, version: Version) -> None:
        others = [each for each in self.versions if each.number != version.number]
        self.versions = sorted([*others, version], key=lambda each: each.number)

    def note_served(self, version: Version) -> None:
        if self.history[-1:] != [version.number]:
            self.history = [*self.history, version.number][-_REMEMBERED:]
        self.rejected = [each for each in self.rejected if each != version.sha256]
        self.is_restored = False

    def reject(self, sha256: str) -> None:
        self.rejected = [*(each for each in self.rejected if each != sha256), sha256][-_REMEMBERED:]

    def prune(self) -> None:
        """Keep the newest, the best, the served one, the one served before it, and those that a user put there."""
        served = self.history[-1] if self.history else None
        previous = self.served_before(served)
        newest = [version.number for version in self.versions if not version.pinned][-KEPT:]
        kept = {*newest, self.best, served, previous and previous.number}
        self.versions = [version for version in self.versions if version.pinned or version.number in kept]
