"""Finds the place in the user's own code at which an exception was raised."""

import functools
import sys
from collections.abc import Iterator
from pathlib import PurePath
from traceback import walk_tb
from types import FrameType
from typing import Any

_MAX_CAUSES = 10
_OURS = ("orchestrator", "sandbox")
_BETWEEN_US_AND_THE_USER = ("anyio", "pydantic", "pydantic_ai", "pydantic_graph", "opentelemetry")
"""The libraries through which this package calls the user's code."""


def origin_of(error: BaseException, *, or_installed: bool) -> dict[str, Any] | None:
    """Describe the innermost frame of the user's code in an exception or in its causes.

    That is a frame outside this package, the standard library and the installed packages. The
    user's program may itself be installed, so `or_installed` falls back on the package that this
    one called.
    """
    fallback = None
    for cause in _with_causes(error):
        frames = [each for each in walk_tb(cause.__traceback__) if not _is_plumbing(each[0])]
        if own := [each for each in frames if not _is_installed(each[0].f_code.co_filename)]:
            return _described(cause, *own[-1])
        if frames and or_installed and not fallback:
            called = _package_of(frames[0][0])
            fallback = _described(cause, *[f for f in frames if _package_of(f[0]) == called][-1])
    return fallback


def _with_causes(first: BaseException) -> Iterator[BaseException]:
    error: BaseException | None = first
    for _ in range(_MAX_CAUSES):  # causes can form a cycle
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _described(error: BaseException, frame: FrameType, line: int) -> dict[str, Any]:
    code = frame.f_code
    return {
        "type": type(error).__name__,
        "file": code.co_filename,
        "line": line,
        "function": code.co_name,
    }


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_plumbing(frame: FrameType) -> bool:
    package, file = _package_of(frame), frame.f_code.co_filename
    if package in _OURS or package in _BETWEEN_US_AND_THE_USER:
        return True
    if file.startswith(("<frozen ", "<string>")):  # generated code, unless it is `python -c`
        return package != "__main__"
    # A user's module can have the name of a standard one, so its place is checked too.
    return package in sys.stdlib_module_names and file.startswith(_standard_library())


@functools.cache
def _standard_library() -> str:
    return str(PurePath(functools.__file__).parent)


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
