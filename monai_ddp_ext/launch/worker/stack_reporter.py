"""Inside a worker: report its stack when the agent asks, and describe the error that ends it."""

import faulthandler
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from types import FrameType, TracebackType
from typing import Any

from monai_ddp_ext import patches
from monai_ddp_ext.compat.torch import has_unfinished_collective
from monai_ddp_ext.launch import protocol
from monai_ddp_ext.launch.worker.waiting import what_main_awaits

_MOST_FRAMES, _MOST_LINKS = 60, 8
# A loader's error holds its worker's whole traceback, and all of it must fit one datagram.
_MESSAGE_LENGTH, _TRACEBACK_LENGTH = 12000, 8000


def stack_signal() -> int:
    """Makes a worker print its stack, even while compiled code holds the interpreter lock."""
    return getattr(signal, "SIGRTMIN", signal.SIGUSR2 - 7) + 7


def start(end: socket.socket) -> None:
    patches.install("stack_signal", faulthandler.register, stack_signal(), 2, all_threads=False)
    threading.Thread(target=_answer, args=(end,), name="monai-ddp stack reporter", daemon=True).start()
    protocol.post(end, kind="ready")


def _answer(end: socket.socket) -> None:
    """Answer the agent's requests."""
    main = threading.main_thread().ident or 0
    with suppress(OSError):
        while end.recv(64):
            frames = _frames(sys._current_frames().get(main))
            handled: Any = sys._current_exceptions().get(main)
            handled = handled[1] if isinstance(handled, tuple) else handled
            # A `finally` block that waits for the other ranks holds back the error that led to it.
            pending = describe(handled, with_source=False) if isinstance(handled, Exception) else None
            del handled
            # A daemon thread that is inside torch when the interpreter shuts down aborts the process.
            is_alive = threading.main_thread().is_alive()
            counts, unfinished = (collectives(), has_unfinished_collective()) if is_alive else ({}, None)
            facts = {"collectives": counts, "unfinished": unfinished, "pending": pending, "waiting": _waiting()}
            protocol.post(end, kind="stack", frames=frames, **facts)


def _waiting() -> dict[str, Any] | None:
    with suppress(Exception):  # The other threads run on meanwhile. Without an answer, all their work counts.
        return asdict(what_main_awaits())
    return None


def _frames(frame: FrameType | None) -> list[tuple[str, int, str]]:
    stack = [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in traceback.walk_stack(frame)]
    return stack[:_MOST_FRAMES][::-1] if frame else []


def collectives() -> dict[str, int]:
    """How many collective calls this rank has started, in each of its process groups."""
    counts = {}
    with suppress(AttributeError, KeyError, RuntimeError):  # torch is not, or not fully, imported
        for group, name in list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_names.items()):
            with suppress(RuntimeError):  # a back end that does not count
                counts[name] = group._get_sequence_number_for_group()
    return counts


def describe(error: BaseException, with_source: bool = True) -> dict[str, Any]:
    """The error and its chain, outermost first, in the form of `diagnose.job.records.Raised`."""
    chain: list[dict[str, Any]] = []
    link, current = "raised", error
    while len(chain) < _MOST_LINKS:
        chain.append({"link": link, "text": _text(current), "frames": _traceback_frames(current.__traceback__)})
        if members := getattr(current, "exceptions", None) if "ExceptionGroup" in type(current).__name__ else None:
            link, current = "cause", members[0]
        elif current.__cause__ is not None:
            link, current = "cause", current.__cause__
        elif current.__context__ is not None and not current.__suppress_context__:
            link, current = "context", current.__context__
        else:
            break
    text = ""
    if with_source:
        with suppress(Exception):  # as when memory or file descriptors have run out
            text = "".join(traceback.format_exception(error))
    return {"time": time.time(), "chain": chain, "traceback": _shortened(text, _TRACEBACK_LENGTH)}


def _text(error: BaseException) -> str:
    kind = type(error)
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    try:
        message = str(error).strip()
    except Exception:
        message = ""
    return _shortened(f"{name}: {message}" if message else name, _MESSAGE_LENGTH)


def _traceback_frames(trace: TracebackType | None) -> list[tuple[str, int, str]]:
    frames = [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in traceback.walk_tb(trace)]
    return frames[-20:]


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}\n...\n{text[-length // 2 :]}"
