"""Deciding, on rank 0, on each model that a round saves."""

import logging
import uuid
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai_ddp_ext.checkpoint.files import Checkpoints
from monai_ddp_ext.publishing.catalog import restore_command
from monai_ddp_ext.publishing.comparison import Comparison
from monai_ddp_ext.publishing.index import Index, Version
from monai_ddp_ext.publishing.round import UNCHANGED, Outcome, Round
from monai_ddp_ext.publishing.store import sha256_of
from monai_ddp_ext.publishing.weights import NOT_FINITE

logger = logging.getLogger(__name__)

_RECORD = "round"


@dataclass
class _Record:
    """Kept with the checkpoints, so that a resumed round is the same round, with the baseline that it began with."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    baseline: int | None = None
    started_from: dict[str, Any] | None = None
    # For the closing lines:
    start_note: str | None = None
    doubt: str | None = None
    refusal: str | None = None
    lines: list[str] = field(default_factory=list)
    is_held_back: bool = False


class Gate:
    def __init__(self, round_: Round, checkpoints: Checkpoints, comparison: Comparison, training: list[str]) -> None:
        self.round, self.store, self.checkpoints = round_, round_.store, checkpoints
        self.comparison, self.training_cases = comparison, training
        self._record = _Record()
        self._expected: str | None = None  # the served file's checksum, unless someone else has changed it

    def open(self, start: Path | None, is_guarded: bool = True) -> list[Version]:
        """Keep the served model as a version. Returns the versions that need a score on this round's cases.

        `start` is the file that the starting weights were loaded from.
        """
        with self.store.locked() as index:
            index.model = self.round.model or index.model
            index.pretrained, index.stats = map(self.store.relative, (self.round.pretrained, self.round.stats))
            served = self.store.served_version(index)
            self.store.save(index)
        if not is_guarded:
            self.round.write_outcome(Outcome([UNCHANGED], unguarded=(served.number, served.sha256) if served else None))
            return []
        self._expected = served.sha256 if served else None
        if saved := self.checkpoints.metadata(_RECORD):
            self._record, earlier = _Record(**saved["round"]), Comparison(**saved["comparison"])
            if earlier.cases == self.comparison.cases:  # Or a bad case was left out since the last attempt.
                self.comparison = earlier
        else:
            self._record = _Record(baseline=served.number if served else None)
            self._note_start(index, start)
        self._remember()
        wanted = {each.sha256: each for each in (served, *map(index.get, (self._record.baseline, index.best))) if each}
        return [version for version in wanted.values() if not self.comparison.has_tried(version)]

    def note_score(self, version: Version, score: float | None, by_case: dict[str, Any], problem: str | None) -> None:
        comparison = self.comparison
        if problem:
            comparison.problems[version.sha256] = problem
            logger.warning("Version %d of the model %s.", version.number, problem)
        elif score is not None:
            comparison.scores[version.sha256] = score
            logger.info("Before training, version %d has %s.", version.number, comparison.describe(score))
        if version.number == self._record.baseline and (cases := comparison.collapsed(version, by_case)):
            named = ", ".join(cases[:3]) + f" and {len(cases) - 3} more" * (len(cases) > 3)
            self._record.doubt = (
                f"Version {version.number} scores far worse than it did on {named}. "
                "Check those labels: the comparison relies on them."
            )
        with self.store.locked() as index:
            if kept := index.get(version.number):
                kept.finite = kept.finite and problem != NOT_FINITE
                # Whoever goes back to the earlier network will want its best model.
                kept.pinned |= bool(problem and kept.finite and kept.number == index.best)
                if kept.score is None and comparison.score(kept) is not None:
                    kept.metric, kept.score, kept.case_scores = comparison.metric, score, by_case
                    kept.validation_cases = comparison.cases
            served = index.find(self._expected)
            if served and comparison.beats(comparison.score(served), index.get(index.best)):
                index.best = served.number
            self.store.save(index)
        self._remember()

    def has_judged(self, candidate: Path) -> bool:
        sha256, index = sha256_of(candidate), self.store.read()
        own = self._latest_own(index)
        return bool(own and own.sha256 == sha256) or sha256 in self.comparison.problems

    def refuse(self, candidate: Path, problem: str) -> None:
        """For a model that is not worth keeping, whatever the policy."""
        sha256 = str(sha256_of(candidate))
        with self.store.locked() as index:
            index.reject(sha256)
            self.store.save(index)
        self.comparison.problems[sha256] = problem
        self._record.refusal = f"This round's latest model {problem}, so it is neither served nor kept."
        logger.warning("%s", self._record.refusal)
        self._remember()

    def offer(self, candidate: Path, score: float | None, **facts: Any) -> None:
        """Keep the candidate as a version, and serve it unless it is clearly worse. `facts` are `Version`'s fields."""
        with self.store.locked() as index:
            served, best = self.store.served_version(index), index.get(index.best)
            self.store.save(index)
            reason, is_best = self._reason_to_hold(score, served, best), self.comparison.beats(score, best)
            # A round has one version, its latest, unless the earlier one is still needed.
            own = self._latest_own(index)
            if own and (own.pinned or (reason and own.number in index.history) or (own is best and not is_best)):
                own = None
            version = self.store.keep(candidate, own.number if own else index.new_number())
            if score is not None:
                self.comparison.scores[version.sha256] = score
            baseline = index.get(self._record.baseline)
            index.put(version := replace(self._described(version, baseline), held_back=reason, **facts))
            index.best = version.number if is_best else index.best
            if reason:
                if not (served and served.sha256 == version.sha256):
                    index.reject(version.sha256)
                self.store.save(index)
            else:
                self.store.serve(index, version)
                self._expected = version.sha256
        if reason:
            said = f"Version {version.number} is held back, and not served: {reason}."
            if not self._record.is_held_back:  # Once, for whoever follows the log.
                logger.info("So far, %s", said[0].lower() + said[1:])
            command = f"To serve it anyway: {self._restore_command} {version.number}"
            self._conclude([said, self.comparison.leak(served), command], is_held_back=True)
        else:
            logger.info("New Model published: %s => %s", candidate, self.store.served)
            said, may_regret = self.comparison.published(version.number, score, baseline)
            may_regret |= bool(self._record.doubt)
            back = f"To go back: {self._restore_command} {baseline.number}" if baseline and may_regret else None
            self._conclude([said, back], is_held_back=False)

    def finish(self, run: dict[str, Any] | None) -> None:
        """`run` is the MLflow run, which its store may have given an id only after the last model was saved."""
        if run:
            with self.store.locked() as index:
                for version in index.versions:
                    version.mlflow = run if version.round == self._record.id else version.mlflow
                self.store.save(index)
        if not (self._record.lines or self._record.refusal):
            self._conclude([f"This round saved no model. {UNCHANGED}"], is_held_back=False)

    def other_served_score(self) -> tuple[str | None, float | None] | None:
        """The served model's metric and its value, if that is not this round's latest model."""
        index = self.store.read()
        served, own = index.get(index.history[-1]) if index.history else None, self._latest_own(index)
        if served is None:
            return None, None
        if own and own.sha256 == served.sha256 and not self._record.refusal:
            return None
        score = self.comparison.score(served)
        return (served.metric, served.score) if score is None else (self.comparison.metric, score)

    @cached_property
    def _restore_command(self) -> str:
        return restore_command(self.store)

    def _latest_own(self, index: Index) -> Version | None:
        return next((version for version in reversed(index.versions) if version.round == self._record.id), None)

    def _note_start(self, index: Index, start: Path | None) -> None:
        if (sha256 := sha256_of(start)) is None:
            return
        version = index.find(sha256)
        self._record.started_from = {"file": self.store.relative(start), "version": version and version.number}
        which = f"version {version.number}" if version else str(start)
        if self.round.start == start:
            self._record.start_note = f"This round started from the served model, {which}."
        elif sha256 in index.rejected:
            self._record.start_note = f"This round started from {which}, which is not the served model."

    def _described(self, version: Version, baseline: Version | None) -> Version:
        return replace(
            version,
            round=self._record.id,
            name=self.round.name,
            started_from=self._record.started_from,
            settings=dict(self.round.settings),
            metric=self.comparison.metric,
            score=self.comparison.score(version),
            baseline={"version": baseline.number, "score": self.comparison.score(baseline)} if baseline else None,
            training_cases=self.training_cases,
            validation_cases=self.comparison.cases,
        )

    def _reason_to_hold(self, score: float | None, served: Version | None, best: Version | None) -> str | None:
        if self.round.policy == "always" or served is None:
            return None
        if served.sha256 != self._expected:
            has = "" if score is None else f"it has {self.comparison.describe(score)}, but "
            return f"{has}version {served.number} became the served one while this round trained"
        return None if score is None else self.comparison.reason_to_hold(score, served, best)

    def _conclude(self, lines: list[str | None], is_held_back: bool) -> None:
        self._record = replace(self._record, lines=list(filter(None, lines)), is_held_back=is_held_back, refusal=None)
        self._remember()

    def _remember(self) -> None:
        record = self._record
        self.checkpoints.write_metadata(_RECORD, {"round": asdict(record), "comparison": asdict(self.comparison)})
        lines = [record.start_note, record.doubt, record.refusal, *(record.lines or [UNCHANGED])]
        self.round.write_outcome(Outcome(list(filter(None, lines)), record.is_held_back or bool(record.refusal)))
