"""Marks, such as `sequential`, say how a tool is to be called. They leave the tool unchanged."""

import functools
from collections.abc import Mapping
from types import MethodType
from typing import Any, TypeVar, cast

T = TypeVar("T")


class _Marked:
    """A tool with its marks. Your own code can still call it, or use it as a method."""

    def __init__(self, tool: Any, marks: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, tool, updated=())
        self._tool, self._marks = tool, marks

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tool(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "_Marked":
        bind = getattr(self._tool, "__get__", None)
        return _Marked(bind(instance, owner), self._marks) if bind else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._tool, name)

    def __repr__(self) -> str:
        return repr(self._tool)


def mark(tool: T, **marks: Any) -> T:
    """Return a stand-in for a tool, which has these marks beside any that the tool had.

    Args:
        tool: A function, or an object that holds functions.
        **marks: The names and values of the marks.
    """
    return cast(T, _Marked(without_marks(tool), {**marks_of(tool), **marks}))


def without_marks(tool: Any) -> Any:
    """Return the tool that `mark` was given.

    Args:
        tool: What `mark` returned. Anything else is returned as it is.
    """
    return tool._tool if isinstance(tool, _Marked) else tool


def marks_of(tool: object) -> Mapping[str, Any]:
    """Return a tool's marks, also if it has since been put in a `partial` or a decorator.

    Args:
        tool: Any object.
    """
    seen = set[int]()
    while tool is not None and id(tool) not in seen:
        seen.add(id(tool))
        if isinstance(tool, _Marked):
            return tool._marks
        if isinstance(tool, functools.partial):
            tool = tool.func
        elif isinstance(tool, MethodType):
            tool = tool.__func__
        else:
            tool = getattr(tool, "__dict__", {}).get("__wrapped__")
    return {}
