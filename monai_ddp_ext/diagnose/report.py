"""The account of a supervised job: `report.json`, and the closing lines."""

from dataclasses import asdict, dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from time import time
from typing import Any

from monai_ddp_ext.diagnose.job.bad_cases import BadCase
from monai_ddp_ext.diagnose.job.frames import location
from monai_ddp_ext.diagnose.job.records import Outcome, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import Verdict, signal_name
from monai_ddp_ext.errors import TrainingFailed
from monai_ddp_ext.redaction import redact, redact_all

FORMAT = 1
_ATTEMPTS_IN_FULL, _WARNINGS_SHOWN, _SKIPPED_SHOWN = 5, 3, 4
_FROM_VERDICT = ("cause", "summary", "rank", "evidence", "remedy", "case")
_DURING = {"train": "training", "validate": "validating", "save": "saving"}


@dataclass(frozen=True)
class Attempt:
    started: float
    seconds: float
    verdict: Verdict | None
    records: tuple[WorkerRecord, ...]
    culprit: WorkerRecord | None = None
    nodes: int = 1
    node: int = 0
    """The one that this report is from."""
    stop_signal: int | None = None

    @classmethod
    def of(cls, outcome: Outcome, verdict: Verdict | None, started: float) -> "Attempt":
        culprit = outcome.record(verdict.rank) if verdict else None
        number = next((ending.signal for ending in outcome.endings if ending.kind == "stopped"), None)
        records, nodes = tuple(outcome.records), len(outcome.endings)
        return cls(started, time() - started, verdict, records, culprit, nodes, outcome.node, number)

    def notices(self, key: str) -> list[Any]:
        """What the workers sent under this key."""
        return [value for record in self.records for value in record.sent(key)]

    @property
    def status(self) -> str:
        return self.verdict.status if self.verdict else "finished"

    def findings(self) -> dict[str, Any]:
        return {
            "status": self.status,
            **{name: getattr(self.verdict, name, None) for name in _FROM_VERDICT},
            **{name: getattr(self.culprit, name, None) for name in ("device", "host", "phase")},
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.findings(),
            "started": datetime.fromtimestamp(self.started, timezone.utc).isoformat(timespec="milliseconds"),
            "seconds": round(self.seconds, 3),
            "workers": [_worker(record) for record in self.records],
        }


@dataclass(frozen=True)
class Report:
    attempts: tuple[Attempt, ...] = ()
    path: Path | None = None
    activity: str = "Training"
    warnings: tuple[str, ...] = ()
    """For the closing lines, each once. Those of an earlier attempt no longer hold."""
    skipped: tuple[BadCase, ...] = ()
    memory: tuple[str, ...] = ()
    """What the last attempt changed to fit in memory, and what that cost."""

    def after(self, attempt: Attempt) -> "Report":
        """With one more attempt. Between the first and the latest few, only the verdicts are kept."""
        attempts = [*self.attempts, attempt]
        if len(attempts) > _ATTEMPTS_IN_FULL:
            attempts[-_ATTEMPTS_IN_FULL] = replace(attempts[-_ATTEMPTS_IN_FULL], records=())
        sent = (notice.get("warning") for record in attempt.records for notice in record.notices)
        warnings = dict.fromkeys(filter(None, sent))
        return replace(self, attempts=tuple(attempts), warnings=tuple(warnings))

    @property
    def status(self) -> str:
        """One of "finished", "failed" and "stopped"."""
        return self.attempts[-1].status

    @property
    def cause(self) -> str | None:
        return self.attempts[-1].findings()["cause"]

    @property
    def rank(self) -> int | None:
        return self.attempts[-1].findings()["rank"]

    @property
    def evidence(self) -> str | None:
        return self.attempts[-1].findings()["evidence"]

    @property
    def remedy(self) -> str | None:
        return self.attempts[-1].findings()["remedy"]

    def to_dict(self) -> dict[str, Any]:
        attempts = [attempt.to_dict() for attempt in self.attempts]
        skipped = [{"file": case.file, "reason": case.reason} for case in self.skipped]
        more = {"skipped": skipped, "warnings": list(self.warnings), "memory": list(self.memory), "attempts": attempts}
        return dict(redact_all({"format": FORMAT, **self.attempts[-1].findings(), **more}))

    def account(self) -> str:
        """What ended the latest attempt."""
        last = self.attempts[-1]
        if last.verdict is None:
            return f"{self.activity} finished."
        if last.status == "stopped":
            said = f"{self.activity} was stopped. {last.verdict.evidence}"
            return said if "start it again" in said.lower() else f"{said} {last.verdict.remedy}"
        who = during = ""
        if culprit := last.culprit:
            who = f" on worker {culprit.rank} ({culprit.device}{f' of {culprit.host}' * (last.nodes > 1)})"
            during = f" while {_DURING[culprit.phase]}" if culprit.phase in _DURING else ""
        return f"{self.activity} failed{who}{during}: {last.verdict.summary}.\n{redact(last.verdict.evidence)}"

    def message(self) -> str:
        """The closing lines. MONAI Label shows only a training's last 20, so they are few."""
        lines = [f"Warning: {warning}" for warning in self.warnings[-_WARNINGS_SHOWN:]]
        lines += [f"Left out {case}." for case in self.skipped[:_SKIPPED_SHOWN]]
        if (more := len(self.skipped) - _SKIPPED_SHOWN) > 0:
            lines.append(f"Left out {more} more, which {self.path or 'the report'} lists.")
        lines += ["A case that was left out comes back once its file changes."] * bool(self.skipped)
        lines += [f"Changed to fit in memory: {' '.join(self.memory)}"] * bool(self.memory)
        return "\n".join([*lines, self._ending()])

    @property
    def is_uneventful(self) -> bool:
        return (
            self.status == "finished" and len(self.attempts) == 1 and not (self.warnings or self.skipped or self.memory)
        )

    def _ending(self) -> str:
        restarts = len(self.attempts) - 1
        times = f"{restarts} restart{'s' * (restarts > 1)}"
        if self.status == "finished":
            return f"{self.activity} finished after {times}." if restarts else f"{self.activity} finished."
        lines = [self.account()]
        if self.status == "failed":
            lines.append(str(self.remedy))
        notes = [f"It had {times}." * bool(restarts), f"Full report: {self.path}" * bool(self.path)]
        return "\n".join(filter(None, [*lines, " ".join(filter(None, notes))]))

    def raise_unless_finished(self) -> None:
        if self.status != "finished":
            raise TrainingFailed(self.message(), self.to_dict())


def _worker(record: WorkerRecord) -> dict[str, Any]:
    facts = asdict(record)
    error, code = record.error, record.exit_code
    if record.lost:
        state = "lost"
    elif error:
        state = "lost_peer" if error.is_secondary else "failed"
    elif record.ended_by_us:
        state = "ended_by_supervisor"
    else:
        state = "finished" if code == 0 else "failed"
    return {
        **{name: facts[name] for name in ("rank", "local_rank", "node", "host", "device", "pid", "phase", "beats")},
        "state": state,
        "exit_code": code,
        "signal": signal_name(-code) if code and code < 0 else None,
        "error": error.own[-1].headline if error else None,
        "place": location(error.own[-1].original.frames) if error else record.snapshot and record.snapshot.location,
        "traceback": error.traceback if error else None,
        "stderr": record.stderr[-4000:] if state == "failed" and not error else None,
    }
