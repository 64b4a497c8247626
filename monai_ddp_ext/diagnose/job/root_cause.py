"""Find, among all ranks' records, the failure that the others follow from."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from monai_ddp_ext.compat.system import IS_WINDOWS
from monai_ddp_ext.diagnose.causes import CAUSES, Cause, cause_of, classify, errors_in, is_peer_error
from monai_ddp_ext.diagnose.job import hangs
from monai_ddp_ext.diagnose.job.frames import frames_in, location
from monai_ddp_ext.diagnose.job.mismatch import may_be_mismatch, one_sided_handler, read_other_data
from monai_ddp_ext.diagnose.job.records import ChainedError, Outcome, Raised, WorkerRecord
from monai_ddp_ext.diagnose.logs import origins
from monai_ddp_ext.diagnose.logs.errors import Error
from monai_ddp_ext.diagnose.logs.patterns import match_pattern
from monai_ddp_ext.diagnose.logs.patterns.config import AT_KEY
from monai_ddp_ext.diagnose.logs.patterns.pattern import IMPORT_CAUSES, ORDINARY_CAUSES, TRANSIENT, WRAPPER
from monai_ddp_ext.diagnose.logs.patterns.wrappers import PIN_MEMORY_DIED, WORKER_DIED

Status = Literal["failed", "stopped", "regrouped"]

_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_FAULT_HANDLER = re.compile(r"(Fatal Python error|Windows fatal exception): .*", re.DOTALL)
_NATIVE_FRAME = re.compile(r"(\[rank\d+\]:)?\s*(frame #\d+|Exception raised from|$)")
# Seconds to backdate these deaths: an exit is seen only after its connections close, so peers may report first.
_HEAD_START = {-signal.SIGKILL: 0.5, -signal.SIGBUS: 0.5} if hasattr(signal, "SIGKILL") else {}
_WINDOWS_EXCEPTIONS = 0xC0000000  # Exit codes from here on, such as 0xC0000005 for an access violation.
_ENDED_ON_WINDOWS = (1, 15)  # The exit codes that Task Manager and psutil give their victim.
_SAME_STEPS = "Every worker must run the same number of steps and make the same collective calls."


@dataclass(frozen=True)
class Verdict:
    cause: str
    summary: str
    rank: int | None
    evidence: str
    remedy: str
    transient: bool = False
    """Whether another attempt can help."""
    status: Status = "failed"
    case: str | None = None
    """The file of the case at fault."""
    gpu_is_shared: bool = False
    """Whether another job holds part of the GPU that ran out of memory."""

    @classmethod
    def of(cls, cause: Cause | str, rank: int | None, evidence: str) -> "Verdict":
        cause = CAUSES[cause] if isinstance(cause, str) else cause
        return cls(cause.name, cause.summary, rank, evidence, cause.remedy, cause.transient, case=cause.case)


class _Weight(IntEnum):
    """A candidate's priority. The lowest is the root cause, and among equals the earliest."""

    REAL = 0
    NODE_GONE = 1
    HELD_BACK = 2  # an error that is stuck in a `finally` or `except` block
    OWN_CONNECTION = 3  # looks secondary, but the connection was to a loader or a server
    LEFT_EARLY = 4
    STALL = 5
    TIMEOUT = 6
    SECONDARY = 7


_Candidate = tuple[_Weight, float, Verdict]


def root_cause(outcome: Outcome) -> Verdict | None:
    """None if every worker finished."""
    own = outcome.endings[outcome.node]
    # A signal that reaches only one worker stops them all.
    if (number := next(iter(outcome.notices("stopped_by")), None)) or own.kind == "stopped":
        return stopped(number or own.signal or signal.SIGTERM, outcome)
    if own.kind == "broke":
        return _from_launcher(own.error)
    if own.kind == "vanished":
        how = f"was killed by {signal_name(own.signal)}" if own.signal else "ended without a word"
        return Verdict.of("killed", None, f"The process that launches the workers {how}.")
    if all(ending.kind == "finished" for ending in outcome.endings):
        return None

    candidates = [candidate for record in outcome.records for candidate in _candidates(record, outcome)]
    candidates += _node_candidates(outcome)
    if not candidates and any(ending.kind == "regrouped" for ending in outcome.endings):
        return Verdict("regrouped", "a node joined", None, "Another node has arrived.", "", True, "regrouped")
    if not candidates:
        return Verdict.of("interconnect", None, "The nodes lost touch with each other, though no worker failed.")
    weight, _, verdict = min(candidates, key=lambda candidate: candidate[:2])
    is_suspect = may_be_mismatch(verdict.cause, verdict.evidence) or read_other_data(outcome.record(verdict.rank))
    if is_suspect and (found := one_sided_handler(outcome.records)):
        mismatch = Verdict.of("collective_mismatch", *found)
        return replace(mismatch, remedy=f"{mismatch.remedy} If it is, give every worker the same number of steps.")
    return _from_snapshots(outcome, weight, verdict) if weight >= _Weight.TIMEOUT else verdict


