"""What a log shows of one job: its errors, how its processes ended, and whether training went on."""

import re
from dataclasses import dataclass

from monai_ddp_ext.diagnose.logs.errors import RECOVERY, ErrorReader, Weight
from monai_ddp_ext.diagnose.logs.exits import ExitReader
from monai_ddp_ext.diagnose.logs.lines import Line, Position
from monai_ddp_ext.diagnose.logs.patterns.pattern import INTERRUPTED

_STEP = re.compile(r"(?<!job )\b(?:epoch|iter(?:ation)?|step)\b\W{0,3}\d|^\d+/\d+, train_loss")
_LOSS = re.compile(
    r"(?<!best_)(?<!best )(?<!val_)(?<!val )(?<!min_)loss\b\W{1,4}?(?:tensor\()?(?:(-?nan|-?inf)\b|-?\d)"
)
_FINISH = re.compile(
    r"engine run (?:finished|complete)|^\W*(?:all )?(?:done|finished)\W*$"
    r"|\b(?:train(?:ing)?|job|run) (?:is |has |was )?(?:successfully )?(?:finished|completed?|done)\b"
    r"(?! with (?:err|exit))"
    r"|\b(?:finished|completed) (?:training|successfully)"
)
_NOT_THE_END = re.compile(r"evaluator|\b(?:not|when|until|after|before|once|if)\b|epoch\W{0,2}\d+\W* train")
_NEW_JOB = re.compile(
    r"^Train [Rr]equest(?: \(input\))?: |will restart worker group|Restarting worker group|^Launching: "
    r"|^(?:\S*[$#%] |\(\S+\) \S*[$#>] ?)(?:\w+=\S+ )*(?:torchrun|python3?|monai-ddp) "
)
_SKIPPED_RUN = "`dataloader` is empty or the specified `epoch_length` is 0"


@dataclass
class Occurrence:
    text: str
    position: Position
    rank: int | None
    progress: float


class JobLog:
    def __init__(self) -> None:
        self.reader = ErrorReader()
        self.endings = ExitReader()
        self.finish: Occurrence | None = None
        self.done = False
        """MONAI Label reported the task as DONE. That status comes before the task's log."""
        self.nan: Occurrence | None = None
        """The first of the NaN losses with which the log ends."""
        self.skipped_run: Occurrence | None = None
        """MONAI's warning that a worker has no cases."""

    @property
    def progress(self) -> float:
        """Roughly, how many lines have shown training going on."""
        return self.reader.progress

    @property
    def finished(self) -> bool:
        """The job said that it finished, and had got over whatever went wrong before."""
        errors = [error for error in self.reader.errors if error.weight > Weight.HANDLED]
        if self.done and not errors and not self.endings.exits:
            return True
        if self.endings.succeeded and not self.endings.exits and all(e.weight < Weight.FATAL for e in errors):
            return all(error.position < self.endings.succeeded for error in errors if error.cause != INTERRUPTED)
        if self.finish is None:
            return False
        # MONAI Label and many job scripts print "finished" after a crash too, so training must have gone on.
        deadly = [error.progress for error in errors if error.weight >= Weight.UNCAUGHT]
        deadly += [ended.progress for ended in (*self.endings.exits, self.endings.stopped) if ended]
        return all(error.position < self.finish.position for error in errors) and all(
            self.finish.progress - progress >= 1 for progress in deadly
        )

    def ends_before(self, line: Line) -> bool:
        """Whether the line starts the next job."""
        return bool((self.reader.errors or self.finish or self.endings.any) and _NEW_JOB.search(line.body))

    def read(self, line: Line) -> None:
        if self.endings.read(line, self.progress):
            self.reader.rank = self.endings.table_rank
            if "Error" not in line.body and "Exception" not in line.body:
                return
        if not self.reader.read(line):
            self.read_routine(line)

    def read_routine(self, line: Line) -> None:
        words = line.body.lower()
        occurrence = Occurrence(line.body[-300:], line.position, line.rank, self.progress)
        stepped = _STEP.search(words)
        if "%|" in words:
            self.reader.progress += 0.25  # A progress bar draws itself once more as its process dies.
        elif stepped or RECOVERY.search(words):
            self.reader.progress += 1
        if "loss" in words and (loss := _LOSS.search(words)):
            self.nan = (self.nan or occurrence) if loss[1] and not RECOVERY.search(words) else None
            if stepped:
                self.finish = self.endings.succeeded = None
        elif "contains nan or inf. stop training" in words:
            self.nan = self.nan or occurrence
        final = ("finish" in words or "complet" in words or "done" in words) and _FINISH.search(words)
        if final and not _NOT_THE_END.search(line.prefix.lower() + words):
            self.finish = occurrence
        if "DONE" in line.body and re.search(r"status\W+DONE\b", line.body):
            self.done = True
        elif _SKIPPED_RUN in line.body:
            self.skipped_run = occurrence
