"""Which parts of a log to parse. Most of a long one is routine, and a sample of that is enough."""

import re
from collections import deque
from collections.abc import Iterator
from typing import TextIO

BLOCK = 2**15
_CONTEXT = 2**13  # characters parsed before and after an alarming block
_SAMPLE = 300
_MAX_FORMS = 4000

_ALARMS = (
    *("Traceback", "ERROR", "Killed", "CANCELLED", "ut of memory", "core dumped", "NCCL WARN", "slurmstepd", "srun: "),
    *(
        "Return code",
        "Train request",
        "is empty",
        "Training failed",
        "Evaluation failed",
        "was stopped",
        "KeyboardInterrupt",
        "Assertion",
    ),
    *("operation timeout", "capability", "Restart ", "Restarting", "will restart", '"format": 1,'),
)
_LETTERS = {word: frozenset(word) for word in _ALARMS}
_ALPHABET = frozenset().union(*_LETTERS.values())
# These words also stand in the names of metrics and settings, such as MeanAbsoluteError and signal_to_noise. Each
# pattern starts with plain text, which `re` finds fastest.
_EXACT_ALARMS = [
    re.compile(pattern)
    for pattern in (
        r"Error(?:: (?![-+ \[(]*(?:\d|\.\d|nan|inf|(?:meta)?tensor\())|:?[\r\n](?<![a-z]Error[\r\n]))",
        r"xception[:.]",
        r"signal:? (?:\d+\b(?!\.\d)|SIG|[A-Z][a-z])",
    )
]
_NO_DIGITS = str.maketrans("", "", "0123456789abcdef")  # hexadecimal too, for addresses and ids


def worth_reading(stream: TextIO) -> Iterator[tuple[int, str, bool]]:
    """Text, its first line's number, and whether it is a sample. All near an alarm or the end is given whole."""
    held: deque[tuple[int, str]] = deque()
    number, after_alarm, repeats = 1, False, _Repeats()
    for block in _blocks(stream):
        alarming = repeats.is_news(block, _has_alarm(block))
        if after_alarm and not alarming:
            end = block.find("\n", _CONTEXT) + 1 or len(block)
            yield number, block[:end], False
            number, block = number + block.count("\n", 0, end), block[end:]
        while len(held) > 1:
            yield from _sample(*held.popleft())
        if alarming:
            yield from _with_whole_end(*held.pop()) if held else ()
            yield number, block, False
        else:
            held.append((number, block))
        number, after_alarm = number + block.count("\n"), alarming
    yield from ((first, block, False) for first, block in held)


def _has_alarm(block: str) -> bool:
    # Looking for one letter is many times faster than for a word, and rules most words out.
    letters = {letter for letter in _ALPHABET if letter in block}
    possible = (word for word, needed in _LETTERS.items() if needed <= letters)
    return any(word in block for word in possible) or any(pattern.search(block) for pattern in _EXACT_ALARMS)


class _Repeats:
    """Finds output that raises an alarm over and over. The start and the end of such a stretch say all that it does."""

    def __init__(self) -> None:
        self._forms: set[int] = set()
        self._was_skipping = False

    def is_news(self, block: str, has_alarm: bool) -> bool:
        was_skipping, self._was_skipping = self._was_skipping, False
        if not has_alarm:
            self._forms.clear()
            return was_skipping
        forms = set(map(hash, block.translate(_NO_DIGITS).splitlines()))
        self._was_skipping = forms <= self._forms
        self._forms = forms if len(self._forms) > _MAX_FORMS else self._forms | forms
        return not self._was_skipping


def _sample(first: int, block: str) -> Iterator[tuple[int, str, bool]]:
    if (end := block.rfind("\n", 0, _SAMPLE)) > 0:
        yield first, block[:end], True


def _with_whole_end(first: int, block: str) -> Iterator[tuple[int, str, bool]]:
    start = block.rfind("\n", 0, -_CONTEXT) + 1
    yield from _sample(first, block[:start])
    yield first + block.count("\n", 0, start), block[start:], False


def _blocks(stream: TextIO) -> Iterator[str]:
    """Pieces of about BLOCK characters. They end with a line, or as near to that as a very long line allows."""
    rest = ""
    while chunk := stream.read(BLOCK):
        # A crash leaves runs of NUL in a file, and PowerShell puts one after each letter.
        text = rest + (chunk.replace("\0", "") if "\0" in chunk else chunk)
        ends = (
            at + len(separator) for separator in ("\n", "\r", "\\n", " ") if (at := text.rfind(separator, -BLOCK)) >= 0
        )
        end = 0 if len(text) < BLOCK else next(ends, len(text))
        rest = text[end:]
        if end:
            yield text[:end]
    yield rest
