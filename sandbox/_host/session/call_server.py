"""Answers the calls that a snippet makes to the host during one run."""

import threading
from hashlib import sha256

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from msgspec import Raw, structs

from sandbox._host.base.concurrency import holding_a_slot, task_group
from sandbox._host.base.errors import GuestLost, violation
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import (
    CallFailed,
    CallHandler,
    EndSnippet,
    SnippetCall,
    SuspendCall,
)
from sandbox._host.process.guest_process import DIED, GuestProcess
from sandbox._host.process.inbox import Dropped, Received, is_request
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import OpenCall, RunProgress
from sandbox._host.state.log_entries import Delivered, TimeRanOut, Unreplayable
from sandbox._host.state.logged_calls import finished_calls
from sandbox._host.values.frames import SMALL_FRAME
from sandbox._host.values.plain import pack_copy
from sandbox._wire import bounds
from sandbox._wire.messages import (
    BUILT_IN_CALLS,
    SHOW,
    Answer,
    CancelStarted,
    Halt,
    Raise,
    Request,
    Return,
    Start,
    TimeUp,
    Wait,
)
from sandbox._wire.pacing import pause
from sandbox._wire.values import SCALARS

_SECONDS_TO_HALT = 1
_WATCH_INTERVAL = 0.25


class CallServer:
    """The run's own task makes a call that the snippet is blocked on. Each other gets a task."""

    _tasks: TaskGroup
    _memory_for_images: MemoryAccount
    _slots: threading.Semaphore | None = None
    """A cancelled call keeps its slot until it has really stopped."""
    _one_has_stopped: anyio.Event | None = None

    def __init__(
        self,
        guest: SessionGuest,
        handler: CallHandler,
        progress: RunProgress,
        memory: MemoryAccount,
    ) -> None:
        self._log, self._dataframes = guest.log, guest.config.dataframes
        self._handler = handler
        self._progress = progress
        self._memory = memory
        """Counts the message that has just arrived, which at the end is the snippet's value."""
        self._running: dict[OpenCall, anyio.CancelScope] = {}
        self.halted = False
        """Whether the host has ended the snippet."""

    async def serve(self, process: GuestProcess, message: Received | None) -> Received | None:
        """Answer requests, starting with `message`, and return the first message left unanswered.

        The calls that are in flight by then are cancelled, and have ended when this returns.
        `None` stands for the point at which the run is suspended, both here and as the result.
        """
        if message and not is_request(message):
            return message
        finished = anyio.CancelScope()
        with MemoryAccount(self._memory) as self._memory_for_images:
            async with task_group() as self._tasks:
                self._tasks.start_soon(self._watch, process, finished)
                if message is None:
                    await self._make_again()
                message = await self._serve_requests(process, message)
                self._cancel_running()
                finished.cancel()
        if message:
            self._progress.release()
        return message

    async def make_without_a_guest(self) -> None:
        """Make the open calls of a snippet that cannot resume. The suspended ones stay open."""
        async with task_group() as self._tasks:
            await self._make_again()
            while self._progress.open and (call := await self._next_answered(None)):
                self._progress.close(call).give_back()

    async def _make_again(self) -> None:
        progress = self._progress
        # The call that ended the snippet comes first, because it had cancelled the others.
        if (ending := progress.ending) and ending.ticket:
            progress.set_answer(ending, await self._answer(ending))
        progress.ending = None
        for call in progress.open.values():
            if call.ticket and not call.answer:
                self._start(call)
                await anyio.lowlevel.checkpoint()  # trio would otherwise begin them in any order

    async def _serve_requests(
        self, process: GuestProcess, message: Received | None
    ) -> Received | None:
        progress = self._progress
        while message is None or is_request(message):
            if message:
                self._accept(process, message)
            if progress.blocking or progress.wait:
                with MemoryAccount(self._memory) as memory:
                    if not (reply := await self._reply(memory)):
                        return None
                    process.send(reply)
                    if type(reply) is Halt:
                        self._cancel_running()
                        with anyio.move_on_after(_SECONDS_TO_HALT):
                            return await process.receive(self._memory)
                        raise violation("a message out of turn")
                    await process.flush()
            message = await process.receive(self._memory)
        return message

    def _accept(self, process: GuestProcess, request: Request | Dropped) -> None:
        """Log a request, and start or cancel the call that it names."""
        progress = self._progress
        if isinstance(request, Wait):
            self._memory.give_back()
            progress.wait = request
        elif isinstance(request, CancelStarted):
            self._memory.give_back()
            self._cancel(progress.with_ticket(request.call))
        elif isinstance(request, Dropped):
            call = progress.begin(request.kind is Start, self._memory)
            self._log.invalidate("the host had no memory for one of its calls")
            progress.set_answer(call, CallFailed(request.error).reply)
        else:
            call, name = progress.begin(type(request) is Start, self._memory), request.name
            if name not in progress.interface.functions and name not in BUILT_IN_CALLS:
                raise violation("a call to a function that it was not given")
            call.name, call.args, call.kwargs = name, request.args, request.kwargs
            # The message outlives this call, and must not keep the arguments in memory.
            request.args = request.kwargs = None
            arguments = process.take_arguments(request)
            if name == SHOW:  # a replay makes an image again, so the log only has to recognise it
                arguments = memoryview(sha256(arguments).digest())
            printed = process.output.digest()
            self._log.called(call.number, name, bool(call.ticket), arguments, printed)
            if call.ticket:
                self._start(call)

    async def _reply(self, memory: MemoryAccount) -> Answer | TimeUp | None:
        """Return what the guest is blocked on, counted in `memory`, unless the run is suspended."""
        progress = self._progress
        if call := progress.blocking:
            if answer := call.answer or await self._answer(call):
                progress.close(call).move_to(memory)
            return answer
        assert progress.wait
        if not self.halted:
            call = await self._next_answered(progress.wait.seconds)
        if self.halted:
            return Halt()
        if self._are_all_suspended:
            return None
        progress.wait = None
        if not call:
            self._log.note(TimeRanOut())
            return TimeUp()
        assert isinstance(call.answer, Return | Raise)
        progress.close(call).move_to(memory)
        self._log.note(Delivered(call.number))
        return structs.replace(call.answer, call=call.ticket)

    @property
    def _are_all_suspended(self) -> bool:
        return bool(self._progress.open) and not (self._running or self._progress.answered)

    async def _next_answered(self, seconds: float | None) -> OpenCall | None:
        """Wait for the call that ends first, unless time is up or all the calls are suspended."""
        if not (self._progress.open if seconds is None else seconds >= 0):
            raise violation("a message out of turn")
        answered = self._progress.answered
        if not answered:
            with anyio.move_on_after(seconds):
                while not (answered or self._are_all_suspended):
                    self._one_has_stopped = anyio.Event()
                    await self._one_has_stopped.wait()
        return answered[0] if answered else None

    def _start(self, call: OpenCall) -> None:
        self._slots = self._slots or threading.Semaphore(self._progress.at_once)
        scope = self._running[call] = anyio.CancelScope()
        self._tasks.start_soon(self._run, call, scope, self._slots)

    async def _run(
        self, call: OpenCall, scope: anyio.CancelScope, slots: threading.Semaphore
    ) -> None:
        try:
            with scope:
                async with holding_a_slot(slots):
                    answer = await self._answer(call)
                self._running.pop(call, None)
                self._progress.set_answer(call, answer)
                if self._one_has_stopped:
                    self._one_has_stopped.set()
        finally:
            if call.number not in self._progress.open:
                call.memory.give_back()

    def _cancel(self, call: OpenCall) -> None:
        self._log.cancelled(call.number)
        memory = self._progress.close(call)
        if scope := self._running.pop(call, None):
            scope.cancel()  # its task holds the arguments until it has stopped
        else:
            memory.give_back()

    def _cancel_running(self) -> None:
        for scope in self._running.values():
            scope.cancel()

    async def _answer(self, call: OpenCall) -> Answer | None:
        """Make a call, and log its answer. There is none if the handler suspends the call."""
        if self.halted:
            return Halt()
        name, memory, is_for_handler = call.name, call.memory, False
        answer: Answer | None = None
        try:
            if name in BUILT_IN_CALLS:
                value = await self._built_in(call)
            else:
                self._check(call)
                is_for_handler = True
                value = await self._handler.call(
                    SnippetCall(name, call.args, call.kwargs, call.number, call.again)
                )
        except CallFailed as failure:
            answer = failure.reply
        except SuspendCall:
            call.again = True
            return None
        except EndSnippet:
            self.halted = True
            memory.move_to(self._memory)  # the handler may keep the arguments, so they still count
            self._log.answered(call.number, Halt())
            return Halt()
        call.args = call.kwargs = None
        memory.give_back()
        if answer is None:
            if type(value) in SCALARS:
                answer = _encoded(value, name, memory, self._dataframes)
            else:
                answer = await in_slices(_encoded, value, name, memory, self._dataframes)
            del value
        self._log.answered(call.number, answer)
        if is_for_handler:
            await self._handler.on_answered(call.number)
        return answer

    async def _built_in(self, call: OpenCall) -> object:
        if call.name == SHOW:
            await in_slices(self._progress.show, call, self._memory_for_images)
            return None
        try:
            calls = await finished_calls(self._log.previous_events(), call.memory, self._dataframes)
        except (Unreplayable, MemoryRefused) as problem:
            message = f"the previous snippet's calls were not kept: {problem}"
            raise CallFailed(RuntimeError(message)) from None
        return await self._handler.last_calls(calls)

    def _check(self, call: OpenCall) -> None:
        args, kwargs = call.args, call.kwargs
        if not (isinstance(args, list) and isinstance(kwargs, dict)):
            raise violation("a malformed call")
        if len(args) + len(kwargs) > bounds.ARGUMENTS:
            raise CallFailed(
                TypeError(f"a call may have {bounds.ARGUMENTS:,} arguments: pass a list")
            )
        if kwargs and not all(isinstance(key, str) for key in kwargs):
            raise violation("a malformed call")
        if call.name not in self._handler.interface.functions:  # the run began with other functions
            raise CallFailed(NameError(f"the function {call.name} is no longer provided"))

    async def _watch(self, process: GuestProcess, finished: anyio.CancelScope) -> None:
        """Kill the guest and tell the handler if the guest dies or the run is cancelled.

        This is a separate task because the run's own task may be busy in a host function.
        """
        try:
            with finished:
                # This polls, because only one task at a time may wait on the socket.
                while True:
                    await anyio.sleep(_WATCH_INTERVAL)
                    if process.gone:
                        raise GuestLost(DIED)
        finally:
            if not finished.cancel_called:
                process.kill()
                self._handler.on_kill()


def _encoded(value: object, name: str, memory: MemoryAccount, dataframes: bool) -> Return | Raise:
    name = name.strip("<>")
    try:
        packed = pack_copy(value, dataframes)
        if len(packed) >= SMALL_FRAME:
            pause()  # freeing the copy may have taken a while, and so may freeing the value
            memory.take(len(packed))
        return Return(Raw(packed))
    except MemoryRefused as error:
        return CallFailed(MemoryRefused(f"{error} The call to {name} was made.")).reply
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        return CallFailed(kind(f"the result of {name} cannot enter the sandbox: {error}")).reply
