"""The root cause in any training log: of all that went wrong, the earliest thing that nothing else explains."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any, TextIO

from monai_ddp_ext.diagnose.causes import CAUSES, Cause, cause_of
from monai_ddp_ext.diagnose.logs import origins
from monai_ddp_ext.diagnose.logs.errors import Error, Weight
from monai_ddp_ext.diagnose.logs.exits import Exit
from monai_ddp_ext.diagnose.logs.job import JobLog
from monai_ddp_ext.diagnose.logs.lines import Position, read_lines
from monai_ddp_ext.diagnose.logs.own_report import Closing, ClosingReader
from monai_ddp_ext.diagnose.logs.patterns.pattern import (
    IMPORT_CAUSES,
    INTERRUPTED,
    LAUNCHER,
    ORDINARY_CAUSES,
    SECONDARY,
    WRAPPER,
)
from monai_ddp_ext.diagnose.logs.patterns.system import FIRST_COLLECTIVE
from monai_ddp_ext.redaction import redact

MAX_EVIDENCE = 600
LAG = 10  # progress lines that other workers may still print after one has died

_FROM_OUTSIDE = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
# What another worker's or thread's error can lead to.
_ANY_FAILURE = ("hang", "interconnect", "empty_batch", "killed", "collective_mismatch")
_WAITED = ("hang", "collective_mismatch", SECONDARY)
_STOPPED = (
    "The job was told to stop; nothing in it failed. After a scheduler's time limit, ask for more time or resume. "
    "A closed terminal sends SIGHUP (signal 1), which ends torchrun even under nohup: use tmux or setsid."
)
_EVERY_RANK = (
    "The collective call is inside {}, which must be built and attached on every rank, not under `if rank == 0`. If "
    "it already is, another worker was slow or stuck."
)
_ONLY_SECONDARY = (
    "This error only says that another process went away. Its own error is in another worker's or node's log; if "
    "there is none, it was killed: look for out-of-memory lines in `dmesg`."
)


@dataclass(frozen=True)
class Explanation:
    cause: str | None
    """None after a clean run."""
    summary: str
    rank: int | None = None
    evidence: str = ""
    remedy: str = ""
    line: int | None = None
    """The number of the log's line that holds the evidence."""
    notes: tuple[str, ...] = ()
    case: str | None = None
    """The file of the case at fault."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def message(self) -> str:
        if self.cause is None:
            headline = "Training finished; the log shows no failure."
        elif self.cause == "unknown":
            headline = "The cause is unknown: the log does not show it."
        else:
            worker = "" if self.rank is None else f" on worker {self.rank}"
            headline = f"Training failed{worker}: {self.summary} ({self.cause})."
        evidence = self.evidence if self.line is None else f"Line {self.line}: {self.evidence}"
        return "\n".join(filter(None, (headline, evidence, *self.notes, self.remedy)))

    def noting(self, note: str) -> "Explanation":
        return replace(self, notes=(*self.notes, note))


def explain(log: TextIO) -> Explanation:
    """Explain the last job in `log`, or the one before it if the last shows no outcome."""
    job, ours = JobLog(), ClosingReader()
    earlier: Explanation | None = None
    for line, is_sample in read_lines(log):
        if job.ends_before(line) or ours.restarted:
            earlier = _latest(earlier, job, ours)
            job, ours = JobLog(), ClosingReader()
        if is_sample:
            job.read_routine(line)
        else:
            ours.read(line)
            job.read(line)
    return _latest(earlier, job, ours)


def _latest(earlier: Explanation | None, job: JobLog, ours: ClosingReader) -> Explanation:
    found = _judge(job)
    if (closing := ours.closing) and not (job.finished and job.finish and job.finish.position > closing.position):
        found = _of_closing(closing)
    if earlier is None or earlier.cause in (None, "unknown"):
        return found
    if found.cause == "unknown" and not job.endings.any:
        return replace(earlier, notes=("The log goes on with a later job, whose end it does not show.",))
    return found.noting(f"An earlier job or attempt in this log failed: {earlier.summary} (line {earlier.line}).")


_CLEAN = Explanation(None, "finished")


def _of(cause: Cause, rank: int | None, evidence: str, position: Position | None) -> Explanation:
    text = redact(_plain(evidence))
    if len(text) > MAX_EVIDENCE:
        text = f"{text[: MAX_EVIDENCE * 2 // 3]} ... {text[-MAX_EVIDENCE // 3 :]}"
    line, case = position.number if position else None, cause.case and _plain(cause.case)
    return Explanation(cause.name, cause.summary, rank, text, _plain(cause.remedy), line, case=case)


def _plain(text: str) -> str:
    """Text from a log, on one line and with nothing that a terminal would obey."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def _of_closing(closing: Closing) -> Explanation:
    if closing.cause is None:
        return _CLEAN
    cause = CAUSES[closing.cause]
    summary = _plain(closing.summary) or cause.summary
    cause = replace(cause, summary=summary, remedy=closing.remedy or cause.remedy, case=closing.case)
    return _of(cause, closing.rank, closing.evidence, closing.position)


