"""The one asyncio event loop of a guest, whose callbacks are run by a task of the scheduler.

It makes progress whenever the snippet waits for anything. So `run_until_complete` only has to wait,
and works at any depth, and asyncio's locks and queues can be shared by all of a sandbox's code.
"""

import asyncio
import contextvars
import time
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, NoReturn

from sandbox._guest.python.concurrency.async_generators import AsyncGenerators
from sandbox._guest.python.concurrency.awaitables import as_coroutine
from sandbox._guest.python.concurrency.coroutine_driver import CoroutineDriver
from sandbox._guest.python.concurrency.executors import ThreadPoolExecutor
from sandbox._guest.python.concurrency.scheduler import (
    Cancelled,
    Deadlock,
    GreenletTask,
    Waiter,
    scheduler,
)
from sandbox._guest.python.concurrency.stand_ins import AlsoReal
from sandbox._guest.python.language.library import Halted
from sandbox._guest.python.language.policy import Refusal

current_run: contextvars.ContextVar[object] = contextvars.ContextVar("run", default=None)
"""Tells apart the calls of `asyncio.run`, each of which cancels the tasks that it leaves."""

_FEWEST_THREADS = 32
_Context = contextvars.Context | None


class Repeatable:
    """Keeps what a future does from depending on its address, or on when it is collected."""

    is_watched = False
    """Whether anything has ever waited for it."""
    is_cleaning_up = False
    """Whether it closes a generator, and so is left to finish when the others are cancelled."""
    run: object = None
    _serial = 0

    def __hash__(self) -> int:
        self._serial = self._serial or scheduler.next_serial()
        return self._serial

    def __del__(self) -> None:
        """Report nothing. The errors that nobody saw are reported when the snippet ends."""

    def add_done_callback(self, fn: Any, /, **options: Any) -> None:
        self.is_watched = True
        super().add_done_callback(fn, **options)  # type: ignore[misc]


class Future(Repeatable, asyncio.Future[Any], metaclass=AlsoReal):
    _real = asyncio.Future

    def __init__(self, *, loop: Any = None) -> None:
        super().__init__(loop=loop or asyncio._get_running_loop() or _the_loop)


class Task(Repeatable, asyncio.Task[Any], metaclass=AlsoReal):
    _real = asyncio.Task

    def __init__(self, coro: Any, *, loop: Any = None, name: Any = None, **options: Any) -> None:
        self.driver = CoroutineDriver(as_coroutine(coro), _the_loop)
        name = f"Task-{hash(self)}" if name is None else name
        options = {key: value for key, value in options.items() if value is not None}
        super().__init__(self.driver, loop=_the_loop, name=name, **options)
        _the_loop.track(self)

    def get_coro(self) -> Any:
        return self.driver.coroutine


class _TimerHandle(asyncio.TimerHandle):
    number: int


