"""Runs code when a module is imported, whether by a snippet or by another package."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class _Hook(NamedTuple):
    adapt: Callable[[Any], None]
    loading: Callable[[], AbstractContextManager[object]]


class ImportHooks:
    def __init__(self) -> None:
        self._waiting: dict[str, _Hook] = {}

    def add(
        self,
        name: str,
        adapt: Callable[[Any], None],
        loading: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Call `adapt` with a module once it is loaded. `loading` surrounds a later import."""
        if name in sys.modules:
            return adapt(sys.modules[name])
        self._waiting[name] = _Hook(adapt, loading)
        return None

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (hook := self._waiting.pop(name, None)):
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._waiting[name] = hook  # the caller may only look, or the import may fail
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            with hook.loading():
                execute(module)
                hook.adapt(module)

        vars(loader)["exec_module"] = exec_module
        return spec