def _judge(job: JobLog) -> Explanation:
    if job.finished and not job.nan:
        return _CLEAN
    candidates = [] if job.finished else _candidates(job)
    if job.nan:
        candidates.append((6, _of(CAUSES["non_finite_loss"], job.nan.rank, job.nan.text, job.nan.position)))
    if not candidates:
        return _unknown(job)
    _, found = min(candidates, key=lambda candidate: candidate[0])
    if found.cause == "hang" and (skipped := job.skipped_run):
        return _of(CAUSES["empty_batch"], skipped.rank, skipped.text, skipped.position).noting(
            "The others waited for it."
        )
    if found.cause in ("hang", "collective_mismatch") and (waiting := _in_lone_handler(job)):
        error, handler = waiting
        cause = replace(CAUSES["collective_mismatch"], remedy=_EVERY_RANK.format(handler))
        found = _of(cause, error.rank, error.message, error.position)
    if job.nan and found.cause != "non_finite_loss":
        return found.noting(f"The loss had been NaN or infinite since line {job.nan.position.number}.")
    return found


def _in_lone_handler(job: JobLog) -> tuple[Error, str] | None:
    """The error of a rank that waited inside a handler which the others were not in."""
    waited = [error for error in job.reader.errors if error.cause in _WAITED and error.weight > Weight.HANDLED]
    # A rank's traceback may be printed twice, by a logger and at its exit.
    waits = list({error.rank: error for error in waited if error.frames and "DataLoader" not in error.message}.values())
    found = origins.lone_handler([error.frames for error in waits])
    return (waits[found[0]], found[1]) if found else None


def _candidates(job: JobLog) -> list[tuple[float, Explanation]]:
    """Every possible cause, with its priority: the lowest is the root cause, and among equals the first."""
    exits = job.endings.exits
    signalled = [ended for ended in (*exits, job.endings.stopped) if ended and ended.signal]
    crashed = any(_priority_of_signal(ended) == 2 for ended in signalled)
    errors = [(_priority(error, job, crashed), error) for error in job.reader.errors]
    ranked = [(priority, error) for priority, error in errors if priority is not None]
    candidates = [(_priority_of_signal(ended), _of_signal(ended)) for ended in signalled]
    if ranked:
        priority, error = min(ranked, key=lambda pair: pair[0])
        candidates.insert(0, (priority, _of_error(origins.behind_cuda_error(error, job.reader.errors), job)))
    return candidates


def _priority(error: Error, job: JobLog, crashed: bool) -> float | None:
    if error.weight is Weight.HANDLED or error.cause in (SECONDARY, LAUNCHER):
        return None
    stopped = job.endings.stopped
    if stopped and error.position > stopped.position and error.cause != "host_out_of_memory":
        return None
    # Auto3DSeg prints a failed child's progress after its errors, so count only up to the child's end.
    until = next((ended.progress for ended in job.endings.exits if ended.position > error.position), job.progress)
    went_on = 0 if error.weight is Weight.FATAL else until - error.progress
    if went_on >= 1:
        if error.weight is Weight.UNCAUGHT:
            return 3 if crashed and went_on <= LAG else 1 if went_on <= LAG and error.cause != WRAPPER else 8
        return 8 if job.endings.exits and went_on <= LAG and error.weight is Weight.LOGGED else None
    if error.cause == WRAPPER:
        return 2.5 if error.pattern and error.pattern.alone not in (None, "unknown") else 9
    if error.cause == INTERRUPTED:
        return 7
    if error.weight is Weight.MENTIONED or error.cause == "interconnect":
        return 4
    if error.cause in _ANY_FAILURE:
        return 2.6 if error.cause == "hang" and not crashed else 2
    if error.weight >= Weight.UNCAUGHT or error.cause not in ORDINARY_CAUSES:
        return 0
    return 3 if crashed else 1.5 if error.cause in IMPORT_CAUSES else 1


def _priority_of_signal(ended: Exit) -> float:
    """SIGABRT is how C++ code ends a process after an error that it has printed."""
    return 7 if ended.signal in _FROM_OUTSIDE else 5 if ended.signal == "SIGABRT" else 2


