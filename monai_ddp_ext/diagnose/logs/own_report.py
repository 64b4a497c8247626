"""Reads our closing message or `report.json` back. The supervisor saw every worker, so this overrides the log."""

import re
from dataclasses import dataclass

from monai_ddp_ext.diagnose.causes import CAUSES
from monai_ddp_ext.diagnose.logs.lines import Line, Position
from monai_ddp_ext.diagnose.logs.patterns import PATTERNS

_FAILED = re.compile(
    r"(?:^|TrainingFailed: )(?:Training|Evaluation) failed(?: on worker (\d{1,6}) \(.{0,300}?\)[\w ]*)?: (.*)\.$"
)
_STOPPED = re.compile(r"(?:^|TrainingFailed: )Training was stopped\. (.+)")
_LAST_LINE = re.compile(r"(It had \d+ restarts?\.|Full report: )")
_CASE = re.compile(r"Case (.{1,1000}?): ")
_RESTART = re.compile(r"Restart \d+ of \d+: \d+ worker|Restarting without the case")
_FIELD = re.compile(r'"(format|cause|summary|rank|evidence|remedy|case|attempts)": ?"?(.*?)(?:"?,(?= ?"\w+":|$)|$)')

# The supervisor words some causes more exactly than CAUSES does.
_SUMMARIES = {cause.summary: cause.name for cause in CAUSES.values()} | {
    **{pattern.summary: pattern.cause for pattern in PATTERNS if pattern.summary},
    **dict.fromkeys(("killed by ", "ended by ", "crashed with ", "another node was stopped"), "killed"),
    **dict.fromkeys(("a hang", "it left early"), "hang"),
    "a node was lost": "interconnect",
}
_MAX_LINES = 20


@dataclass
class Closing:
    position: Position
    cause: str | None = None
    summary: str = ""
    rank: int | None = None
    evidence: str = ""
    remedy: str = ""
    case: str | None = None


class ClosingReader:
    def __init__(self) -> None:
        self.closing: Closing | None = None
        self.restarted = False
        """The next line belongs to a new attempt."""
        self._following: list[str] | None = None  # the lines after a headline
        self._report: Closing | None = None

    def read(self, line: Line) -> None:
        body = line.body
        if self._report or '"format": 1,' in body:
            self._read_report(line)
        if ("Training " in body or "Evaluation failed" in body) and (headline := _headline(line)):
            self.closing, self._following = headline, []
        elif body.startswith("Restart") and _RESTART.match(body):
            self.restarted = True
        elif self.closing and self._following is not None:
            self.closing.evidence = self.closing.evidence or body
            if not self._following and (case := _CASE.match(body)):
                self.closing.case = case[1]
            if _LAST_LINE.match(body) and len(self._following) > 1:
                self.closing.evidence, self.closing.remedy = " ".join(self._following[:-1]), self._following[-1]
            self._following.append(body)
            if _LAST_LINE.match(body) or len(self._following) > _MAX_LINES:
                self._following = None

    def _read_report(self, line: Line) -> None:
        """Read the top-level fields, which come before `attempts`."""
        report = self._report = self._report or Closing(line.position)
        for name, value in _FIELD.findall(line.body[:20_000]):
            if name == "attempts":
                self.closing = report if report.cause is None or report.cause in CAUSES else None
                self._report = None
                return
            if name == "rank":
                report.rank = int(value) if value.isdecimal() and len(value) < 7 else None
            elif name != "format" and value != "null":
                setattr(report, name, value)


def _headline(line: Line) -> Closing | None:
    if re.fullmatch(r"Training finished after \d+ restarts?\.", line.body):
        return Closing(line.position)
    if stopped := _STOPPED.search(line.body):
        return Closing(line.position, "killed", "stopped on request", None, stopped[1], "Start it again to go on.")
    if failed := _FAILED.search(line.body):
        for summary, cause in _SUMMARIES.items():
            if failed[2].startswith(summary):
                return Closing(line.position, cause, failed[2], int(failed[1]) if failed[1] else None)
    return None
