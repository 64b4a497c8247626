"""Shorten the stacks that `faulthandler` prints when a worker crashes."""

import re

_STACK = re.compile(
    r"^(?:Current thread|Thread) 0x.*\(most recent call first\):\r?\n(?:  .*\n)*(?:\r?\n)?", re.MULTILINE
)
_KEPT_CHARACTERS = 2**15


def with_one_stack(errors: str) -> str:
    """The end of an error stream, with only the stack of the thread that crashed.

    A thread of compiled code, such as gloo's, has none. Then it is the main thread's, which is printed last.
    """
    before, header, dump = errors.rpartition("Fatal Python error" if "Fatal Python" in errors else "Windows fatal")
    if header and (stacks := list(_STACK.finditer(dump))):
        kept = next((stack for stack in stacks if stack[0].startswith("Current")), stacks[-1])
        dump = dump[: stacks[0].start()] + kept[0] + dump[stacks[-1].end() :]
    return (before + header + dump)[-_KEPT_CHARACTERS:]
