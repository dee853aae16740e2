"""Lets a coroutine make plain calls, which wait, without holding up the event loop."""

import asyncio
from collections.abc import Coroutine, Generator
from functools import partial
from typing import Any

from greenlet import getcurrent

from sandbox._guest.python.concurrency.scheduler import (
    MOST_CANCELLATIONS,
    Cancelled,
    GreenletTask,
    scheduler,
)
from sandbox._guest.python.language.library import Halted


class CoroutineDriver(Coroutine[Any, Any, Any]):
    """Runs each step of a coroutine, from one `await` to the next, as a task of the scheduler.

    If a step has to wait, asyncio is handed a future, just as if the coroutine had awaited it. So
    cancellation and timeouts reach a plain call too.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop):
        self.coroutine = coroutine
        self.instead_of_cancellation: BaseException | None = None
        self._loop = loop
        self._thread = scheduler.current.thread
        self._has_yielded = False
        self._step: GreenletTask | None = None
        self._woken: asyncio.Future[None] | None = None

    def send(self, value: Any) -> Any:
        if not self._has_yielded:
            self._has_yielded = True
            if scheduler.is_crowded:
                scheduler.waiting_for_room.append(self._wake)
                return self._future_to_wait_for()
        return self._advance(None)

    def throw(self, error: Any, *_: Any) -> Any:
        if self.instead_of_cancellation is not None:
            error, self.instead_of_cancellation = self.instead_of_cancellation, None
        return self._advance(error)

    def close(self) -> None:
        self.coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self.coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.coroutine, name)  # asyncio describes a task by its coroutine

    def stop(self) -> None:
        """Unwind the coroutine at once, outside the event loop."""
        if self._step:
            scheduler.stop(self._step)
        step = self._new_step(self._throw_until_it_ends)
        scheduler.resume(step)

    def _throw_until_it_ends(self) -> None:
        scheduler.current.is_cancelled = True
        for _ in range(MOST_CANCELLATIONS):
            try:
                self.coroutine.throw(Halted() if scheduler.channel.halted else Cancelled())
            except BaseException:
                return
        scheduler.abandoned.append(self.coroutine)

    def _advance(self, error: BaseException | None) -> Any:
        if step := self._step:
            step.interruption = error
        elif error is None:
            step = self._step = self._new_step(partial(self.coroutine.send, None))
        else:
            step = self._step = self._new_step(partial(self.coroutine.throw, error))
        try:
            scheduler.resume(step)
        finally:
            if step.is_done:
                self._step = None
        return step.result if step.is_done else self._future_to_wait_for()

    def _future_to_wait_for(self) -> asyncio.Future[None]:
        self._woken = self._loop.create_future()
        self._woken._asyncio_future_blocking = True
        return self._woken

    def _new_step(self, function: Any) -> GreenletTask:
        step = GreenletTask(function, getcurrent().gr_context)
        step.owner, step.thread = self, self._thread
        step.running_loop, step.on_wake = self._loop, self._wake
        return step

    def _wake(self) -> bool:
        if self._woken is None or self._woken.done():
            return False
        self._woken.set_result(None)
        return True
