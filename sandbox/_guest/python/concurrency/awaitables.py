"""What a snippet can await: besides coroutines and futures, a host's call or a plain value."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CoroutineType
from typing import Any, NoReturn

from sandbox._guest.python.concurrency.scheduler import (
    Cancelled,
    GreenletTask,
    own_context,
    scheduler,
)
from sandbox._guest.python.host.functions import Function, packed_call, value_of
from sandbox._guest.python.language.awaited_calls import WRAP_THE_CALL

_ITEMS_LOOKED_AT = 20

never_awaited: dict[int, str] = {}
"""Describes each of this run's deferred calls that nothing has taken yet."""


class DeferredCall:
    """A call to the host that is made when it is first awaited, with its arguments as they were."""

    def __init__(
        self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], line: int
    ) -> None:
        self._name = function.__name__
        self._packed = packed_call(function, args, kwargs)
        if not self._packed:
            args, kwargs = _copied((args, kwargs), {})
            self._call = partial(function, *args, **kwargs)
        self._future: asyncio.Future[Any] | None = None
        self._serial = scheduler.next_serial()
        self._description = never_awaited[self._serial] = f"{self._name}() on line {line}"

    def __await__(self) -> Generator[Any, None, Any]:
        self._mark_as_taken()
        if self._future is None:
            self._future = _CallFuture(self._packed or self._call)
        result = yield from self._future
        return value_of(result) if self._packed else result

    def _mark_as_taken(self) -> None:
        if never_awaited.get(self._serial) is self._description:
            del never_awaited[self._serial]

    close = _mark_as_taken  # a task group that refuses a coroutine closes it

    def __hash__(self) -> int:
        return self._serial

    def __repr__(self) -> str:
        return f"<call to {self._name}: await it to get its value>"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"this is a call to {self._name}, not its value, because the snippet that wrote it "
            "awaits it. Write `value = await call`, or `values = await asyncio.gather(*calls)`"
        )

    __bool__ = __eq__ = __lt__ = __gt__ = __len__ = __iter__ = __getitem__ = _refuse
    __add__ = __radd__ = __mul__ = __int__ = __float__ = __str__ = __format__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


class _CallFuture(asyncio.Future[Any]):
    """Makes a call. Cancelling it cancels the call on the host."""

    def __init__(self, call: tuple[str, bytes, bytes] | Callable[[], Any]) -> None:
        super().__init__()
        # A call with no adapter needs no greenlet, so that thousands of them take little memory.
        if isinstance(call, tuple):
            self._stop = partial(
                scheduler.cancel_call, scheduler.start_call(*call, self.set_result)
            )
        else:
            scheduler.raise_if_stopped()
            task = GreenletTask(partial(self._run, call), own_context())
            self._stop = partial(scheduler.cancel, task)
            scheduler.start_when_there_is_room(task)

    def cancel(self, msg: Any = None) -> bool:
        self._stop()
        return super().cancel(msg)

    def _run(self, call: Callable[[], Any]) -> None:
        with suppress(Cancelled, asyncio.InvalidStateError):
            try:
                result = call()
            except Exception as error:
                self.set_exception(error)
            else:
                self.set_result(result)


def awaitable(value: Any) -> Awaitable[Any]:
    """Return what `await value` waits for. A value that is already there gives itself."""
    if type(value) is CoroutineType or inspect.isawaitable(value):
        return value
    if isinstance(value, futures.Future):
        return asyncio.wrap_future(value)
    _check_is_a_result(value, may_be_plain=True)
    return _Ready(value)


def as_coroutine(value: Any, *, may_be_plain: bool = False) -> Coroutine[Any, Any, Any]:
    """With `may_be_plain`, take a value that is already there, as `await` does."""
    if isinstance(value, Coroutine):
        return value
    if isinstance(value, DeferredCall):
        value._mark_as_taken()
    elif not (inspect.isawaitable(value) or isinstance(value, futures.Future)):
        _check_is_a_result(value, may_be_plain)
    return _awaiting(value)


class _Ready:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __await__(self) -> Generator[Any, None, Any]:
        yield from ()
        return self._value


async def _awaiting(value: Any) -> Any:
    return await awaitable(value)


def _check_is_a_result(value: Any, may_be_plain: bool) -> None:
    """Refuse work that is not done, and work that is done where its timing matters."""
    if isinstance(value, Function | partial) or inspect.isroutine(value):
        name = getattr(value, "__name__", "function")
        raise TypeError(f"{name} is a function, which cannot be awaited. Call it: {name}(...)")
    if isinstance(value, AsyncIterator):
        raise TypeError("an async generator cannot be awaited. Write `async for item in ...`")
    items = value.values() if isinstance(value, dict) else value
    if isinstance(value, Iterator) or (
        isinstance(value, list | tuple | set | dict)
        and any(map(inspect.isawaitable, islice(items, _ITEMS_LOOKED_AT)))
    ):
        raise TypeError(
            f"a {type(value).__name__} cannot be awaited. To await each of its items, write "
            "`await asyncio.gather(*items)`, with the star"
        )
    if not may_be_plain or getattr(asyncio._get_running_loop(), "timeouts", None):
        raise TypeError(
            f"this {type(value).__name__} is a finished value, so it cannot be timed out, raced or "
            f"cancelled. If it came from a call, that call was made at once. {WRAP_THE_CALL}"
        )


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Copy the containers in a value, which the snippet may change before the call is made."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is list:
        items = copies[id(value)] = []
        items.extend([_copied(item, copies) for item in value])
        return items
    if type(value) is dict:
        entries = copies[id(value)] = {}
        entries.update({key: _copied(item, copies) for key, item in value.items()})
        return entries
    if type(value) is tuple:
        return tuple(_copied(item, copies) for item in value)
    return value.copy() if type(value) in (set, bytearray) else value
