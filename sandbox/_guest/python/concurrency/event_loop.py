"""The asyncio event loop of snippets, which waits through the scheduler.

A loop runs in the task that calls `run_until_complete`, as Python's runs in a thread. So a plain
call in a coroutine holds up that loop, and the scheduler's other tasks keep running.
"""

import asyncio
import contextvars
import time
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container
from functools import partial
from typing import Any, NoReturn

from sandbox._guest.python.concurrency.async_generators import AsyncGenerators
from sandbox._guest.python.concurrency.awaitables import as_coroutine
from sandbox._guest.python.concurrency.executors import ThreadPoolExecutor, busy_executors
from sandbox._guest.python.concurrency.scheduler import (
    MOST_CANCELLATIONS,
    Cancelled,
    Deadlock,
    GreenletTask,
    Waiter,
    call_outside_event_loop,
    scheduler,
    warn,
)
from sandbox._guest.python.concurrency.stand_ins import AlsoReal
from sandbox._guest.python.language.library import Halted
from sandbox._guest.python.language.policy import Refusal

_FEWEST_THREADS = 32
_MODULES_WITH_TIMEOUTS = ("asyncio.tasks", "asyncio.timeouts")
_Context = contextvars.Context | None

used_loops: dict["EventLoop", None] = {}
"""The loops that may have something left when this run ends."""
_generators = AsyncGenerators()
_failed: deque[Any] = deque()
"""The futures with an error that nothing had looked at when they ended."""


class Repeatable:
    """Keeps what a future does from depending on its address, or on when it is collected."""

    is_watched = False
    """Whether anything has ever waited for it."""
    is_cleaning_up = False
    """Whether it closes a generator, and so is left to finish when the others are cancelled."""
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
        super().__init__(loop=loop or current_loop())


class Task(Repeatable, asyncio.Task[Any], metaclass=AlsoReal):
    _real = asyncio.Task

    def __init__(self, coro: Any, *, loop: Any = None, name: Any = None, **options: Any) -> None:
        coro, loop = as_coroutine(coro), loop or current_loop()
        name = f"Task-{hash(self)}" if name is None else name
        options = {key: value for key, value in options.items() if value is not None}
        super().__init__(coro, loop=loop, name=name, **options)
        loop.track(self)


class _TimerHandle(asyncio.TimerHandle):
    number: int