def _of_signal(ended: Exit) -> Explanation:
    cause = CAUSES["shared_memory" if ended.signal == "SIGBUS" else "killed"]
    if ended.signal in _FROM_OUTSIDE:
        cause = replace(cause, remedy=_STOPPED)
    named = re.search("signal|CANCELLED", ended.text)
    return _of(cause, ended.rank, ended.text if named else f"{ended.signal}: {ended.text}", ended.position)


def _of_error(error: Error, job: JobLog) -> Explanation:
    if error.cause == INTERRUPTED:
        return _of(replace(CAUSES["killed"], remedy="Someone pressed Ctrl-C."), None, error.message, error.position)
    cause = cause_of(error) or CAUSES["exception"]
    if error.pattern is FIRST_COLLECTIVE and error.progress >= 1:  # the first of a later process group
        cause = CAUSES["hang"]
    if cause.name != "hang":
        return _of(cause, _rank_of(error, job), error.message, error.position)
    # The worker that reports a timeout is one that waited.
    late = re.search(r"Ranks? (\d+) failed to pass monitoredBarrier", error.message)
    own = "DataLoader timed out" in error.message
    found = _of(cause, int(late[1]) if late else _rank_of(error, job) if own else None, error.message, error.position)
    waited = sorted({other.rank for other in job.reader.errors if other.cause == "hang" and other.rank is not None})
    if waited and found.rank is None:
        return found.noting(f"Gave up waiting, so not the one that stalled: worker {', '.join(map(str, waited))}.")
    return found


def _rank_of(error: Error, job: JobLog) -> int | None:
    """The error's own rank, that of a repeat of it, or the launcher's choice if that can only mean this error."""
    errors = [other for other in job.reader.errors if other.weight > Weight.HANDLED]
    same = [
        other for other in errors if other.cause == error.cause and (error.specific or other.message == error.message)
    ]
    named = [other for other in (error, *same) if other.rank is not None and not other.is_task]
    if named or (error.is_task and not job.endings.by_torchrun):  # Under torchrun, srun's task is a whole node.
        return named[0].rank if named else error.rank
    others = [other for other in errors if other not in same and other.cause not in (WRAPPER, LAUNCHER)]
    others = [other for other in others if other.cause == SECONDARY or other.weight >= Weight.UNCAUGHT]
    if any(other.rank is None and other.cause == SECONDARY for other in others):
        return None
    failed = [ended.rank for ended in job.endings.exits if ended.rank not in (None, *(other.rank for other in others))]
    unranked = any(other.rank is None for other in others)
    return failed[0] if failed and (len(set(failed)) == 1 or not unranked) else None


def _unknown(job: JobLog) -> Explanation:
    unknown = CAUSES["unknown"]
    if (cut := job.reader.cut_off()) and (cause := cause_of(cut)):
        return _of(cause, cut.rank, _last_frame(cut), cut.position).noting("The traceback is cut off before its error.")
    for error in job.reader.errors:
        if error.cause == "unsupported_gpu" and job.progress - error.progress < 1:  # torch's warning, and no step since
            return _of_error(error, job)
    secondary = [error for error in job.reader.errors if error.cause == SECONDARY and error.weight > Weight.HANDLED]
    silent = [
        ended for ended in job.endings.exits if not secondary or ended.rank not in [error.rank for error in secondary]
    ]
    if silent and all(error.rank is not None for error in secondary) and (silent[0].rank is not None or not secondary):
        found = _of(unknown, silent[0].rank, silent[0].text, silent[0].position)
        return found.noting("A process failed, but the log does not hold its error. It would stand above this line.")
    if secondary:
        found = _of(replace(unknown, remedy=_ONLY_SECONDARY), None, secondary[0].message, secondary[0].position)
        if waiting := _in_lone_handler(job):
            return found.noting(f"It waited inside {waiting[1]}. Check that every rank builds and attaches that.")
        return found
    if cut:
        return _of(unknown, None, f"A traceback is cut off before its error, at: {_last_frame(cut)}", None)
    if job.reader.errors:
        last = job.reader.errors[-1]
        note = (
            "The log does not hold the child's error." if last.cause == LAUNCHER else "This did not end the training."
        )
        return _of(unknown, None, last.message, last.position).noting(note)
    return _of(unknown, None, "The log shows neither an error nor the end of a training.", None)


def _last_frame(error: Error) -> str:
    return error.frames[max(error.frames.rfind("File "), 0) :]
