"""Tell from a failed attempt's records that a handler communicates on some ranks only, and name it."""

import re
from collections.abc import Sequence

from monai_ddp_ext.diagnose.job.frames import Frame, frames_in, location
from monai_ddp_ext.diagnose.job.handler_frames import communicating_handlers
from monai_ddp_ext.diagnose.job.records import WorkerRecord

_SHOWN = 3
_GARBLED = re.compile(r"ValueError: byte|UnicodeDecodeError|(_pickle\.)?UnpicklingError|EOFError")
_DECODING = re.compile(r"/monai/utils/dist\.py$|/ignite/distributed/|/torch/distributed/distributed_c10d\.py$")


def may_be_mismatch(cause: str, evidence: str) -> bool:
    """Calls that do not match either wait for ever or, on gloo, abort on the size of a message."""
    return cause in ("hang", "collective_mismatch") or "op.preamble.length" in evidence


def read_other_data(record: WorkerRecord | None) -> bool:
    """Calls that do not match may also pair up. A rank then fails on decoding what the other call sent."""
    error = record.error.own[-1] if record and record.error else None
    return bool(error and error.frames and _GARBLED.match(error.text) and _DECODING.search(error.frames[-1].file))


def one_sided_handler(records: Sequence[WorkerRecord]) -> tuple[int, str] | None:
    """The first rank that waits in such a handler, and the evidence.

    A worker that is merely late for the handler would still arrive. So each must be waiting too, or have ended.
    """
    inside = {record.rank: handlers for record in records if (handlers := _handlers(record))}
    by_name: dict[str, list[int]] = {}
    for rank, handlers in inside.items():
        by_name.setdefault(handlers[-1], []).append(rank)
    others = [record for record in records if record.rank not in inside]
    is_certain = any(map(read_other_data, records)) or all(map(_will_not_arrive, others))
    if not by_name or (len(by_name) == 1 and not others) or not is_certain:
        return None

    lines, groups = [], sorted(by_name.values(), key=len)
    for ranks in groups[:_SHOWN]:
        *outer, name = inside[ranks[0]]
        who = f"worker {ranks[0]}" if len(ranks) == 1 else f"workers {', '.join(map(str, ranks))}"
        lines.append(f"{name}{f', under {outer[-1]},' if outer else ''} makes a collective call on {who} only.")
    if others:
        more = f" {len(others) - 1} more did not make that call either." * (len(others) > 1)
        lines.append(f"Worker {others[0].rank} {_elsewhere(others[0])}.{more}")
    return groups[0][0], "\n".join(lines)


def _failed_at(record: WorkerRecord) -> list[Frame]:
    if record.error:
        return record.error.own[-1].frames
    _, has_crashed, dump = record.stderr.rpartition("Fatal Python error")
    return frames_in(dump)[::-1] if has_crashed and record.exit_code else []


def _handlers(record: WorkerRecord) -> list[str]:
    if frames := _failed_at(record):
        return communicating_handlers(frames)
    return record.snapshot.handlers if record.snapshot and record.snapshot.stopped is None else []


def _will_not_arrive(record: WorkerRecord) -> bool:
    if record.error:
        return record.error.is_from_group
    if snapshot := record.snapshot:
        return bool(record.returned) or (snapshot.may_be_waiting and snapshot.stopped is None)
    return not (record.lost or record.ended_by_us)


def _elsewhere(record: WorkerRecord) -> str:
    if frames := _failed_at(record):
        return f"waited in another call, at {location(frames)}"
    if record.snapshot and not record.returned:
        return f"waits in another call, at {record.snapshot.location}"
    return "went on without making it" if record.ended_by_us else "has ended without making it"
