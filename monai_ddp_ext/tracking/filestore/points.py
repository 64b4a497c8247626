"""The lines of a metric file: `timestamp value [step [dataset digest]]`, with a run ID after the step for a model."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

BLOCK_BYTES = 1 << 18
MAX_LINE_BYTES = 1 << 12
MAX_FLAWS = 1000
_MILLISECONDS = 13  # digits, from 2001 to 2286
_OTHER_UNITS = (16, 19)  # digits of micro- and nanoseconds, which MLflow takes without complaint
_YEAR = 365 * 86_400_000

_WHOLE = rb"(?:0|[1-9]\d{0,39})"
_VALUE = rb"[-+]?(?:(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE](?:[-+]\d{1,3}|\d\d?))?|(?i:nan|inf|infinity))"
_DATASET = rb"(?: [^\x00-\x20\x7f]+ [!-~]+)?"
_RUN = rb" (?:[0-9a-f]{32}|None)"
_AFTER_VALUE = {False: rb"(?: -?" + _WHOLE + _DATASET + rb")?", True: rb" -?" + _WHOLE + _RUN + _DATASET}
_POINT = {model: re.compile(_WHOLE + b" " + _VALUE + rest) for model, rest in _AFTER_VALUE.items()}
_LAST_POINT = {
    model: re.compile(rb"(?=([1-9]\d{12} " + _VALUE + rb" -?\d+(?:\.0)?" + (_RUN if model else b"") + _DATASET + b")$)")
    for model in (False, True)
}
_DECIMAL = re.compile(rb"-?(?:0|[1-9]\d{0,18})\.\d+(?:e-\d+)?|-?\de-\d+")
_SPACED_DATASET = re.compile(rb"(?!.*\d{13} )[^\x00-\x1f\x7f]+ [^\x00-\x1f\x7f]+ [0-9a-zA-Z]{4,36}")

# With each digit turned into a 1, a block of thousands of lines has only a few dozen different ones.
_SHAPES = bytes.maketrans(b"0123456789", b"1" * 10)
_USUAL_SHAPE = re.compile(rb"1{13} -?(?:1\.1+(?:e[-+]11+)?|(1+)(?:\.1+)?|nan|inf) -?1{1,12}\r?")
_LEADING_ZERO = re.compile(rb" -?0\d")


@dataclass
class Flaw:
    kind: str
    line: int
    last_line: int
    sample: bytes


class MetricReader:
    """Iterates over the whole points of a metric file, as blocks of lines. Sound lines keep their bytes.

    Afterwards `flaws` says what was left out or rewritten, and `resume` is the offset after the last line end.
    """

    def __init__(self, stream: BinaryIO, of_model: bool = False) -> None:
        self.flaws: list[Flaw] = []
        self.points = 0
        self.resume = 0
        self.dataset_line: int | None = None
        self._stream, self._of_model = stream, of_model
        self._lines = 0
        self._latest: dict[str, Flaw] = {}
        self._width: int | None = None
        self._time: int | None = None
        self._after_damage = False

    def __iter__(self) -> Iterator[bytes]:
        rest, offset = b"", 0
        while data := self._stream.read(BLOCK_BYTES):
            offset += len(data)
            data = rest + data
            # A carriage return at the very end may have its line feed in the next block.
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
            block, rest = data[:end], data[end:]
            if end:
                self.resume = offset - len(rest)
            if len(rest) > MAX_LINE_BYTES:
                rest = b"\0" + rest[-MAX_LINE_BYTES:]
            if block and (kept := self._sift(block)):
                yield kept
        end = rest.rfind(b"\r") + 1
        if end:
            self.resume = offset - len(rest) + end
            if kept := self._sift(rest[:end]):
                yield kept
        if rest := rest[end:]:
            self._lines += 1
            self._flag("cut_line" if rest.strip(b"\0") else "zero_bytes", rest)

    def _sift(self, block: bytes) -> bytes:
        shapes = block.translate(_SHAPES).split(b"\n")
        if not self._of_model and not shapes.pop() and _all_usual(block, set(shapes)):
            self._lines += len(shapes)
            self.points += len(shapes)
            self._width, self._after_damage = _MILLISECONDS, False
            self._time = int(block[-len(shapes[-1]) - 1 :][:_MILLISECONDS])
            return block
        lines = block.splitlines(keepends=True)
        if self._width is None:
            self._width = _usual_width(lines)
        kept = []
        for line in lines:
            self._lines += 1
            kind, point = self._judge(line.rstrip(b"\r\n"))
            self._after_damage = point is None and kind != "blank_line"
            if kind:
                self._flag(kind, line)
            if point is not None:
                kept.append(point + b"\n" if kind else line)
                if point.find(b" ") == _MILLISECONDS:
                    self._time = int(point[:_MILLISECONDS])
                if self.dataset_line is None and not self._of_model and point.count(b" ") == 4:
                    self.dataset_line = self._lines
        self.points += len(kept)
        return b"".join(kept)

    def _judge(self, line: bytes) -> tuple[str | None, bytes | None]:
        """The damage in a line, if any, and the point that it yields, if any."""
        text = line.strip(b" \t")
        if not text:
            return "blank_line", None
        kind, point = "", b""
        if len(text) <= MAX_LINE_BYTES:
            if line.endswith(b" ") and text.count(b" ") == 1:
                return "bad_line", None  # MLflow would read the lost step as 0
            if self._is_point(text):
                return None, text
            kind, point = self._respell(text)
            if kind in ("spacing", "float_number") and self._is_point(point):
                return kind, point
        # Two lines that ran together can pass for one with an odd step or dataset, so this comes first.
        if last := self._last_point(text[-MAX_LINE_BYTES:]):
            return "joined_lines", last
        if self._is_point(point):
            return kind, None if kind == "fractional_step" else point
        return "zero_bytes" if b"\0\0" in text else "bad_line", None

    def _is_point(self, text: bytes) -> bool:
        if not _POINT[self._of_model].fullmatch(text) or not (text.isascii() or _is_text(text)):
            return False
        time, _, *rest = text.split(b" ")
        if len(rest) >= 3 and len(rest[0]) >= _MILLISECONDS and re.fullmatch(_VALUE, rest[1]):
            return False  # cut in or before its step, and the next line looks like a dataset
        if len(time) in (_MILLISECONDS, self._width):
            return True
        if len(time) < _MILLISECONDS:
            # Callers may log any timestamp, but this may also be the far end of a line that lost its start.
            return self._width != _MILLISECONDS or (bool(rest) and not self._after_damage)
        # Or it is a timestamp that was cut, followed by the next line's, which starts with the same digits.
        start = time[: 2 if self._width == _MILLISECONDS else 3]
        return len(time) in _OTHER_UNITS and not time[-_MILLISECONDS:].startswith(start)

    def _respell(self, text: bytes) -> tuple[str, bytes]:
        """A line as MLflow would have written it, and what was different."""
        kind = "spacing"
        fields = re.split(rb"[ \t]+", text.removeprefix(b"\xef\xbb\xbf"))
        if len(fields) < 3:
            return kind, b" ".join(fields)
        if _DECIMAL.fullmatch(fields[0]) and fields[0].find(b".") >= 10:
            kind, fields[0] = "float_number", fields[0].partition(b".")[0]
        if _DECIMAL.fullmatch(fields[2]):
            step = float(fields[2])
            kind, fields[2] = "float_number" if step.is_integer() else "fractional_step", b"%d" % step
        plain = 4 if self._of_model else 3
        dataset = b" ".join(fields[plain:])
        if kind != "fractional_step" and _SPACED_DATASET.fullmatch(dataset) and _is_text(dataset):
            kind, fields = "dataset_name", fields[:plain]
        return kind, b" ".join(fields)

    def _last_point(self, text: bytes) -> bytes:
        """The whole point that a later write put behind a broken line. Its timestamp must fit the file's."""
        if self._width not in (None, _MILLISECONDS):
            return b""
        known = [int(text[:_MILLISECONDS])] if re.match(rb"[1-9]\d{12} ", text) else []
        known += [self._time] if self._time else []
        for match in reversed(list(_LAST_POINT[self._of_model].finditer(text))):
            point = self._respell(match[1])[1]
            time = int(point[:_MILLISECONDS])
            fits = any(abs(time - other) < _YEAR for other in known) if known else 14e11 < time < 30e11
            if match.start() and fits and self._is_point(point):
                return point
        return b""

    def _flag(self, kind: str, line: bytes) -> None:
        latest = self._latest.get(kind)
        if latest and (latest.last_line == self._lines - 1 or len(self.flaws) >= MAX_FLAWS):
            latest.last_line = self._lines
        else:
            self._latest[kind] = Flaw(kind, self._lines, self._lines, line.rstrip(b"\r\n")[:60])
            self.flaws.append(self._latest[kind])


def _all_usual(block: bytes, shapes: set[bytes]) -> bool:
    """Whether every line is plainly a point. If not, the block is judged line by line."""
    digits = {_leading_digits(shape) for shape in shapes}
    return bool(digits) and None not in digits and (digits == {1} or not _LEADING_ZERO.search(block))


@lru_cache(maxsize=4096)
def _leading_digits(shape: bytes) -> int | None:
    match = _USUAL_SHAPE.fullmatch(shape)
    return len(match[1] or b"1") if match else None


def _usual_width(lines: list[bytes]) -> int | None:
    """How many digits this file's timestamps have."""
    widths = Counter(line.find(b" ") for line in lines if line.partition(b" ")[0].isdigit())
    if _MILLISECONDS in widths:
        return _MILLISECONDS
    return next((width for width, count in widths.most_common(1) if count > 1 and width <= 19), None)


def _is_text(data: bytes) -> bool:
    try:
        return data.decode().isprintable()
    except UnicodeDecodeError:
        return False
