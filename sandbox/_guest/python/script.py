"""Gives each snippet what a script has: a file name, readable source and an orderly exit."""

import inspect
import io
import linecache
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from sandbox._wire import bounds

# This is above the usual 1,000, because the guest's own calls and the policy's walk of the syntax
# tree also count towards the limit.
_RECURSION_LIMIT = 2500
_USUAL_RECURSION_LIMIT = 1000
_FRAMES_BELOW_A_SNIPPET = 15
_GUEST_FOLDER = str(Path(__file__).parent.parent)
_SOURCE_KEPT = bounds.MB
_BYTES_PER_SNIPPET = 500
_BYTES_PER_LINE = 60

_set_recursion_limit = sys.setrecursionlimit


class MainModule:
    def __init__(self) -> None:
        # Snippets run in a real module, because dataclasses and typing look up a class's module.
        main = sys.modules["__main__"] = ModuleType("__main__")
        self.globals = vars(main)
        self._has_imported = False
        """Until a snippet imports something, it can use none of this, and so pays for none."""
        self._sources: deque[tuple[str, str]] = deque()
        self._source_size = 0
        self._at_exit: list[partial[object]] = []
        self._recursion_limit: int | None = None
        """The limit that a snippet has asked for. It applies only while snippets run."""
        # A warning takes one line, because whoever reads it has the source at hand.
        vars(warnings)["formatwarning"] = _format_warning
        _hide_the_guests_frames()
        _set_recursion_limit(_RECURSION_LIMIT)
        vars(sys).update(
            getrecursionlimit=lambda: self._recursion_limit or _USUAL_RECURSION_LIMIT,
            setrecursionlimit=self._limit_recursion,
        )

    def atexit_module(self) -> ModuleType:
        """Return an `atexit` whose functions run when the snippet that registered them ends."""

        def register(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            self._at_exit.append(partial(function, *args, **kwargs))
            return function

        def unregister(function: object) -> None:
            self._at_exit[:] = [call for call in self._at_exit if call.func != function]

        module = ModuleType("atexit")
        vars(module).update(register=register, unregister=unregister)
        return module

    def begin(self, filename: str, source: str) -> None:
        self.globals["__file__"] = filename
        self._keep_source(filename, source)
        if self._has_imported:
            publish_source(filename, source)
        self.resume()

    def resume(self) -> None:
        """Prepare to run a snippet's code, such as a function that an earlier one has defined."""
        if self._recursion_limit:
            self._limit_recursion(self._recursion_limit)

    def after_import(self) -> None:
        if not self._has_imported:
            self._has_imported = True
            for filename, source in self._sources:
                publish_source(filename, source)

    def end(self) -> None:
        """Do what Python does as a script exits, and leave none of the snippet's code running."""
        if not self._has_imported:
            return
        try:
            while self._at_exit:
                try:
                    self._at_exit.pop()()
                except Exception:
                    traceback.print_exc()
            for name in ("stdout", "stderr"):
                if (stream := getattr(sys, name, None)) is not getattr(sys, f"__{name}__"):
                    with suppress(Exception):
                        stream.flush()  # type: ignore[union-attr]
        finally:
            self._at_exit.clear()
            if sys.gettrace() or sys.getprofile():
                sys.settrace(None)
                sys.setprofile(None)
            if self._recursion_limit:
                _set_recursion_limit(_RECURSION_LIMIT)

    def _limit_recursion(self, limit: int) -> None:
        _set_recursion_limit(
            min(limit + _FRAMES_BELOW_A_SNIPPET, 2**31 - 1) if limit > 0 else limit
        )
        self._recursion_limit = limit

    def _keep_source(self, filename: str, source: str) -> None:
        while self._source_size > _SOURCE_KEPT:
            old_filename, old_source = self._sources.popleft()
            linecache.cache.pop(old_filename, None)
            self._source_size -= _size_as_lines(old_source)
        self._sources.append((filename, source))
        self._source_size += _size_as_lines(source)


def _size_as_lines(source: str) -> int:
    return len(source) + _BYTES_PER_SNIPPET + _BYTES_PER_LINE * source.count("\n")


def publish_source(filename: str, source: str) -> None:
    """Let `traceback`, `inspect` and `doctest` read a snippet's source."""
    lines = io.StringIO(source.removesuffix("\n") + "\n", newline=None).readlines()
    linecache.cache[filename] = (len(source), None, lines, filename)


def _hide_the_guests_frames() -> None:
    """Leave the code that runs a snippet, and our wrappers of built-ins, out of its stacks."""
    format_frame = traceback.StackSummary.format_frame_summary
    walk_stack, outer_frames = traceback.walk_stack, inspect.getouterframes

    def walk(f: FrameType | None) -> Iterator[tuple[FrameType, int]]:
        return (entry for entry in walk_stack(f or sys._getframe(1)) if _is_shown(entry[0]))

    def getouterframes(frame: FrameType, context: int = 1) -> list[inspect.FrameInfo]:
        return [entry for entry in outer_frames(frame, context) if _is_shown(entry.frame)]

    def format_if_shown(stack: Any, frame: traceback.FrameSummary, **options: Any) -> str | None:
        is_ours = frame.filename.startswith(_GUEST_FOLDER)
        return None if is_ours else format_frame(stack, frame, **options)

    traceback.StackSummary.format_frame_summary = format_if_shown  # type: ignore[assignment]
    vars(traceback)["walk_stack"], vars(inspect)["getouterframes"] = walk, getouterframes


def _is_shown(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_GUEST_FOLDER)


def _format_warning(
    message: object, category: type, filename: str, lineno: int, line: str | None = None
) -> str:
    return f"{filename}:{lineno}: {category.__name__}: {message}\n"
