"""Acting on a library as soon as the user's script imports it. Scripts set variables first, so we must not."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from monai_ddp_ext import patches


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return

    @contextmanager
    def act_after(module: ModuleType) -> Iterator[None]:
        yield
        action(module)

    around_import(name, act_after)


def around_import(name: str, context: Callable[[ModuleType], AbstractContextManager[None]]) -> None:
    patches.install("after_import", sys.meta_path.insert, 0, _Finder(name, context))


class _Finder:
    def __init__(self, name: str, context: Callable[[ModuleType], AbstractContextManager[None]]) -> None:
        self._name, self._context, self._is_searching = name, context, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                with self._context(module):
                    load(module)

            spec.loader.exec_module = load_and_act
        return spec
