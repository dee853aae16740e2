"""Runs the calls that a snippet has started side by side, and hands over their answers."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

import anyio
from anyio.abc import TaskGroup

from sandbox._host.base.concurrency import holding_a_slot
from sandbox._host.base.errors import violation
from sandbox._host.session.progress import OpenCall
from sandbox._wire.messages import Answer

_Work = Callable[[OpenCall], Awaitable[Answer | None]]
"""Makes a call. It gives no answer if the call is suspended."""


class CallsInFlight:
    """A call is in flight from its `Start` until its answer is handed over or it is cancelled.

    Those that are left are cancelled at the end of a `with` block.
    """

    def __init__(self, tasks: TaskGroup, at_once: int) -> None:
        self._tasks = tasks
        self._at_once = at_once
        self._calls: dict[int, OpenCall] = {}
        self._running: dict[int, anyio.CancelScope] = {}
        self._ended: deque[OpenCall] = deque()
        self._one_has_stopped: anyio.Event | None = None
        self._slots: threading.Semaphore | None = None
        """A cancelled call keeps its slot until it has really stopped."""

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def are_all_suspended(self) -> bool:
        return bool(self._calls) and not (self._running or self._ended)

    def start(self, call: OpenCall, work: _Work) -> None:
        """Begin a call, unless it has its answer. Its memory is given back when it is over."""
        self._calls[call.ticket] = call
        if call.answer:
            self._ended.append(call)
            return
        self._slots = self._slots or threading.Semaphore(self._at_once)
        scope = self._running[call.ticket] = anyio.CancelScope()
        self._tasks.start_soon(self._run, call, work, scope, self._slots)

    def cancel(self, ticket: int) -> OpenCall:
        if not (call := self._calls.pop(ticket, None)):
            raise violation("a message out of turn")
        if scope := self._running.pop(ticket, None):
            scope.cancel()
            return call
        if call.answer:
            self._ended.remove(call)
        call.memory.give_back()
        return call

    def cancel_all(self) -> None:
        for ticket in list(self._calls):
            self.cancel(ticket)

    def take_suspended(self) -> tuple[OpenCall, ...]:
        calls, self._calls = tuple(self._calls.values()), {}
        return calls

    async def next_ended(self, seconds: float | None) -> OpenCall | None:
        """Wait for the call that ends first, unless time is up or all the calls are suspended."""
        if not (self._calls if seconds is None else seconds >= 0):
            raise violation("a message out of turn")
        if not (self._ended or self.are_all_suspended):
            with anyio.move_on_after(seconds):
                while not (self._ended or self.are_all_suspended):
                    self._one_has_stopped = anyio.Event()
                    await self._one_has_stopped.wait()
        return self._calls.pop(self._ended.popleft().ticket) if self._ended else None

    async def _run(
        self, call: OpenCall, work: _Work, scope: anyio.CancelScope, slots: threading.Semaphore
    ) -> None:
        try:
            with scope:
                async with holding_a_slot(slots):
                    answer = await work(call)
                if self._running.pop(call.ticket, None):
                    if answer:
                        call.answer = answer
                        self._ended.append(call)
                    if self._one_has_stopped:
                        self._one_has_stopped.set()
        finally:
            if call.ticket in self._running or call.ticket not in self._calls:
                call.memory.give_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel_all()