def stopped(number: int, outcome: Outcome) -> Verdict:
    saved = next(iter(outcome.notices("position")), "")
    evidence = f"The job received {signal_name(number)}. {saved}".strip()
    return Verdict("killed", "stopped on request", None, evidence, "Start it again to go on.", status="stopped")


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _candidates(record: WorkerRecord, outcome: Outcome) -> Iterator[_Candidate]:
    if error := record.error:
        verdict = from_error(error, record)
        if not error.is_secondary:
            weight = _weight(verdict)
        elif error.is_from_group and len(outcome.records) > 1:
            weight, verdict = _Weight.SECONDARY, Verdict.of("interconnect", None, error.own[-1].headline)
        else:
            weight = _Weight.OWN_CONNECTION
        yield weight, error.time, verdict
        if weight >= _Weight.TIMEOUT and error.handled:
            yield _Weight.HELD_BACK, error.time, from_error(error.handled, record)
    elif (code := record.exit_code) and not record.ended_by_us:
        tail, moment = _stderr_tail(record), (record.ended or 0) - _HEAD_START.get(code, 0)
        if code not in _HEAD_START and len(outcome.records) > 1 and is_peer_error(tail):
            yield _Weight.SECONDARY, moment, Verdict.of("interconnect", None, _relevant_line(tail))
        else:
            verdict = _from_exit(record, tail)
            yield _weight(verdict), moment, verdict
    elif record.pending and not record.pending.is_secondary and _all_wait(outcome):
        # Ranks also do ordinary work inside `except` blocks, so this counts only if nobody else holds things up.
        yield _Weight.HELD_BACK, record.pending.time, from_error(record.pending, record)
    elif (left := record.returned or (record.ended if not record.ended_by_us else None)) and _was_missed(outcome):
        evidence = f"Worker {record.rank} ended without an error while the others still waited for it."
        yield _Weight.LEFT_EARLY, left, Verdict("hang", "it left early", record.rank, evidence, _SAME_STEPS)


def _all_wait(outcome: Outcome) -> bool:
    """Whether every rank that was still running its script was waiting in a collective call."""
    running = [record.snapshot for record in outcome.records if record.snapshot and not record.returned]
    return bool(running) and all(each.may_be_waiting and each.stopped is None for each in running)


def _was_missed(outcome: Outcome) -> bool:
    has_hung = any(ending.stall for ending in outcome.endings)
    return _all_wait(outcome) if has_hung else any(ending.kind == "failed" for ending in outcome.endings)


def _weight(verdict: Verdict) -> _Weight:
    """A rank whose collective call timed out was waiting for the one at fault."""
    waited = verdict.cause in ("hang", "interconnect", "collective_mismatch") and "DataLoader" not in verdict.evidence
    return _Weight.TIMEOUT if waited else _Weight.REAL


def _node_candidates(outcome: Outcome) -> Iterator[_Candidate]:
    for node, ending in enumerate(outcome.endings):
        records = [record for record in outcome.records if record.node == node]
        rank = records[0].rank if len(records) == 1 else None
        name = f"Node {node}"
        if records:
            name += f" ({records[0].host}, worker{'s' * (rank is None)} {', '.join(str(r.rank) for r in records)})"
        if ending.stall:
            verdict = Verdict.of("hang", ending.stall.rank, ending.stall.evidence)
            remedy = f"{_SAME_STEPS} If the wait was meant, raise the hang timeout."
            if "is stopped" in verdict.evidence:
                remedy = "Find what stopped the process (a debugger, a scheduler or `kill -STOP`), and train again."
            yield _Weight.STALL, node, replace(verdict, summary="a hang", remedy=remedy)
        elif ending.kind == "stopped":
            evidence = f"{name} was stopped by {signal_name(ending.signal or signal.SIGTERM)}."
            remedy = "Start the job again on every node."
            yield _Weight.REAL, 0, Verdict("killed", "another node was stopped", rank, evidence, remedy)
        elif node in outcome.lost_nodes:
            evidence = f"{name} was lost: it stopped answering."
            remedy = "Check that machine, its log and the network, then start the job again on every node."
            yield _Weight.NODE_GONE, node, Verdict("interconnect", "a node was lost", rank, evidence, remedy, True)


