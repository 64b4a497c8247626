"""From a log as it was saved or pasted to the lines that programs printed, in bounded memory."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TextIO

from monai_ddp_ext.diagnose.logs.blocks import worth_reading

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
_TAGS = re.compile(r"<(br ?/?)>|</?(?:pre|code|b|strong|em|p|details|summary|blockquote)>")
_EMPHASIS = re.compile(r"(?:(?<=Error)|(?<=Exception))[*`]{1,3}(?=:)|(?<=Error:)\*{2,3}|(?<=\S)\*\*(?=\s*$)")
_GLUED = re.compile(
    r'(?=(?<!\s\s)(?<!Error )Traceback \(most recent call last\)|File "[^"]{1,300}", line \d|\[rank\d+\]:)'
)

_PREFIX = re.compile(
    r"""(?:\#{1,6}\ )?(?:\s*(?:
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
_RANK = re.compile(r"\[rank ?(\d{1,6})\]", re.IGNORECASE)
_LOCAL_RANK = re.compile(r"\[default(\d{1,6})\]")
_TASK = re.compile(r"\[\d+,(\d{1,6})\]<std|^\s{0,3}(\d{1,4}): ")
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
    is_task: bool = False
    """`rank` is only the label of srun's or mpirun's task, which may be a launcher with several workers."""


def read_lines(stream: TextIO) -> Iterator[tuple[Line, bool]]:
    """The lines that can matter, each with whether it is only a sample of routine output."""
    order = count()
    for number, text, is_sample in worth_reading(stream):
        for line in lines_of(text, number, order):
            yield line, is_sample


def lines_of(text: str, first: int = 1, order: Iterator[int] | None = None) -> Iterator[Line]:
    order = order or count()
    text = _COLOUR.sub("", text if text.isascii() else text.translate(_PLAIN))
    for number, saved in enumerate(text.split("\n"), first):
        for printed in _unpacked(_without_markup(saved)).splitlines():
            rank, is_task = None, False
            for part in _apart(printed):
                prefix = _PREFIX.match(part)[0]  # type: ignore[index]
                if named := _RANK.search(prefix) or _LOCAL_RANK.search(prefix):
                    rank, is_task = int(named[1]), False
                elif task := _TASK.search(prefix):
                    rank, is_task = int(task[1] or task[2]), True
                if body := part[len(prefix) :].rstrip():
                    yield Line(Position(next(order), number), body, prefix, rank, _level(prefix), is_task)


def _without_markup(line: str) -> str:
    if "<" in line:
        line = _TAGS.sub(lambda tag: "\n" if tag[1] else "", line)
    if "*" in line or "`" in line:
        line = _EMPHASIS.sub("", line)
    return line.replace("\\_", "_") if "\\_" in line and ":\\" not in line and ".py" not in line else line


def _level(prefix: str) -> str:
    found = _LEVEL.findall(prefix)
    return ("".join(found[-1]) or "E") if found else ""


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
