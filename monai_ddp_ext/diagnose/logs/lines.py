"""From a log as it was saved or pasted to the lines that programs printed, in bounded memory."""

import html
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TextIO

BLOCK = 2**15

# Most of a long log is routine. Only blocks with one of these, their neighbours and the last ones are read whole.
_ALARMS = (
    *("Error", "ERROR", "xception", "Traceback", "signal", "illed", "CANCELLED", "ut of memory", "Interrupt"),
    *("timeout", "core dumped", "NCCL WARN", "slurmstepd", "srun: ", "Return code", "Train request", "is empty"),
    *("Training failed", "was stopped", "estart"),
)

_COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\u001[bB]|\\x1[bB]|\\033|#033|\u241b|\ufffd)\[[0-9;?>]*[A-Za-z]|\[[0-9;]{1,12}m(?!\w*\])"
)
_PLAIN = str.maketrans({"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\xa0": " ", "\ufeff": None})

# A Windows path holds `\n` too, so it takes more than one to make a line an escaped log.
_ESCAPED = re.compile(r"\\n(?:\\r)?(?:[\s\\\[\"']|Traceback|[\w.]*(?:Error|Exception)\b)|^\s*\{\"log\":")
_ESCAPE = re.compile(r"\\\\|\\+[nrt\"']")
_MEANING = {"n": "\n", "r": "\n", "t": "\t", '"': '"', "'": "'", "\\": "\\"}
_LIST_OF_LINES = re.compile(r"""["']details["']: ?(?:deque\()?\[|^\s*\[["'].*(?:Traceback|Error|File )""")
_BETWEEN_ITEMS = re.compile(
    r"""["']details["']: ?(?:deque\()?\[["']?|(?<!\\)["'], ?["'](?!\w+["']:)|["']\](?=[,}]|$)"""
)
_ONE_ITEM = re.compile(r'\s*(?:"(?:message|log|text)": )?"((?:[^"\\]|\\.)*)",?\s*')
_PACKING = re.compile(
    r"""^\s*\{.{0,300}?"(?:log|message|msg|output|stderr)": ?"|\bb["']|(?<=\n)"(?:, ?"\w+": ?"[^"]*")*\}\s*$"""
)
_GLUED = re.compile(
    r'(?=(?<!\s\s)(?<!Error )Traceback \(most recent call last\)|File "[^"]{1,300}", line \d|\[rank\d+\]:)'
)

_PREFIX = re.compile(
    r"""(?:\s*(?:
        [>|`*+]+ | \#\#\[\w+\] | E(?=\s\s) | [-\u2013:](?=\s|$)      # Markdown, CI, pytest, separators
        | \[(?!Errno|WinError)[^\]]{0,160}\](?:<std\w+>)?:?            # [time] [level] [rank0]:
        | \([^()]{0,100}\)(?=\s)                                       # (logger:line)
        | [IWEF]?\d[\d\-/:.,TZ+_]*(?=\s|$)                             # dates, times, process ids, srun's labels
        | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)(?::[\w.]+:|:|\b)
        | [\w./\\-]+\.py:\d+\] | [\w.-]+\ +\|(?=\s) | [\w.]+\ -(?=\ [A-Z]{4})
        | [^\t]{1,80}\t[^\t]{1,80}\t(?=\d{4}-)                         # GitHub's job and step
    )){0,16}\s*""",
    re.VERBOSE,
)
_RANK = re.compile(r"\[(?:rank ?|default)(\d{1,6})\]|\[\d+,(\d{1,6})\]<std|^\s{0,3}(\d{1,4}): ", re.IGNORECASE)
_LEVEL = re.compile(
    r"\b(?:(D)EBUG|(I)NFO|(W)ARNING|(E)RROR|CRITICAL|FATAL)\b|(?:^|[\[ :])([IWE])(?:\d{3,4} | \S+:\d+\])"
)


class Position(NamedTuple):
    """A printed line's position. Several share one line of the file if they were saved escaped, or end in CR."""

    order: int
    number: int


@dataclass(slots=True)
class Line:
    position: Position
    body: str
    """What the program printed, without what loggers, launchers and CI put before it."""
    prefix: str
    rank: int | None
    level: str = ""
    """One of D, I, W and E for a logger's record. Of a record relayed in another, the inner one's."""


def read_lines(stream: TextIO) -> Iterator[Line]:
    """The lines that can matter: all around anything alarming and at the end, and a sample of the rest."""
    order = count()
    for number, text in _worth_reading(_blocks(stream)):
        yield from lines_of(text, number, order)


def lines_of(text: str, first: int = 1, order: Iterator[int] | None = None) -> Iterator[Line]:
    order = order or count()
    text = _COLOUR.sub("", text if text.isascii() else text.translate(_PLAIN))
    for number, saved in enumerate(text.split("\n"), first):
        for printed in _unpacked(saved).splitlines():
            rank = None
            for part in _apart(printed):
                prefix = _PREFIX.match(part)[0]  # type: ignore[index]
                if named := _RANK.search(prefix):
                    rank = int(named[named.lastindex or 0])
                if body := part[len(prefix) :].rstrip():
                    yield Line(Position(next(order), number), body, prefix, rank, _level(prefix))


def _level(prefix: str) -> str:
    found = _LEVEL.findall(prefix)
    return ("".join(found[-1]) or "E") if found else ""


def _blocks(stream: TextIO) -> Iterator[str]:
    """Pieces of about BLOCK characters. They end with a line, or as near to that as a very long line allows."""
    rest = ""
    while chunk := stream.read(BLOCK):
        # A crash leaves runs of NUL in a file, and PowerShell puts one after each letter.
        text = rest + chunk.replace("\0", "")
        ends = (
            at + len(separator) for separator in ("\n", "\r", "\\n", " ") if (at := text.rfind(separator, -BLOCK)) >= 0
        )
        end = 0 if len(text) < BLOCK else next(ends, len(text))
        rest = text[end:]
        if end:
            yield text[:end]
    yield rest


def _worth_reading(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    held: deque[tuple[int, str]] = deque()
    number, after_alarm = 1, False
    for block in blocks:
        alarming = any(word in block for word in _ALARMS)
        held.append((number, block))
        number += block.count("\n")
        if alarming or after_alarm:
            yield from held
            held.clear()
        elif len(held) > 2:
            first, routine = held.popleft()
            if len(parts := routine[:400].rsplit("\n", 1)) > 1:
                yield first, parts[0]
        after_alarm = alarming
    yield from held


def _unpacked(line: str) -> str:
    """Restore the lines inside a repr(), a JSON string, the list that MONAI Label's GET /train returns, or HTML."""
    if '"' not in line and "'" not in line and "&" not in line and "\\" not in line:
        return line
    if "&quot;" in line or "&#" in line or "&lt;" in line:
        line = html.unescape(line)
    if item := _ONE_ITEM.fullmatch(line):
        line = item[1]
    elif "[" in line and _LIST_OF_LINES.search(line):
        line = _BETWEEN_ITEMS.sub("\n", line)
    elif not _ESCAPED.search(line):
        return line
    return _PACKING.sub("\n", _ESCAPE.sub(lambda escape: _MEANING[escape[0][-1]], line))


def _apart(line: str) -> Iterator[str]:
    """Split what workers printed into one line, or what lost its line ends when it was pasted."""
    if "File " not in line and "Traceback" not in line and line.find("[rank", 1) < 0:
        yield line
        return
    waiting = ""
    for part in _GLUED.split(line):
        waiting += part
        if not _PREFIX.fullmatch(waiting[:1000]):
            yield waiting
            waiting = ""