def _from_snapshots(outcome: Outcome, weight: _Weight, verdict: Verdict) -> Verdict:
    """Only timeouts and broken connections were reported, so look at the ranks that reported nothing."""
    silent = [record.snapshot for record in outcome.records if record.snapshot]
    if verdict.cause == "hang" and silent:
        stall = hangs.awaited(silent)
        rank = stall.rank if stall.rank is not None else silent[0].rank
        return replace(
            verdict, rank=rank, evidence=f"{stall.evidence}\nWorker {verdict.rank} gave up: {verdict.evidence}"
        )
    if weight == _Weight.SECONDARY and len(silent) == 1 and not silent[0].in_collective:
        evidence = f"The others lost their connection to worker {silent[0].rank}. {hangs.awaited(silent).evidence}"
        return replace(verdict, rank=silent[0].rank, evidence=evidence, remedy=f"{_SAME_STEPS} {verdict.remedy}")
    return replace(verdict, rank=None) if verdict.cause == "hang" and len(outcome.records) > 1 else verdict


def from_error(error: Raised, record: WorkerRecord) -> Verdict:
    own = error.own
    innermost = own[-1]
    if innermost.text.startswith("KeyboardInterrupt"):
        return replace(Verdict.of("killed", record.rank, "It was interrupted by SIGINT."), transient=False)
    if innermost.text.startswith("SystemExit") and (cause := classify(tail := _stderr_tail(record))):
        return Verdict.of(cause, record.rank, _relevant_line(tail, cause))

    link, cause = _most_telling(error)
    lines = [link.headline]
    if origin := _origin_in_stderr(link, record):
        cause, lines = cause_of(origin) or CAUSES["exception"], [origin.message[:400], f"This led to {link.headline}"]
    if cause.name == "killed" and record.memory_ran_out:
        cause = CAUSES["host_out_of_memory"]
    if innermost.text.startswith("SystemExit"):
        lines += [line for line in [_relevant_line(_stderr_tail(record))] if line not in innermost.text]
    if (where := location(link.original.frames)) and AT_KEY not in link.headline:
        lines.append(f"at {where}")
    verdict = Verdict.of(cause, record.rank, "\n".join(lines))
    is_transient = cause.name == "exception" and (
        error.is_secondary or any(TRANSIENT.search(each.headline) for each in own)
    )
    return replace(verdict, transient=True) if is_transient else verdict


def _most_telling(error: Raised) -> tuple[ChainedError, Cause]:
    """Of a chain, the innermost error with a known cause. Wrappers only add to what the others say."""
    innermost, *outer = reversed(error.own)
    related = "\n".join(link.text[:1000] for link in outer)
    telling = [link for link in outer if getattr(match_pattern(link.headline), "cause", None) != WRAPPER]
    known = [(link, classify(link.traceback, f"{related}\n{innermost.text[:1000]}")) for link in (innermost, *telling)]
    # A full disk shows first in a write, and again, less clearly, in the clean-up that follows.
    handled = [(link, classify(link.traceback)) for link in error.chain[len(error.own) :]]
    known += [(link, cause) for link, cause in handled if cause and cause.name not in (*IMPORT_CAUSES, "unknown")]
    found = [(link, cause) for link, cause in known if cause]
    link, cause = min(found, key=lambda pair: pair[1].name == "exception", default=(innermost, CAUSES["exception"]))
    return (outer[0] if outer and link.text.endswith("queue.Empty") else link), cause


