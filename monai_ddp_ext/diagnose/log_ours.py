"""Reads our own closing message back. The supervisor saw every worker's record, so its verdict beats the log's."""

import re
from dataclasses import dataclass

from monai_ddp_ext.diagnose.causes import CAUSES
from monai_ddp_ext.diagnose.log_lines import Line

_FAILED = re.compile(r"(?:^|TrainingFailed: )Training failed(?: on worker (\d+)[^:]{0,100})?: (.*)")
_STOPPED = re.compile(r"^Training (?:was )?stopped\b")
_RESTART = re.compile(r"\bRestarting\b.{0,80}\(?(?:restart |attempt )?\d+ of \d+")
_REPORT_KEY = re.compile(r'"(cause|rank|evidence)": ?(null|\d+|"(?:[^"\\]|\\.)*")')


@dataclass
class Closing:
    cause: str | None
    rank: int | None
    evidence: str
    line: int


class ClosingReader:
    def __init__(self) -> None:
        self._closing: Closing | None = None
        self._evidence_follows = False
        self._over = False

    def closing(self) -> Closing | None:
        return self._closing

    def ends_before(self, line: Line) -> bool:
        """Whether the line before announced a restart."""
        return self._over

    def read(self, line: Line) -> bool:
        body = line.body
        if "Restarting" in body and _RESTART.search(body):
            self._over = True
        if "Training failed" in body and (failed := _FAILED.search(body)):
            cause = next((cause.name for cause in CAUSES.values() if failed[2].startswith(cause.summary)), None)
            if cause:
                self._closing = Closing(cause, int(failed[1]) if failed[1] else None, body, line.number)
                self._evidence_follows = True
                return True
        if self._evidence_follows and self._closing:
            self._closing.evidence, self._closing.line, self._evidence_follows = body, line.number, False
            return True
        return False
