"""Marks, such as `sequential`, say how a tool is to be called. They leave the tool unchanged."""

import functools
import inspect
import threading
from collections.abc import AsyncIterator, Hashable, Mapping
from contextlib import asynccontextmanager
from types import MethodType
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from sandbox._host.base.per_process import PerProcess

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


def sequential(tool: T) -> T:
    """Mark a tool as one that must not overlap itself. Its calls then wait in a queue.

        tools = [lookup, sequential(write_ledger)]

    That holds among all the snippets of this process, on every event loop. It can be a decorator.

    Args:
        tool: A function or a method. In an agent's `tools` it can also be an object or an
            `MCPTools`, none of whose functions then overlaps another.

    Returns:
        The marked tool. Your own code can still call it, and does not wait when it does.
    """
    return mark(tool, sequential=True)


class _Locks:
    """Every table holds its entries only while a call, or a thread that one left, uses them."""

    def __init__(self) -> None:
        self.guard = threading.Lock()
        self.slots: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self.queues: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()
        """Has the calls of one event loop go in order, so that only the first of them polls."""


_locks = PerProcess(_Locks)


@asynccontextmanager
async def one_at_a_time(tool: object) -> AsyncIterator[None]:
    """Wait until no other call to a tool is under way, and keep others waiting during the block.

    Args:
        tool: The function or object that was marked with `sequential`.

    Raises:
        RuntimeError: The current task is already inside a call to this tool.
    """
    # This brings asyncio, which a program's first sandbox imports while its fork server loads.
    from sandbox._host.base.concurrency import holding_a_slot, holds_a_slot_of

    locks, key = _locks.get(), _identity(tool)
    loop = anyio.lowlevel.current_token().native_token
    with locks.guard:
        slot = locks.slots.setdefault(key, threading.Semaphore())
        queue = locks.queues.setdefault((key, loop), anyio.Lock())
    if holds_a_slot_of(slot):
        raise RuntimeError("a sequential tool cannot be called from inside itself")
    async with queue, holding_a_slot(slot):
        yield


def _identity(tool: Any) -> Hashable:
    tool = without_marks(tool)
    if isinstance(tool, functools.partial):
        return _identity(tool.func)
    if inspect.ismethod(tool) or inspect.isbuiltin(tool):  # each access makes a new, equal one
        return id(tool.__self__), tool.__name__
    return id(tool)
