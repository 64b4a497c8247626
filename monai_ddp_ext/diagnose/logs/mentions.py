"""Whether a line states an error, or only mentions one: in source code, a setting, a warning or a metric's name."""

import builtins
import re

from monai_ddp_ext.diagnose.logs.lines import Line

_TYPE_END = re.compile(r"(?:Error|Exception|Interrupt|SystemExit)(?=:\s|:$|$|\. |\[rank| : |:[A-Z]|\(['\"])")
_TYPE = re.compile(r"(?:[A-Za-z_]\w*\.)*(?:_?[A-Z]\w*)?$")
_OTHER_TYPE = re.compile(
    r"(?:(?:\w+\.)+(?:[A-Z]\w+|timeout|\w*error)|[A-Z][a-z]+[A-Z]\w+): |(?:StopIteration|_?queue\.Empty)$"
)
_CODE = re.compile(r"""(?:\b(?:except|raise|import|class)\b[\w\s.,(]*|(?<!\S)# .*|["'=(]\s*|\u2502.*)$""")
_QUOTING = re.compile(
    r"""(?!(?:if|elif|assert|raise|return|or|and)\b)[\w\s.,:;!?-]*(?:\w'[a-z][\w\s.,:;-]*)?(?<!\w)["'(]{1,3}\s*"""
)
_FIELD = re.compile(r"""\b(?:log|message|msg|output|stderr|details?|error|evalue)["']? ?[:=] ?b?["']$""")
_NUMBER = re.compile(r":[-+ \[(]*(?:(?:meta)?tensor\(\[?)?(?:\d*\.\d|\d[\de-]*(?:[,;\])]|$)|nan\b|inf\b)")
LISTING = re.compile(r"(?:^|\s)\d+ {3,}$|-> *\d+ +$")
WARNING = re.compile(r"Warning: |\bWARN(ING)?\b|\bwarnings?\b[.:]|^warning\b", re.IGNORECASE)
ADVICE = re.compile(r"\b(if|avoids?|prevents?|in case|tip|hint|note|handles?|catch(es)?|raises)\b", re.IGNORECASE)
_HEDGE = re.compile(
    r"""\b(if|when|avoids?|prevents?|may|might|could|can|case|tip|hint|note|no|not|without|fix\w*|except|caught|raise|assert|see|check\w*|for)\b"""
    r"""|["'{#]|\w=|_\w+: $|--\w|\w\(""",
    re.IGNORECASE,
)
_SUSPECT = re.compile(
    r"(?<![a-z])error|memory|oom|expect|tensor|twice|graph|nccl|cud[an]|timed|timeout|timing|space|quota|lock|malformed"
    r"|in use|peer|bootstrapping|receive grad|assert|xid|bus|is nan|filesystem|gpu|terminate|not used|batch data"
    r"|start a new|shape|size|channel|dimension|file|transform|key|state.?dict|checkpoint|import|module|attribute"
    r"|config|ancdata|thread|worker|bounds|class|weights|reader|collate|cublas|mismatch|must|should|package|numpy"
    r"|sampling location|decompress|crc|direction cosines|bytes|engine|referring|circular"
)


def start_of_error(line: Line, inside: bool, may_be_source: bool) -> int | None:
    """Where `SomeError: message` starts in the line. `inside` is whether a traceback is under way."""
    body = line.body
    if body.startswith("nccl") or (inside and LISTING.search(line.prefix)):
        return None  # NCCL's codes, such as ncclSystemError, continue a message.
    if inside and _OTHER_TYPE.match(body) and "Warning: " not in body:
        return 0
    for count, end in enumerate(_TYPE_END.finditer(body)):
        window = max(0, end.start() - 100)
        start = _TYPE.search(body, window, end.start()).start()  # type: ignore[union-attr]
        name, before, after = body[start : end.end()], body[max(0, start - 200) : start], body[end.end() :][:40]
        if count > 20:
            break
        is_pasted = not (may_be_source or line.level) and (_QUOTING.fullmatch(before) or _FIELD.search(before))
        if (_CODE.search(before) and not is_pasted) or name == "Interrupt" or (name == "Error" and not inside):
            continue
        if not inside and not hasattr(builtins, name) and (_NUMBER.match(after) or not (after or "." in name)):
            continue  # a metric, such as MeanAbsoluteError
        if after.startswith("("):  # as repr() writes it
            if inside or line.prefix.endswith("  "):
                continue
            return start
        if after.lstrip().startswith(":") or not before or (inside and not before.endswith(" ")):
            return start
    return None


def unquoted(body: str, start: int) -> str:
    """The error from `start`, up to the end of the quotation or code span that it was pasted in."""
    mark, message = body[start - 1 : start], body[start:]
    return message.rpartition(mark)[0] if mark and mark in "\"'`" and message.count(mark) % 2 else message


def is_suspect(text: str) -> bool:
    """Matching every pattern against a line is slow, so a line without an error's type must first pass this."""
    return bool(_SUSPECT.search(text.lower()))


def is_hedged(before: str, inside: bool) -> bool:
    """Whether what stands before an error's words makes them advice, a setting or source code."""
    is_pasted = not inside and _QUOTING.fullmatch(before[:200])
    return bool(_HEDGE.search(before.rstrip("\"'( ") if is_pasted else before))