def _origin_in_stderr(link: ChainedError, record: WorkerRecord) -> Error | None:
    """What a background worker died of, or a CUDA kernel's assertion. Both are only printed."""
    raised = errors_in(link.traceback)
    pattern = raised[-1].pattern if raised else None
    if pattern in (WORKER_DIED, PIN_MEMORY_DIED):
        return origins.last_real_error(errors_in(record.stderr))
    if pattern and pattern.is_delayed:
        origin = origins.behind_cuda_error(raised[-1], errors_in(record.stderr))
        return None if origin is raised[-1] else origin
    return None


def _from_exit(record: WorkerRecord, tail: str) -> Verdict:
    """A worker that died without a Python error."""
    code = record.exit_code or 0
    # A shell between us and the script reports a signal as 128 plus its number.
    number = -code if code < 0 else code - 128 if 128 < code < 128 + 32 and not IS_WINDOWS else None
    name = signal_name(number) if number else None
    evidence = (
        f"It got {name} (signal {number}: {signal.strsignal(number)})." if number else f"It exited with code {code}."
    )
    if name == "SIGKILL":
        if record.memory_ran_out:
            return Verdict.of("host_out_of_memory", record.rank, "The kernel killed it (SIGKILL) for lack of memory.")
        remedy = "Unless someone killed it, memory ran out: see `dmesg` or the scheduler's log, and cache less."
        return replace(Verdict.of("killed", record.rank, evidence), summary="killed by SIGKILL", remedy=remedy)
    if name in _STOP_SIGNALS:
        remedy = "A user, a scheduler or a closed terminal sends this signal. Start the job again."
        return Verdict("killed", f"ended by {name}", record.rank, evidence, remedy)

    dump = _FAULT_HANDLER.search(record.stderr) if number or code >= _WINDOWS_EXCEPTIONS else None
    frames = frames_in(dump[0]) if dump else []
    at = f"\nat {where}" if (where := location(frames[::-1])) else ""
    if name == "SIGBUS":
        # Other jobs share /dev/shm, and a mapped file on a file server gives the same signal.
        return replace(Verdict.of("shared_memory", record.rank, evidence + at), transient=True)
    # Before a crash, an ordinary error in the output is one that was handled.
    if (cause := classify(tail)) and not (number and cause.name in ORDINARY_CAUSES and cause.name != "exception"):
        return Verdict.of(cause, record.rank, f"{_relevant_line(tail, cause)}\n{evidence}{at}")
    if last := _relevant_line(tail):
        evidence += f" Its last words: {last}"
    if number or code >= _WINDOWS_EXCEPTIONS:
        remedy = "This is a crash in compiled code. If it recurs at the same line, check that library and its input."
        summary = f"crashed with {name or f'Windows exception 0x{code:X}'}"
        return replace(Verdict.of("killed", record.rank, evidence + at), summary=summary, remedy=remedy)
    if "Traceback (most recent call last)" in tail:
        return Verdict.of("exception", record.rank, evidence)
    if IS_WINDOWS and code in _ENDED_ON_WINDOWS:
        remedy = "Task Manager, taskkill and other programs end a process in this way. Start the job again."
        return Verdict("killed", "ended from outside", record.rank, evidence, remedy)
    return replace(Verdict.of("unknown", record.rank, evidence), remedy="Look at this worker's output for the reason.")


def _from_launcher(traceback: str) -> Verdict:
    cause = classify(traceback)
    if cause is None or cause.name in ("exception", "hang", "unknown"):
        is_rendezvous = "endezvous" in traceback or "store" in traceback
        cause = CAUSES["interconnect" if is_rendezvous else "exception"]
    evidence = f"The workers could not be started: {_relevant_line(traceback)}"
    return replace(Verdict.of(cause, None, evidence), transient=False)


def _stderr_tail(record: WorkerRecord) -> str:
    """The end of the error stream, without the stacks that C++ and Python print on a crash."""
    lines = re.split(r"[\r\n]", _FAULT_HANDLER.sub("", record.stderr))
    return "\n".join([line for line in lines if not _NATIVE_FRAME.match(line)][-12:])[-3900:]


def _relevant_line(text: str, cause: Cause | None = None) -> str:
    lines = [line.strip() for line in text.splitlines() if not _NATIVE_FRAME.match(line)]
    if cause:
        lines = [line for line in lines if (found := classify(line)) and found.name == cause.name][:1] or lines
    return lines[-1][:400] if lines else ""
