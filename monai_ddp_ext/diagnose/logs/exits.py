"""What launchers, schedulers and shells say about how processes ended."""

import re
from dataclasses import dataclass

from monai_ddp_ext.diagnose.logs.lines import Line, Position

# Linux's numbers: the log is read on any system, but nearly always written on Linux.
_SIGNALS = {1: "HUP", 2: "INT", 3: "QUIT", 4: "ILL", 6: "ABRT", 7: "BUS", 8: "FPE", 9: "KILL", 11: "SEGV", 15: "TERM"}
_WINDOWS = {0xC0000005: "SEGV", 0xC00000FD: "SEGV", 0xC0000409: "ABRT", 0xC000013A: "INT"}
_WORDS = {
    "killed": "KILL",
    "segmentation fault": "SEGV",
    "bus error": "BUS",
    "aborted": "ABRT",
    "illegal instruction": "ILL",
    "floating point exception": "FPE",
    "terminated": "TERM",
    "hangup": "HUP",
}
_ANY_WORD = "|".join(word.capitalize() for word in _WORDS)

_WORTH_A_LOOK = re.compile(rf"ignal|code|status|rank +:|rank:|CANCELLED|TERM_|Root Cause|shutdown|{_ANY_WORD}")
_ENDINGS = [
    re.compile(pattern)
    for pattern in (
        r"failed \(exitcode: (?P<code>-?\d+)\) local_rank: (?P<rank>\d+) \(pid: (?P<pid>\d+)\)",
        r"^exitcode *: (?P<code>-?\d+) \(pid: (?P<pid>\d+)\)",
        r"process (?P<rank>\d+) terminated with (?:signal SIG(?P<name>\w+)|exit code (?P<code>-?\d+))",
        r"process rank (?P<rank>\d+) with PID .{0,100} exited on signal (?P<number>\d+)",
        rf"srun: error: \S+ tasks? (?:(?P<rank>\d+)|[\d,-]+): "
        rf"(?:(?P<word>{_ANY_WORD})|Exited with exit code (?P<code>\d+))",
        r"(?:^Return code:|non-zero exit status|subprocess call error"
        r"|(?:exited|finished|completed) with (?:exit )?code)"
        r" (?P<code>-?\d+)",
        r"died with <Signals\.SIG(?P<name>\w+)",
        rf"(?:^|: line \d+: +\d+ |Fatal Python error: |\]\s*)(?P<word>{_ANY_WORD})(?: \(core dumped\)|$|\s\s|: \d+$)",
        r"^zsh: (?P<word>killed|segmentation fault|bus error)",
    )
]
_STOPPED = re.compile(
    r"Received (Signals\.)?\w+ death signal|SignalException: Process \d+ got signal"
    r"|\*\*\* (JOB|STEP) .{0,100} CANCELLED"
    r"|TERM_RUNLIMIT|PBS: job killed: walltime"
)
_CLEANED_UP = re.compile(r"Sending process (\d+) closing signal|Unable to shutdown process (\d+)")
_TABLE_RANK = re.compile(r"rank *: (\d+) \(local_rank")


@dataclass
class Exit:
    text: str
    position: Position
    rank: int | None
    signal: str | None
    """Such as "SIGKILL"; None for a plain exit code."""
    progress: float


class ExitReader:
    """Feed it lines; `exits` holds the processes that failed by themselves, and not because a launcher ended them."""

    def __init__(self) -> None:
        self.stopped: Exit | None = None
        """The whole job was told to stop."""
        self.succeeded: Position | None = None
        """The last line with exit code 0."""
        self.table_rank: int | None = None
        """The rank of the entry in torchrun's closing table that is being read."""
        self.by_torchrun = False
        self._exits: dict[str, Exit] = {}
        self._cleaned_up: set[str] = set()

    @property
    def exits(self) -> list[Exit]:
        own = [ended for key, ended in self._exits.items() if key not in self._cleaned_up]
        return [ended for ended in own if ended.signal != "SIGTERM"] or own

    @property
    def any(self) -> bool:
        return bool(self._exits or self.stopped or self.succeeded)

    def read(self, line: Line, progress: float) -> bool:
        """Whether the line was about the end of a process."""
        body = line.body
        if not _WORTH_A_LOOK.search(body):
            return False
        if entry := _TABLE_RANK.match(body):
            self.table_rank = int(entry[1])
        elif cleaned := _CLEANED_UP.search(body):
            if len(self._cleaned_up) < 10_000:
                self._cleaned_up.add(cleaned[1] or cleaned[2])
        elif _STOPPED.search(body):
            self.stopped = self.stopped or Exit(body[:300], line.position, None, "SIGTERM", progress)
        elif ending := next(filter(None, (pattern.search(body) for pattern in _ENDINGS)), None):
            self._record(line, ending.groupdict(), progress)
        else:
            return False
        return True

    def _record(self, line: Line, found: dict[str, str | None], progress: float) -> None:
        if found.get("code") == "0":
            self.succeeded = line.position
            return
        rank, pid = found.get("rank"), found.get("pid")
        ended = Exit(line.body[-300:], line.position, int(rank) if rank else line.rank, _signal(found), progress)
        self.by_torchrun |= bool(pid)
        if pid and not rank:
            ended.rank = self.table_rank
        if len(self._exits) < 10_000:
            # The table has the global rank, where the line before it had the local one.
            self._exits.setdefault(pid or str(line.position), ended).rank = ended.rank


def _signal(found: dict[str, str | None]) -> str | None:
    code = int((found.get("code") or "0")[:12])
    number = int((found.get("number") or "0")[:12]) or (-code if code < 0 else code - 128)
    name = (
        found.get("name")
        or _WORDS.get((found.get("word") or "").lower())
        or _WINDOWS.get(code % 2**32)
        or _SIGNALS.get(number)
    )
    return f"SIG{name}" if name else f"signal {-code}" if -65 < code < 0 and code != -1 else None
