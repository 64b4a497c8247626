"""Finding and ordering an engine's handlers. Ignite has no public way to do either."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ignite.engine import Engine

from monai_ddp_ext.compat import ignite as ignite_compat

T = TypeVar("T")


def handlers_by_event(engine: Engine) -> dict[Any, list[Any]]:
    """The engine's own table. Each entry is a handler with its positional and keyword arguments."""
    ignite_compat.HANDLER_ORDER.require(engine)
    return engine._event_handlers


def attached(engines: Iterable[Engine], kind: type[T]) -> list[T]:
    """The objects of this kind that handle an event of these engines, each once, in the order of the engines."""
    found: dict[int, T] = {}
    for engine in engines:
        for entries in handlers_by_event(engine).values():
            for handler, _, _ in entries:
                # A filtered event such as EPOCH_COMPLETED(every=2) registers a wrapper around the handler.
                inner = getattr(handler, "__wrapped__", handler)
                owner = getattr(inner, "__self__", inner)
                if isinstance(owner, kind):
                    found[id(owner)] = owner
    return list(found.values())


def add_first(engine: Engine, event: Any, handler: Callable[..., Any], *args: Any) -> Any:
    """Like `add_event_handler`, but ahead of the handlers that the event already has."""
    handle = engine.add_event_handler(event, handler, *args)
    entries = handlers_by_event(engine)[event]
    entries.insert(0, entries.pop())
    return handle


def add_last(engine: Engine, event: Any, handler: Callable[..., Any]) -> None:
    """Like `add_event_handler`, but a handler that is there already moves to the end."""
    if engine.has_event_handler(handler, event):
        engine.remove_event_handler(handler, event)
    engine.add_event_handler(event, handler)
