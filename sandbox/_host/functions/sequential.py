"""`sequential`: keeps the calls to one tool from overlapping, anywhere in this process."""

import inspect
import threading
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from sandbox._host.base.concurrency import holding_a_slot, holds_a_slot_of
from sandbox._host.base.per_process import PerProcess
from sandbox._host.functions.marks import mark, without_marks

T = TypeVar("T")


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
    if isinstance(tool, partial):
        return _identity(tool.func)
    if inspect.ismethod(tool) or inspect.isbuiltin(tool):  # each access makes a new, equal one
        return id(tool.__self__), tool.__name__
    return id(tool)
