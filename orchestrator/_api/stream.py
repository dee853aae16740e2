"""`Stream`: the events of one call, for a reader who takes them at their own pace."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, Generic, ParamSpec, Self

import anyio.lowlevel

from orchestrator._core.runtime import Runtime
from orchestrator._core.tree.cancellation import STOPPED, Job, abort_all, shielded
from orchestrator._core.tree.listeners import NEXT_CALLS_LISTENER, EventBuffer, Listener
from orchestrator._model.prompts.feedback import with_cut_off_calls
from orchestrator._records.errors import ConfigError, OrchestratorError
from orchestrator._records.events import DeltasDiscarded, Event, TextDelta
from orchestrator._records.outcome import Cancel, Ok, ResultT
from orchestrator._records.trace import Node

P = ParamSpec("P")

_METHODS = (
    *("execute", "eval", "parallel", "pipeline"),
    *("call", "approve", "deny", "answer", "continue_turn"),
)


def stopped(trace: Node | None) -> Cancel:
    """Make the outcome of a call that was cancelled, and so gave none."""
    return Cancel(with_cut_off_calls(STOPPED, trace), trace=trace)


class Stream(Generic[ResultT]):
    """One call, with its events as they happen. `orc.stream` and `chat.stream` make one.

        async with Stream(chat.approve, request.id) as stream:
            async for event in stream:
                print(event.to_dict())
        print(stream.outcome)

    The call begins when the block is entered, and is cancelled if the block is left before its end.
    A stream from `chat.watch` only reads a call that has been made elsewhere.

    Args:
        method: A method of an `Orchestrator` or of a `Chat` that gives an outcome.
        *args: Its arguments.
        **kwargs: Its keywords.

    Raises:
        ConfigError: `method` is anything else.
    """

    def __init__(
        self,
        method: Callable[P, Awaitable[Ok[ResultT] | Cancel]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        runtime = getattr(getattr(method, "__self__", None), "_runtime", None)
        if not (isinstance(runtime, Runtime) and method.__name__ in _METHODS):
            raise ConfigError(
                "Stream takes a method and then its arguments, as in Stream(chat.approve, id). The "
                f"method must be one of {', '.join(_METHODS)}, and not {method!r}"
            )
        self._call = partial(method, *args, **kwargs)
        self._prepare(runtime)

    def _prepare(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._buffer = EventBuffer()
        self._taken: deque[Event] = deque()
        self._job: Job | None = None
        self._is_read = False
        """Whether the last events have been taken from the buffer."""
        self._outcome: Ok[ResultT] | Cancel | None = None
        self._error: BaseException | None = None
        self._has_raised = False

    @property
    def outcome(self) -> Ok[ResultT] | Cancel:
        """What the call gave. If the block was left early, that is the cancel `stopped`.

        Raises:
            OrchestratorError: The call has not ended, or it raised that error.
        """
        if self._error:
            raise self._error
        if self._outcome is None:
            raise OrchestratorError("there is no outcome yet: read the stream to its end first")
        return self._outcome

    async def text(self, discarded: str = "\n[That was discarded.]") -> AsyncIterator[str]:
        """Yield only the root agent's words, in pieces. An empty line separates its replies.

        An answer that is text, but that no model wrote as words, comes at the end in one piece.

        Args:
            discarded: What to yield when the last reply turns out not to count, as after a failed
                request. To take its words back instead, read the events.
        """
        latest: Node | None = None
        words: list[str] = []
        async for event in self:
            if isinstance(event, TextDelta) and event.depth == 0:
                if latest and not (event.node is latest and words):
                    words = []
                    yield "\n\n"
                latest = event.node
                words.append(event.text)
                yield event.text
            elif isinstance(event, DeltasDiscarded) and event.node is latest and words:
                words = []
                yield discarded
        answer = self.outcome.value if self.outcome.ok else None
        if isinstance(answer, str) and "".join(answer.split()) != "".join("".join(words).split()):
            yield f"\n\n{answer}" if latest else answer

    async def __aenter__(self) -> Self:
        if self._job:
            raise OrchestratorError("a stream makes its call only once: make a new one")
        await self._runtime.run(self._start, undo=lambda _: self._stop())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        await shielded(self._stop)
        if not kind:
            self._raise_error()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._job:
            raise OrchestratorError("a stream is read inside its `async with` block")
        await anyio.lowlevel.checkpoint()  # or a reader who catches up would hold the event loop
        while not (self._taken or self._is_read):
            if self._buffer.is_closed:  # its loop may have ended too
                self._take()
            else:
                await self._runtime.run(self._wait_and_take)
        if self._taken:
            return self._taken.popleft()
        self._raise_error()
        raise StopAsyncIteration

    def _raise_error(self) -> None:
        if self._error and not self._has_raised:
            self._has_raised = True
            raise self._error

    async def _stop(self) -> None:
        if self._job and not self._buffer.is_closed:
            await self._runtime.run(partial(abort_all, [self._job]))

    # The methods below run on the runtime's loop. The call is a task of the runtime, and not of the
    # block, so that an async generator can yield inside the block, as a web framework's does.

    async def _start(self) -> None:
        self._runtime.check_open()
        self._job = Job()
        self._runtime.spawn(partial(self._run, self._job))

    async def _run(self, job: Job) -> None:
        NEXT_CALLS_LISTENER.set(Listener(self._buffer.add, deltas=True))
        outcome: Ok[ResultT] | Cancel | None = None
        try:
            with job.running():
                outcome = await self._call()
        except Exception as error:
            self._error = error
        finally:
            self._outcome = stopped(self._buffer.root) if outcome is None else outcome
            self._buffer.close()

    async def _wait_and_take(self) -> None:
        await self._buffer.wait()
        self._take()

    def _take(self) -> None:
        self._is_read = self._buffer.is_closed
        self._taken += self._buffer.take()
