"""Inside a worker: find the threads that the main thread waits for, to tell its helpers from monitoring threads."""

import dis
import gc
import queue
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType

_STANDARD_WAIT = re.compile(r"/(threading|queue|selectors|multiprocessing/\w+|concurrent/futures/\w+)\.py$")
_THREAD_WAIT = re.compile(r"/(threading|queue)\.py$")
# Pools and loaders hand work over through objects that do not lead to the thread or process that does it.
_POOL = re.compile(r"/(multiprocessing|concurrent/futures|asyncio|(torch/utils|monai)/data)/")
_LOCKS = (type(threading.Lock()), type(threading.RLock()), queue.SimpleQueue)
_MOST_HOPS, _MOST_REFERENTS, _MOST_OBJECTS = 3, 100, 2000


@dataclass(frozen=True)
class Waiting:
    """What the main thread waits for. Threads are given by their id in the kernel."""

    background: list[int] = field(default_factory=list)
    """The Python threads that it is not known to wait for."""
    may_be_polled: list[int] = field(default_factory=list)
    """Those of them that it may wait for in a loop of its own, as with `while thread.is_alive(): sleep(1)`."""
    may_await_process: list[int] = field(default_factory=list)
    """Of itself and the threads that it waits for, those that are not known to wait for another thread or a pool."""
    awaits_pool: bool = False
    """It waits for a loader or a pool, whose workers may be processes."""
    reporter: int | None = None
    """The thread that made this report."""


def what_main_awaits() -> Waiting:
    frames, main = sys._current_frames(), threading.main_thread()
    stacks = {thread: _stack(frames.get(thread.ident or 0)) for thread in threading.enumerate()}
    if not stacks.get(main):
        return Waiting()
    # A thread of compiled code, such as autograd's, is listed too once it has run Python. It is no background thread.
    others = [thread for thread, stack in stacks.items() if stack and _file(stack[-1]) == threading.__file__]
    others = [thread for thread in others if thread not in (main, threading.current_thread())]
    awaited, in_pool = [main], {thread for thread, stack in stacks.items() if any(map(_POOL.search, _files(stack)))}
    for waiter in awaited:  # It grows, since a helper may wait for helpers of its own.
        objects = _awaited_objects(stacks[waiter])
        if waiter is main and any(frame.f_code.co_name == "_shutdown" for frame in stacks[main][-1:]):
            objects += [thread for thread in others if not thread.daemon]  # Python waits for these at its exit.
        shared = {id(each) for each in objects if not isinstance(each, threading.Thread)}
        for thread in list(others):
            is_joined = any(thread is each for each in objects)
            if is_joined or {waiter, thread} <= in_pool or (shared and _can_reach(thread, stacks[thread], shared)):
                others.remove(thread)
                awaited.append(thread)

    innermost = stacks[main][0]
    is_idle = _is_in_endless_loop(innermost.f_code, innermost.f_lasti)
    unknown = [each for each in awaited if not (_is_in_known_wait(stacks[each]) or (each is main and is_idle))]
    polled = [thread for thread in others if not thread.daemon or _file(innermost) in _files(stacks[thread])]
    return Waiting(
        background=_ids([*others, threading.current_thread()]),
        may_be_polled=_ids(polled) if main in unknown else [],
        may_await_process=_ids(unknown),
        awaits_pool=not in_pool.isdisjoint(awaited),
        reporter=threading.get_native_id(),
    )


def _ids(threads: Iterable[threading.Thread]) -> list[int]:
    return [thread.native_id for thread in threads if thread.native_id]


def _stack(frame: FrameType | None) -> list[FrameType]:
    """The innermost frame comes first."""
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def _file(frame: FrameType) -> str:
    return frame.f_code.co_filename


def _files(stack: list[FrameType]) -> set[str]:
    return set(map(_file, stack))


def _is_in_known_wait(stack: list[FrameType]) -> bool:
    """Whether it waits for a thread, a loader or a pool."""
    innermost = _file(stack[0])
    is_in_pool = _STANDARD_WAIT.search(innermost) and any("/multiprocessing/" in file for file in _files(stack))
    return bool(is_in_pool or _THREAD_WAIT.search(innermost))


def _awaited_objects(stack: list[FrameType]) -> list[object]:
    """The thread, event, queue, future or lock at which this stack waits.

    Only the standard library's frames are asked for their locals. Before Python 3.13 that leaves a copy of them in the
    frame, which in a training loop would hold on to a batch.
    """
    if not _STANDARD_WAIT.search(_file(stack[0])):
        return [each for each in _named_globals(stack[0]) if issubclass(type(each), _LOCKS)]
    objects = []
    for frame in stack:
        if not _STANDARD_WAIT.search(_file(frame)):
            break
        objects.append(frame.f_locals.get("self"))
    return [each for each in objects if each is not None]


def _named_globals(frame: FrameType) -> list[object]:
    return [frame.f_globals.get(name) for name in frame.f_code.co_names]


def _can_reach(thread: threading.Thread, stack: list[FrameType], wanted: set[int]) -> bool:
    """Whether the thread's arguments, its closure, its `self` or the globals that it uses lead to a wanted object."""
    pending: list[tuple[object, int]] = [(thread, 0)]
    pending += [(each, 1) for frame in stack if _file(frame) != threading.__file__ for each in _named_globals(frame)]
    seen: set[int] = set()
    for current, hops in pending:  # It grows.
        if id(current) in wanted:
            return True
        kind = type(current)  # Unlike `isinstance`, this runs no code of the object.
        if id(current) in seen or hops >= _MOST_HOPS or issubclass(kind, type | ModuleType):
            continue
        seen.add(id(current))
        referents = gc.get_referents(current)
        if kind is FunctionType:  # only its closure and defaults, and not all its globals
            referents = [each for each in referents if type(each) is tuple]
        if len(referents) <= _MOST_REFERENTS and len(pending) < _MOST_OBJECTS:
            pending += [(each, hops + (kind.__module__ != "builtins")) for each in referents]
    return False


@lru_cache(maxsize=16)
def _is_in_endless_loop(code: CodeType, offset: int) -> bool:
    """Whether this instruction is in a loop that tests nothing and only sleeps, and so waits for nothing."""
    instructions = list(dis.get_instructions(code))
    jumps = [each for each in instructions if each.opcode in (*dis.hasjrel, *dis.hasjabs)]
    back = next((jump for jump in jumps if jump.argval <= offset <= jump.offset), None)
    if back is None or "_IF_" in back.opname:
        return False
    body = [each for each in instructions if back.argval <= each.offset < back.offset]
    names = {each.argval for each in body if each.opcode in dis.hasname}
    return names <= {"time", "sleep"} and not any(each in jumps for each in body)
