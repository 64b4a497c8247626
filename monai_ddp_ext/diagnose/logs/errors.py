"""Finds the errors in a log's lines: tracebacks whole, cut off or interleaved, and what Ignite and C++ code print."""

import re
from collections import deque
from dataclasses import dataclass, field, replace
from enum import IntEnum

from monai_ddp_ext.diagnose.logs import mentions
from monai_ddp_ext.diagnose.logs.lines import Line, Position
from monai_ddp_ext.diagnose.logs.mentions import ADVICE, LISTING, WARNING
from monai_ddp_ext.diagnose.logs.patterns import match_pattern, text_before
from monai_ddp_ext.diagnose.logs.patterns.pattern import (
    IMPORT_CAUSES,
    INTERRUPTED,
    LAUNCHER,
    NOT_CAUSES,
    ORDINARY_CAUSES,
    SECONDARY,
    WRAPPER,
    ErrorPattern,
    ErrorText,
)
from monai_ddp_ext.diagnose.logs.patterns.system import UNSUPPORTED_GPU_WARNING

MAX_MESSAGE = 2000
MAX_RELATED = 6000
MAX_ERRORS = 400
MAX_STRAYS = 60


class Weight(IntEnum):
    """How sure it is that an error ended its process."""

    HANDLED = 0  # in a warning, or ignored by Python
    MENTIONED = 1  # an error's words, with no type and no traceback
    LOGGED = 2  # caught and logged, or cut off above
    UNCAUGHT = 3  # it reached the top of a script, thread or engine
    FATAL = 4  # torch reported it for a dying worker


@dataclass(eq=False)
class Error:
    message: str
    position: Position
    rank: int | None
    weight: Weight
    pattern: ErrorPattern | None
    progress: float
    """How much progress the log had shown before it."""
    untyped: bool = False
    """Ignite prints the message alone, before the traceback."""
    frames: str = ""
    related: str = ""
    """The lines that follow the message, and the messages of the errors chained to it."""
    is_task: bool = False
    """As in `Line`."""

    @property
    def text(self) -> ErrorText:
        return ErrorText(self.message, self.frames, self.related)

    def relate(self, text: str) -> None:
        if len(self.related) < MAX_RELATED:
            self.related += f"{text[: MAX_MESSAGE // 2]}\n"

    @property
    def cause(self) -> str:
        return self.pattern.cause if self.pattern else "exception"

    @property
    def specific(self) -> bool:
        return self.cause not in (*NOT_CAUSES, "exception")


@dataclass
class _Stream:
    """The parser's state for one worker's output."""

    traceback: Weight | None = None  # set while inside one
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=80))
    position: Position | None = None  # of the last frame
    strays: int = 0  # lines since the last frame
    quoting: bool = False  # the next line may be a frame's source
    announced: Weight | None = None  # what the line before says about a traceback that follows
    link: str | None = None  # how the next error is chained to the last
    last: Error | None = None
    more: int = 0  # how many more lines may continue the last error's message
    inputs: deque[str] = field(default_factory=lambda: deque(maxlen=4))  # what MONAI logs of a failed transform's input


_HEADER = re.compile(r"(?:([\w.]+) +)?(?:Original |Exception Group )?Traceback \(most recent call last\):?")
_FRAME = re.compile(r'File "?[^"]{1,400}?"?, line \d+(?:, in [\w<>.]+)?|(?:File )?\S{1,400}\.py(?::\d+,?)? in [\w<>.]+')
_OUTERMOST = re.compile(r"in (<module>|_run_module_as_main|_bootstrap(_inner)?|_wrap)$")
_LINK = re.compile(r"The above exception was the (direct) cause|(During) handling of the above exception")
_IGNORED = re.compile(r"Exception ignored (in|on|while)|Logging error ---|Error in atexit\.")
_SPAWNED = re.compile(r"Process (\d+) terminated with the following error")
_NOTICE = re.compile(r"run is terminating due to exception: ?(.*)")
_CPP = re.compile(r"what\(\): +(.*)")
_ONLY_TYPES = re.compile(r"[\w.]*(?:Error|Exception)(?:[: ]+[\w.]*Error)*[: ]*(?:\w+\(.*)?")
_TROUBLE = re.compile(r"error|except|fail|malformed|ignor|retry|skip|not\b|unable", re.IGNORECASE)
RECOVERY = re.compile(
    r"\b(retry(ing)?|trying again|skipping|skipped|falling back|fall(s)? back|ignoring|continuing|recovered)\b",
    re.IGNORECASE,
)
_INPUT = re.compile(r"Transform input info -- \w+|^Value: \S.{0,400}\.\w+$|Reader: unable to load .{1,400}")
_UNUSED_RANK = re.compile(r"did not receive grad for rank (\d{1,6})")


