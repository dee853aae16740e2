"""Runs the calls that a snippet has started side by side, and hands over their answers."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Self

import anyio
from anyio.abc import TaskGroup
from msgspec import structs

from sandbox._host.frames import violation
from sandbox._host.memory import MemoryAccount
from sandbox._host.places import holding_a_place
from sandbox._wire.messages import Answer, Halt, TimeUp

_Work = Callable[[MemoryAccount], Awaitable[Answer]]


@dataclass(eq=False)
class _Call:
    number: int
    memory: MemoryAccount
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    answer: Answer | None = None


class CallsInFlight:
    """A call is in flight from its `Start` until its answer is handed over or it is cancelled.

    Those that are left are cancelled at the end of a `with` block.
    """

    def __init__(self, tasks: TaskGroup, at_once: int) -> None:
        self._tasks = tasks
        self._at_once = at_once
        self._started = 0
        self._calls: dict[int, _Call] = {}
        self._ended: deque[_Call] = deque()
        self._one_has_ended: anyio.Event | None = None
        self._places: threading.Semaphore | None = None
        """A cancelled call keeps its place until it has really stopped."""

    @property
    def has_been_used(self) -> bool:
        return self._started > 0

    def start(self, work: _Work, memory: MemoryAccount) -> None:
        """Begin a call. `memory` is given to `work`, and is given back when the call is over."""
        if len(self._calls) == self._at_once:
            memory.give_back()
            raise violation("more calls at once than it may")
        self._started += 1
        self._places = self._places or threading.Semaphore(self._at_once)
        call = self._calls[self._started] = _Call(self._started, memory)
        self._tasks.start_soon(self._run, call, work, self._places)

    def cancel(self, number: int) -> None:
        if not (call := self._calls.pop(number, None)):
            raise violation("a message out of turn")
        call.scope.cancel()
        if call.answer:
            self._ended.remove(call)
            call.memory.give_back()

    def cancel_all(self) -> None:
        for number in list(self._calls):
            self.cancel(number)

    async def next_answer(self, seconds: float | None, memory: MemoryAccount) -> Answer | TimeUp:
        """Wait for the call that ends first. What its answer takes is then counted in `memory`."""
        if not (self._calls if seconds is None else seconds >= 0):
            raise violation("a message out of turn")
        if not self._ended:
            self._one_has_ended = anyio.Event()
            with anyio.move_on_after(seconds):
                await self._one_has_ended.wait()
        if not self._ended:
            return TimeUp()
        call = self._calls.pop(self._ended.popleft().number)
        call.memory.move_to(memory)
        assert call.answer
        if isinstance(call.answer, Halt):
            return call.answer
        return structs.replace(call.answer, call=call.number)

    async def _run(self, call: _Call, work: _Work, places: threading.Semaphore) -> None:
        try:
            with call.scope:
                async with holding_a_place(places):
                    answer = await work(call.memory)
                if call.number in self._calls:
                    call.answer = answer
                    self._ended.append(call)
                    if self._one_has_ended:
                        self._one_has_ended.set()
        finally:
            if not call.answer:
                call.memory.give_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel_all()
