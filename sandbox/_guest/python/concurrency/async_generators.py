"""Closes the async generators that a snippet leaves unfinished, at moments that a replay repeats.

One whose last reference goes is closed soon after, as in Python. One that only the collector of
cycles finds, at a moment that nobody controls, waits with the rest for the end of `asyncio.run` or
of the snippet.
"""

import asyncio
import gc
import sys
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any

_Generator = AsyncGenerator[Any, Any]


class AsyncGenerators:
    def __init__(self) -> None:
        self._begun: dict[int, tuple[Any, Callable[[], _Generator | None]]] = {}
        """Each with its event loop, in the order of first use. The key only serves to find one."""
        self._is_collecting = False
        self._usual_hooks: Any = None

    def watch(self) -> None:
        if self._usual_hooks is None:
            self._usual_hooks = sys.get_asyncgen_hooks()
            sys.set_asyncgen_hooks(self._on_first_use, self._on_dropped)
            gc.callbacks.append(self._on_collection)

    def stop_watching(self) -> None:
        if self._usual_hooks is not None:
            sys.set_asyncgen_hooks(*self._usual_hooks)
            self._usual_hooks = None
            gc.callbacks[:] = [each for each in gc.callbacks if each != self._on_collection]
        self._begun.clear()

    def take_unfinished(self, loop: object) -> list[_Generator]:
        keys = [key for key, (its_loop, _) in self._begun.items() if its_loop is loop]
        generators: list[Any] = [self._begun.pop(key)[1]() for key in keys]
        return [each for each in generators if each and each.ag_frame and not each.ag_running]

    def _on_first_use(self, generator: _Generator) -> None:
        self._begun.pop(id(generator), None)
        if hasattr(loop := asyncio._get_running_loop(), "close_generator"):
            self._begun[id(generator)] = loop, weakref.ref(generator)

    def _on_dropped(self, generator: _Generator) -> None:
        if id(generator) not in self._begun:
            return
        loop, _ = self._begun[id(generator)]
        if self._is_collecting:
            self._begun[id(generator)] = loop, lambda: generator
        else:
            del self._begun[id(generator)]
            loop.close_generator(generator)

    def _on_collection(self, phase: str, _: object) -> None:
        self._is_collecting = phase == "start"
