"""Keeping each worker's whole output in a file, and showing only the warnings and errors of those after rank 0."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_LONGEST_LINE = 2**16
_ROUTINE = re.compile(rb"\b(INFO|DEBUG)\b|\d%\||it/s\]|s/it\]|^\s*$")
_SERIOUS = re.compile(rb"\b(WARN(ING)?|ERROR|CRITICAL)\b|Warning\b|Error\b")


class WorkerLog:
    """For one worker in one attempt. A file that cannot be written costs only the file."""

    def __init__(self, folder: Path, rank: int, attempt: int) -> None:
        self._path, self._rank = folder / f"worker_{rank}.log", rank
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
        self._keep(f"\n==== {time.strftime('%Y-%m-%d %H:%M:%S')}, attempt {attempt + 1} ====\n".encode())

    def stream(self, is_stderr: bool) -> Callable[[bytes], bytes]:
        """A function that is given each piece of one stream, and then no bytes. It returns what to show."""
        unfinished = b""

        def pass_on(data: bytes) -> bytes:
            nonlocal unfinished
            self._keep(data)
            if self._rank == 0:
                return data
            *lines, unfinished = re.split(rb"[\r\n]", unfinished + data)
            if not data or len(unfinished) > _LONGEST_LINE:
                lines, unfinished = [*lines, unfinished], b""
            prefix = f"[rank{self._rank}]:".encode()  # torch's own, which it puts before a traceback's lines
            shown = (line for line in lines if line.startswith(prefix) or _is_worth_showing(line, is_stderr))
            return b"".join(line + b"\n" if line.startswith(prefix) else b"%s %s\n" % (prefix, line) for line in shown)

        return pass_on

    def _keep(self, data: bytes) -> None:
        with suppress(OSError), self._path.open("ab") as file:
            file.write(data)


def _is_worth_showing(line: bytes, is_stderr: bool) -> bool:
    routine, serious = _ROUTINE.search(line), _SERIOUS.search(line)
    if serious:  # A line's level comes before its message.
        return not routine or serious.start() < routine.start()
    return is_stderr and not routine