class ErrorReader:
    """Feed it lines; `errors` holds what it found, with each chain of exceptions reduced to the one that matters."""

    def __init__(self) -> None:
        self.errors: list[Error] = []
        self.progress = 0.0
        self.rank: int | None = None
        """The worker that a launcher is quoting."""
        self._streams: dict[int | None, _Stream] = {}

    def cut_off(self) -> Error | None:
        """A traceback that never reached its error, as an error without a message."""
        for rank, stream in self._streams.items():
            if stream.traceback and stream.frames and stream.position:
                frames = "\n".join(stream.frames)
                pattern, related = match_pattern("", frames), "\n".join(stream.inputs)
                return Error(
                    "", stream.position, rank, stream.traceback, pattern, self.progress, False, frames, related
                )
        return None

    def read(self, line: Line) -> bool:
        """Parse a line. Return whether it is part of an error, in which case no other reader needs it."""
        if line.rank not in self._streams:
            if len(self._streams) > 10_000:
                self._streams.clear()
            self._streams[line.rank] = _Stream()
        stream = self._streams[line.rank]
        return self._structure(line, stream) or self._error(line, stream) or self._other(line, stream)

    def _structure(self, line: Line, stream: _Stream) -> bool:
        body = line.body
        if "Traceback" in body and _HEADER.match(body):
            # Since torch 2.2, only the hook for uncaught errors puts `[rankN]:` right before a traceback.
            hooked = re.search(r"\[rank\d+\]: $", line.prefix)
            announced = Weight.LOGGED if stream.announced is None else stream.announced
            stream.traceback, stream.announced, stream.more = Weight.FATAL if hooked else announced, None, 0
            stream.frames.clear()
            stream.strays = 0
            return not (rest := body.partition("last)")[2].strip(": ")) or self._rest(line, stream, rest)
        if frame := _FRAME.match(body):
            if stream.traceback is None:
                stream.frames.clear()
                stream.traceback = Weight.LOGGED
            if _OUTERMOST.search(frame[0]) and not stream.frames:
                stream.traceback = max(stream.traceback, Weight.UNCAUGHT)
            stream.frames.append(frame[0])
            stream.quoting, stream.more, stream.strays, stream.position = True, 0, 0, line.position
            return not (rest := body[frame.end() :].strip()) or self._rest(line, stream, rest)
        if link := _LINK.search(body):
            self._error(replace(line, body=body[: link.start()].rstrip()), stream)
            stream.link, stream.more = link[1] or link[2], 0
        elif spawned := _SPAWNED.search(body):
            self.rank, stream.announced, stream.more = int(spawned[1]), Weight.FATAL, 0
        elif _IGNORED.search(body):
            stream.announced = Weight.HANDLED
        else:
            return False
        return True

    def _rest(self, line: Line, stream: _Stream, rest: str) -> bool:
        self.read(replace(line, body=rest, prefix="", level=""))
        return True

    def _error(self, line: Line, stream: _Stream) -> bool:
        body = line.body
        if notice := _NOTICE.search(body):
            self._add(line, stream, notice[1], Weight.UNCAUGHT, untyped=True)
            return True
        if thrown := _CPP.search(body):
            self._add(line, stream, thrown[1], Weight.FATAL)
            return True
        start = mentions.start_of_error(line, inside=stream.traceback is not None, may_be_source=stream.quoting)
        if start is None:
            return False
        message, before = mentions.unquoted(body, start), body[:start]
        if stream.traceback is not None:
            weight, frames = stream.traceback, "\n".join(stream.frames)
            stream.traceback, stream.quoting = None, False
            stream.frames.clear()
            self._add(line, stream, message, weight, frames)
        elif line.level == "E" and message.startswith("Exception: "):  # MONAI's StatsHandler
            self._add(line, stream, message.removeprefix("Exception: "), Weight.LOGGED, untyped=True)
        elif line.level == "W" or WARNING.search(before) or RECOVERY.search(before):
            self._add(line, stream, message, Weight.HANDLED)
        elif re.search(r"[a-z]{2} ", before) and line.level != "E":
            if line.level or ADVICE.search(before):
                return False
            self._add(line, stream, message, Weight.MENTIONED)
        else:
            self._add(line, stream, message, Weight.LOGGED)
        return True

    def _other(self, line: Line, stream: _Stream) -> bool:
        body, level = line.body, line.level
        quoting, stream.quoting = stream.quoting, False
        if quoting and (line.prefix.endswith("  ") or not level):
            stream.frames.append(body[:300])
            return line.prefix.endswith("  ") or "(" in body
        if stream.traceback is not None and (LISTING.search(line.prefix) or body[0] in "^~\u2502"):
            return True
        stream.strays += 1
        if stream.strays > MAX_STRAYS:  # The traceback lost its end.
            stream.traceback = None
        if stream.more and stream.last and (not level or line.prefix.rstrip().endswith(" -")):
            # A checkpoint's keys may be wrapped over any number of lines.
            stream.more -= not (stream.last.cause == "checkpoint_mismatch" and re.search(r"\.(weight|bias)", body))
            stream.last.relate(body)
            _take_rank(stream.last, body)
            if self._continue(stream.last, body):
                return True
        if logged_input := _INPUT.search(body):
            stream.inputs.append(logged_input[0])
        if level:
            stream.announced = Weight.HANDLED if level == "W" and _TROUBLE.search(body) else None
        elif stream.announced is Weight.HANDLED:
            stream.announced = None
        return self._bare(line, stream)

    def _continue(self, error: Error, body: str) -> bool:
        """A message goes on if it is empty so far, ends in a colon, is NCCL's or was wrapped by a terminal."""
        so_far = error.message
        empty = _ONLY_TYPES.fullmatch(so_far[:200]) or (so_far.endswith(":") and error.pattern is None)
        wrapped = not empty and len(so_far) > 50 and not error.specific and so_far[-1] not in ".!"
        if len(so_far) > MAX_MESSAGE or WARNING.search(body):
            return False
        if not (empty or wrapped or "nccl" in so_far.lower() or error.cause == "unused_parameters"):
            return False
        for joined in (f"{so_far} {body[:MAX_MESSAGE]}", so_far + body[:MAX_MESSAGE]):
            pattern = match_pattern(joined, error.frames)
            if (
                pattern
                and pattern != error.pattern
                and pattern.where is None
                and pattern.cause not in (WRAPPER, LAUNCHER)
                and not (error.specific and pattern.cause in ORDINARY_CAUSES)
            ):
                if wrapped and "nccl" not in so_far.lower() and match_pattern(body[:MAX_MESSAGE]):
                    return False
                error.message, error.pattern = joined, pattern
                return True
        if (so_far.endswith((":", " before the")) and error.cause != LAUNCHER) or body.startswith(
            ("nccl", "Last error")
        ):
            error.message = f"{so_far} {body[:MAX_MESSAGE]}"
        return False

    def _bare(self, line: Line, stream: _Stream) -> bool:
        """An error's words without its type: from C++, NCCL, the kernel or a scheduler, or torn from a traceback."""
        # A long line is mostly progress bars with the error at their end, unless it lists a checkpoint's keys.
        body = line.body[:MAX_MESSAGE] if "key(s)" in line.body[:100] else line.body[-MAX_MESSAGE:]
        level = line.level
        if ("GPU" in body or "sm_" in body) and (warned := re.search(UNSUPPORTED_GPU_WARNING, body)):
            # Only a warning: torch goes on, and fails later or not at all.
            self._add(line, stream, body[body.rfind(": ", 0, warned.start()) + 1 :], Weight.HANDLED)
            return True
        routine = level in ("D", "W") or (level == "I" and stream.traceback is None and "NCCL WARN" not in body)
        if routine or not mentions.is_suspect(body) or "NCCL INFO" in body:
            return False
        body = body if stream.traceback else body.strip('`*"')
        pattern = match_pattern(body)
        if pattern is None or RECOVERY.search(body):
            return False
        if pattern.cause in (WRAPPER, LAUNCHER, INTERRUPTED, "exception") and not (pattern.remedy or pattern.alone):
            return False
        if stream.more and stream.last and stream.last.cause == pattern.cause and pattern.cause in ORDINARY_CAUSES:
            return True  # More of the last error's message.
        before = text_before(pattern, body)
        native = re.search(r"NCCL WARN|\[E\d* |^\[?[\d.: -]*(slurmstepd|srun)|kernel:|\.cu:\d+", body)
        if native:
            if "NCCL WARN" in body and pattern.cause in ("interconnect", "port_in_use"):
                return False  # NCCL tries other routes, and raises an error if none works.
        elif level != "E" and (WARNING.search(before) or mentions.is_hedged(before, stream.traceback is not None)):
            return False
        # With c10d's rendezvous, every agent but one fails to take the port, says so, and carries on.
        firm = (native or level == "E" or stream.traceback) and "socket.cpp" not in line.prefix
        self._add(line, stream, body, Weight.LOGGED if firm else Weight.MENTIONED)
        return True

    def _add(
        self, line: Line, stream: _Stream, message: str, weight: Weight, frames: str = "", untyped: bool = False
    ) -> None:
        message = message[:MAX_MESSAGE].strip()
        is_task = line.is_task and self.rank is None
        rank = self.rank if line.rank is None or (line.is_task and not is_task) else line.rank
        if (rank is None or is_task) and (own := re.search(r"\[(?:PG [^\]]*)?Rank (\d+)\]", message)):
            rank, is_task = int(own[1]), False
        pattern = match_pattern(message, frames)
        error = Error(message, line.position, rank, weight, pattern, self.progress, untyped, frames, is_task=is_task)
        _take_rank(error, message)
        if frames and "transform" in frames:
            error.relate("\n".join(stream.inputs))
            stream.inputs.clear()
        if not untyped:
            self._absorb_notices(error)
        inner, link, stream.link = stream.last, stream.link, None
        if link and inner and not untyped:
            error = _merge(inner, error, link)
        else:
            self.errors.append(error)
        if len(self.errors) > MAX_ERRORS:
            del self.errors[MAX_ERRORS // 4]
        # A traceback that this error quotes next gets the same weight.
        quotes = re.search(r"Caught \w+ in |ProcessRaised", message)
        stream.last, stream.more, stream.announced = error, 8, error.weight if quotes else None

    def _absorb_notices(self, error: Error) -> None:
        for notice in [earlier for earlier in self.errors[-40:] if earlier.untyped]:
            if notice.message.rstrip(". ")[:80] in error.message:
                error.weight = max(error.weight, notice.weight)
                error.rank = notice.rank if error.rank is None else error.rank
                self.errors.remove(notice)


def _take_rank(error: Error, text: str) -> None:
    if error.cause == "unused_parameters" and (named := _UNUSED_RANK.search(text)):
        error.rank, error.is_task = int(named[1]), False


def _merge(inner: Error, outer: Error, link: str) -> Error:
    """Of two chained errors the inner one is the cause, unless it was an ordinary one that the code expected."""
    is_plain = inner.cause in ("exception", *IMPORT_CAUSES) or (inner.cause in ORDINARY_CAUSES and outer.specific)
    expected = link == "During" and is_plain and outer.cause not in NOT_CAUSES
    # `queue.Empty` says less than the dead worker's error around it, but the inner wrapper names the transform.
    names_transform = inner.cause == outer.cause == WRAPPER and "applying transform" in inner.message
    vague = inner.cause in (WRAPPER, LAUNCHER) and outer.cause != LAUNCHER and not names_transform
    other = outer.message
    if expected or vague or (outer.specific and not inner.specific and (inner.cause != SECONDARY or link == "direct")):
        other = inner.message
        inner.message, inner.pattern, inner.position = outer.message, outer.pattern, outer.position
        inner.frames = outer.frames
    inner.relate(other)
    inner.weight, inner.progress = max(inner.weight, outer.weight), outer.progress
    return inner