class EventLoop(asyncio.AbstractEventLoop):
    def __init__(self) -> None:
        self.unfinished: dict[Any, None] = {}
        """The tasks, and the results of `gather`, in the order of their creation."""
        self.timeouts: set[int] = set()
        """The numbers of the timers that `wait_for`, `timeout` and their like have set."""
        self._ready: deque[asyncio.Handle] = deque()
        self._runner: GreenletTask | None = None
        self._waiter: Waiter | None = None
        self._is_in_callback = False
        self._stops: list[object] = []
        self.reset()

    def reset(self) -> None:
        for leftovers in (self.timeouts, self._ready, self._stops):
            leftovers.clear()
        self._is_eager = self._has_warned = self._may_be_computing = False
        self._executor: Any = None
        self._exception_handler: Any = None

    def time(self) -> float:
        return time.monotonic()

    def call_soon(self, callback: Any, *args: Any, context: _Context = None) -> asyncio.Handle:  # type: ignore[override]
        handle = asyncio.Handle(callback, args, self, context)
        if self.timeouts and getattr(callback, "__self__", self) is asyncio.current_task(self):
            self._may_be_computing = True  # the task has called `sleep(0)`
        if scheduler.is_on_its_thread():
            self._add(handle)
        else:
            scheduler.call_from_thread(partial(self._add, handle))
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_later(self, delay: float, callback: Any, *args: Any, context: _Context = None) -> Any:  # type: ignore[override]
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: _Context = None) -> Any:  # type: ignore[override]
        self._use()
        handle = _TimerHandle(when, callback, args, self, context)
        handle.number = scheduler.timers.add(when, partial(self._on_timer, handle))
        if getattr(callback, "__module__", None) in _MODULES_WITH_TIMEOUTS:
            self.timeouts.add(handle.number)
        return handle

    def _timer_handle_cancelled(self, handle: _TimerHandle) -> None:
        scheduler.timers.cancel(handle.number)
        self.timeouts.discard(handle.number)

    def create_future(self) -> Future:
        return Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> Task:
        if self._is_eager and options.get("eager_start") is None:
            options["eager_start"] = asyncio._get_running_loop() is self
        return Task(coro, loop=self, **options)

    def as_future(self, value: Any) -> Any:
        return value if asyncio.isfuture(value) else self.create_task(value)

    def track(self, future: Any) -> None:
        self._use()
        self.unfinished[future] = None
        asyncio.Future.add_done_callback(future, self._untrack)

    def close_generator(self, generator: AsyncGenerator[Any, Any]) -> Task:
        task = self.create_task(generator.aclose())
        task.is_watched = task.is_cleaning_up = True
        return task

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        self._use()
        if executor is None and self._executor is None:
            workers = max(scheduler.channel.calls.at_once, _FEWEST_THREADS)
            self._executor = ThreadPoolExecutor(workers, "asyncio")
        future = asyncio.wrap_future((executor or self._executor).submit(func, *args), loop=self)
        asyncio.Future.add_done_callback(future, self._untrack)
        return future

    def set_default_executor(self, executor: Any) -> None:
        self._executor = executor

    def run_until_complete(self, future: Any) -> Any:
        if asyncio.isfuture(future):
            if future.get_loop() is not self and not future.done():
                return future.get_loop().run_until_complete(future)
        elif self.is_running():
            return run_in_idle_loop(future)
        else:
            future = self.create_task(as_coroutine(future, may_be_plain=True))
        try:
            self._run_until_done(future)
        except (Cancelled, Deadlock) as error:
            future.cancel()
            self._run_until_done(future)
            try:
                future.exception()
            except asyncio.CancelledError as cancellation:
                error.__traceback__ = cancellation.__traceback__  # it has the line that was stuck
            raise
        return future.result()

    def run_forever(self) -> None:
        call_outside_event_loop(partial(self._run_until, self._stops))
        self._stops.clear()

    def stop(self) -> None:
        self._stops.append(True)

    def is_running(self) -> bool:
        return self._runner is not None

    def is_closed(self) -> bool:
        return False

    def close(self) -> None:
        """Stay open, because later code uses this loop too."""

    async def shutdown_asyncgens(self) -> None:
        for generator in _generators.take_unfinished(self):
            await generator.aclose()

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        if self._executor in busy_executors:
            self._executor.on_idle.append((idle := asyncio.Event()).set)
            await idle.wait()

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

    def warn_of_forgotten_tasks(self, spared: Container[Any] = ()) -> None:
        """Tell of the tasks that are about to be cancelled although nothing waited for them."""
        if count := sum(
            not (each.done() or each.is_watched or (isinstance(each, Task) and each.cancelling()))
            for each in self.unfinished
            if each not in spared
        ):
            warn(f"{count} task(s) had not finished, and were cancelled. Await each task.")

    def cancel_tasks(self, spared: Container[Any] = ()) -> None:
        """Cancel the tasks, close the async generators, and run until they have cleaned up."""
        while left := [each for each in self.unfinished if each not in spared] or [
            self.close_generator(each) for each in _generators.take_unfinished(self)
        ]:
            for future in left:
                if not future.is_cleaning_up:
                    future.cancel()
            for future in left:
                if future in self.unfinished:
                    self._run_until_done(future)

    def finish_jobs(self) -> None:
        """Wait for the jobs of `to_thread`, which cancelling does not stop."""
        if self._executor in busy_executors:
            self.run_until_complete(self.shutdown_default_executor())

    def stop_tasks(self) -> None:
        """Unwind every coroutine at once, and run no more callbacks."""
        for generator in _generators.take_unfinished(self):
            self.close_generator(generator)
        while self.unfinished:
            future, _ = self.unfinished.popitem()
            if isinstance(future, Task) and not future.done():
                scheduler.resume(GreenletTask(partial(self._unwind, future.get_coro()), None))
            asyncio.Future.cancel(future)
        self._runner = None  # a task that would not stop may have been running this loop

    def _unwind(self, coroutine: Any) -> None:
        scheduler.current.is_cancelled = True
        asyncio._set_running_loop(self)
        try:
            for _ in range(MOST_CANCELLATIONS):
                coroutine.throw(Halted() if scheduler.channel.halted else Cancelled())
            scheduler.abandoned.append(coroutine)
        except BaseException:
            pass  # it has ended, and nothing is left that could receive its error
        asyncio._set_running_loop(None)

    def _use(self) -> None:
        if self not in used_loops:
            used_loops[self] = None
            scheduler.use()
            _generators.watch()

    def _untrack(self, future: Any) -> None:
        self.unfinished.pop(future, None)
        if future._log_traceback:
            # Most errors are looked at soon, and keeping those would keep their frames' variables.
            oldest = [_failed.popleft() for _ in range(min(len(_failed), 2))]
            _failed.extend(each for each in (*oldest, future) if each._log_traceback)

    def _add(self, handle: asyncio.Handle) -> None:
        self._use()
        self._ready.append(handle)
        if self._waiter:
            self._waiter.wake()

    def _on_timer(self, handle: _TimerHandle) -> None:
        if handle.number in self.timeouts and self._is_in_callback and not self._has_warned:
            self._has_warned = True
            warn(
                "a timeout could not interrupt a plain call or time.sleep(), which holds up every "
                "task. Write `await` before the call, or use `await asyncio.sleep()`."
            )
        self.timeouts.discard(handle.number)
        self._add(handle)

    def _run_until_done(self, future: Any) -> None:
        stops: list[object] = []
        future.add_done_callback(stops.append)
        call_outside_event_loop(partial(self._run_until, stops))

    def _run_until(self, stops: list[object]) -> None:
        """Run the callbacks in rounds, as Python's loop does, until `stops` is not empty."""
        if self._runner not in (None, scheduler.current):
            raise RuntimeError("This event loop is already running")
        before = self._runner, self._is_in_callback
        self._runner = scheduler.current
        asyncio._set_running_loop(self)
        try:
            while True:
                self._is_in_callback = False
                self._wait_for_callbacks(may_block=not stops)
                self._is_in_callback = True
                for _ in range(len(self._ready)):
                    if scheduler.is_ending:
                        raise Halted if scheduler.channel.halted else Cancelled
                    if self._ready and not (handle := self._ready.popleft()).cancelled():
                        handle._run()
                if stops:
                    return
        finally:
            asyncio._set_running_loop(None)
            self._runner, self._is_in_callback = before

    def _wait_for_callbacks(self, may_block: bool) -> None:
        if may_block and not self._ready:
            self._waiter = Waiter()
            scheduler.wait(self._waiter)
        else:
            # Each reading of the clock goes in the log, so few rounds are worth one.
            if self._may_be_computing:
                self._may_be_computing = False
                scheduler.timers.fire(self.time())
            scheduler.yield_to_others()


