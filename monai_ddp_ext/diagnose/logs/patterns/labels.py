"""A label value for which there is no class, as the CPU reports it. CUDA's assertions are in `system`."""

import re

from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText, innermost

IN_ONE_HOT = innermost(r"in one_hot\b")


def advice(error: ErrorText) -> Advice:
    found = re.search(r"(?:index|Target) (-?\d+) is out of bounds(?: for dimension \d with size (\d+))?", error.message)
    classes = f", but there are only {found[2]} classes" if found and found[2] else ""
    value = f"A label has the value {found[1]}{classes}. " if found else ""
    return Advice(
        f"{value}Classes count from 0, with the background. Correct the label, map its values with MapLabelValued, or "
        "give the network more output channels. `monai-ddp cases check` lists each case's values."
    )


PATTERNS = (
    ErrorPattern(
        "label_out_of_range",
        r"Target -?\d+ is out of bounds|Class values must be (smaller than|non-negative)|Invalid index in scatter"
        # scatter_ raises a RuntimeError, where plain indexing raises an IndexError with the same words.
        r"|^(RuntimeError\W+)?index -?\d+ is out of bounds for dimension [01] with size",
        unless=innermost(r"\n.*\b(gather|index_select|take_along_dim)\("),
        remedy=advice,
    ),
    ErrorPattern("label_out_of_range", r"out of (bounds|range)", where=IN_ONE_HOT, remedy=advice),
    ErrorPattern("label_out_of_range", r"^$", where=r"in one_hot\b.*(\n.*scatter_.*)?\Z", remedy=advice),
)
