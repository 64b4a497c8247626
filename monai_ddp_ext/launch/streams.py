"""This process's own standard streams, when they are closed or are not being read."""

import os
import select
import sys

from monai_ddp_ext.compat.system import IS_WINDOWS

WAIT_AFTER_STOP = 2.0
"""Seconds that a job which is to stop waits for a reader of its output."""


def open_closed_streams() -> None:
    """Put the null device in place of each one that is closed. Otherwise the next file or socket takes its number."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            discard(descriptor)
            if getattr(sys, name) is None:
                setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", errors="replace", closefd=False))


def is_standard(descriptor: int) -> bool:
    """False if the stream was closed, and a file of this process has taken its number. Python marks those it opens."""
    return IS_WINDOWS or os.get_inheritable(descriptor)


def discard(descriptor: int) -> None:
    """From now on, this stream is the null device."""
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


def discard_if_unread(descriptor: int) -> None:
    """For a job that is to stop, and would otherwise wait in a write for as long as its reader pauses."""
    if not is_writable(descriptor, WAIT_AFTER_STOP):
        discard(descriptor)


def is_writable(descriptor: int, timeout: float = 0) -> bool:
    """Windows cannot tell, so there it is always true."""
    return IS_WINDOWS or bool(select.select([], [descriptor], [], timeout)[1])