def current_loop() -> EventLoop:
    """Return the loop that is running, or else the current task's own."""
    if isinstance(running := asyncio._get_running_loop(), EventLoop):
        return running
    loop = scheduler.current.loop = scheduler.current.loop or EventLoop()  # type: ignore[abstract]
    return loop


def idle_loop() -> EventLoop:
    """Return the current task's own loop, or a new one if that is running."""
    loop = current_loop()
    return EventLoop() if loop.is_running() else loop  # type: ignore[abstract]


def run_in_idle_loop(main: Any) -> Any:
    """Do what `asyncio.run` does, but also inside a coroutine, whose own loop waits meanwhile."""
    loop = idle_loop()
    older = set(loop.unfinished)
    try:
        result = loop.run_until_complete(main)
        loop.warn_of_forgotten_tasks(older)
        return result
    finally:
        if not scheduler.is_ending:
            loop.cancel_tasks(older)
            loop.finish_jobs()
            loop.set_task_factory(None)
            if not loop.unfinished and loop is not scheduler.main.loop:
                used_loops.pop(loop, None)


def report_unseen_errors() -> None:
    for future in sorted(_failed, key=hash):
        if future._log_traceback and isinstance(future.exception(), Exception):
            message = "a task failed, and nothing awaited it"
            context = {"message": message, "exception": future.exception(), "future": future}
            future.get_loop().call_exception_handler(context)


def reset_loops() -> None:
    _generators.stop_watching()
    _failed.clear()
    while used_loops:
        used_loops.popitem()[0].reset()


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