class EventLoop(asyncio.AbstractEventLoop):
    def __init__(self) -> None:
        self.unfinished: dict[Any, None] = {}
        """The tasks, and the results of `gather`, in the order of their creation."""
        self.generators = AsyncGenerators(self.close_generator)
        self._failed: list[Any] = []
        self._failures_kept = 0
        self._ready: deque[asyncio.Handle] = deque()
        self._is_draining = False
        self._executor: Any = None
        self._exception_handler: Any = None
        self._running_forever: list[Waiter] = []
        self._is_eager = False

    def time(self) -> float:
        return time.monotonic()

    def call_soon(self, callback: Any, *args: Any, context: _Context = None) -> asyncio.Handle:  # type: ignore[override]
        handle = asyncio.Handle(callback, args, self, context)
        if scheduler.is_on_its_thread():
            self._add(handle)
        else:
            scheduler.call_from_thread(partial(self._add, handle))
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_later(self, delay: float, callback: Any, *args: Any, context: _Context = None) -> Any:  # type: ignore[override]
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: _Context = None) -> Any:  # type: ignore[override]
        scheduler.use()
        handle = _TimerHandle(when, callback, args, self, context)
        handle.number = scheduler.timers.add(when, partial(self._add, handle))
        return handle

    def _timer_handle_cancelled(self, handle: _TimerHandle) -> None:
        scheduler.timers.cancel(handle.number)

    def create_future(self) -> Future:
        return Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> Task:
        if self._is_eager and options.get("eager_start") is None:
            options["eager_start"] = asyncio._get_running_loop() is self
        return Task(coro, **options)

    def as_future(self, value: Any) -> Any:
        return value if asyncio.isfuture(value) else self.create_task(value)

    def track(self, future: Any) -> None:
        future.run, self.unfinished[future] = current_run.get(), None
        asyncio.Future.add_done_callback(future, self._untrack)

    def close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        task = self.create_task(generator.aclose())
        task.is_watched = task.is_cleaning_up = True

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        if executor is None and self._executor is None:
            workers = max(scheduler.channel.calls.at_once, _FEWEST_THREADS)
            self._executor = ThreadPoolExecutor(workers, "asyncio")
            self._executor.is_awaited_at_end = False
        future = asyncio.wrap_future((executor or self._executor).submit(func, *args), loop=self)
        self.track(future)
        return future

    def set_default_executor(self, executor: Any) -> None:
        self._executor = executor

    def run_until_complete(self, future: Any) -> Any:
        future = self.as_future(future)
        try:
            try:
                self.wait_until_done(future)
            except Deadlock as deadlock:
                if not isinstance(future, Task):
                    raise
                # The error is raised in the coroutine, so that it names the line that is stuck.
                future.driver.instead_of_cancellation = deadlock.with_traceback(None)
                future.cancel()
                self.wait_until_done(future)
        except (Cancelled, asyncio.CancelledError):
            future.cancel()
            self.wait_until_done(future)
            raise
        return future.result()

    def wait_until_done(self, future: Any) -> None:
        if not future.done():
            waiter = Waiter()
            future.add_done_callback(waiter.wake)
            scheduler.wait(waiter)

    def run_forever(self) -> None:
        self._running_forever.append(waiter := Waiter())
        scheduler.wait(waiter)

    def stop(self) -> None:
        while self._running_forever:
            self._running_forever.pop().wake()

    def is_running(self) -> bool:
        return asyncio._get_running_loop() is self

    def is_closed(self) -> bool:
        return False

    def close(self) -> None:
        """Stay open, because later code uses this loop too."""

    async def shutdown_asyncgens(self) -> None:
        for generator in self.generators.take_unfinished():
            await generator.aclose()

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        pass

    def get_debug(self) -> bool:
        return False

    def set_debug(self, enabled: bool) -> None:
        pass

    def get_task_factory(self) -> Any:
        return vars(asyncio)["eager_task_factory"] if self._is_eager else None

    def set_task_factory(self, factory: Any) -> None:
        if factory not in (None, vars(asyncio).get("eager_task_factory")):
            raise Refusal("A task factory is not available. Call asyncio.create_task() directly.")
        self._is_eager = factory is not None

    def get_exception_handler(self) -> Any:
        return self._exception_handler

    def set_exception_handler(self, handler: Any) -> None:
        self._exception_handler = handler

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if isinstance(error := context.get("exception"), Cancelled | Halted | MemoryError):
            raise error
        if self._exception_handler:
            self._exception_handler(self, context)
        else:
            self.default_exception_handler(context)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        error = context.get("exception")
        cause = f": {traceback.format_exception_only(error)[-1].strip()}" if error else ""
        warn(f"{context.get('message')}{cause}")

    def report_unseen_errors(self) -> None:
        for future in self._failed:
            if future._log_traceback and isinstance(future.exception(), Exception):
                message = "a task failed, and nothing awaited it"
                context = {"message": message, "exception": future.exception(), "future": future}
                self.call_exception_handler(context)

    def stop_tasks(self) -> None:
        """Unwind every coroutine at once, and run no more callbacks."""
        for generator in self.generators.take_unfinished():
            self.close_generator(generator)
        while self.unfinished:
            future, _ = self.unfinished.popitem()
            if isinstance(future, Task) and not future.done():
                future.driver.stop()
            asyncio.Future.cancel(future)

    def reset(self) -> None:
        self.generators.stop_watching()
        for leftovers in (self._ready, self._failed, self._running_forever):
            leftovers.clear()
        self._is_draining = self._is_eager = False
        self._executor = self._exception_handler = None
        self._failures_kept = 0

    def _untrack(self, future: Any) -> None:
        self.unfinished.pop(future, None)
        if future._log_traceback:
            self._failed.append(future)
            if len(self._failed) > 2 * self._failures_kept + 100:
                self._failed = [each for each in self._failed if each._log_traceback]
                self._failures_kept = len(self._failed)

    def _add(self, handle: asyncio.Handle) -> None:
        self._ready.append(handle)
        self._drain_soon()

    def _drain_soon(self) -> None:
        if self._ready and not (self._is_draining or scheduler.is_stopping):
            self._is_draining = True
            self.generators.watch()
            task = GreenletTask(self._drain, None)
            task.running_loop = self
            scheduler.start_soon(task)

    def _drain(self) -> None:
        """Run the callbacks that are ready now. Those that they add wait for the other tasks."""
        try:
            for _ in range(len(self._ready)):
                if scheduler.channel.halted or scheduler.is_stopping:
                    return
                if not (handle := self._ready.popleft()).cancelled():
                    handle._run()
        finally:
            self._is_draining = False
            self._drain_soon()


def warn(message: str) -> None:
    scheduler.channel.print(f"Warning: {message}\n".encode(errors="replace"))


def _refusing(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise Refusal(f"The event loop's {name}() is not available. {reason}")

    return refuse


for _name in vars(asyncio.AbstractEventLoop).keys() - vars(EventLoop).keys():
    if _name.startswith("subprocess"):
        setattr(EventLoop, _name, _refusing(_name, "A snippet cannot start a process."))
    elif "signal" in _name:
        setattr(EventLoop, _name, _refusing(_name, "A snippet gets no signals."))
    elif not _name.startswith("_"):
        setattr(EventLoop, _name, _refusing(_name, "There is no network."))

loop = _the_loop = EventLoop()  # type: ignore[abstract]
