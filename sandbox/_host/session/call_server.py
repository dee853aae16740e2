"""Answers the calls that a snippet makes to the host during one run."""

from collections.abc import Iterable
from hashlib import sha256
from typing import TypeGuard

import anyio
import anyio.lowlevel
from msgspec import Raw, structs

from sandbox._host.base.concurrency import task_group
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
from sandbox._host.process.inbox import Dropped, Received
from sandbox._host.session.calls_in_flight import CallsInFlight
from sandbox._host.session.progress import OpenCall, RunProgress, ShownImages
from sandbox._host.state.log_entries import Delivered, TimeRanOut, Unreplayable
from sandbox._host.state.logged_calls import finished_calls
from sandbox._host.state.session_log import SessionLog
from sandbox._host.values.frames import SMALL_FRAME
from sandbox._host.values.plain import pack, to_plain
from sandbox._wire import bounds
from sandbox._wire.messages import (
    BUILT_IN_CALLS,
    SHOW,
    Answer,
    Call,
    Cancel,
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
_REQUESTS = frozenset({Call, Start, Cancel, Wait})


def is_request(message: Received) -> TypeGuard[Request | Dropped]:
    return _kind_of(message) in _REQUESTS


def _kind_of(message: Received) -> type | None:
    return message.kind if type(message) is Dropped else type(message)


class CallServer:
    def __init__(
        self,
        handler: CallHandler,
        memory: MemoryAccount,
        dataframes: bool,
        log: SessionLog,
        progress: RunProgress,
    ) -> None:
        self._dataframes = dataframes
        self._log = log
        self.progress = progress
        self.halted = False
        """Whether the host has ended the snippet."""
        self.handler = handler
        self.memory = memory
        """Counts the message that has just arrived, which at the end is the snippet's value."""

    async def serve(self, process: GuestProcess, message: Received | None) -> Received | None:
        """Answer requests, starting with `message`, and return the first message left unanswered.

        The calls that are in flight by then are cancelled, and have ended when this returns.
        `None` stands for the point at which the run is suspended, both here and as the result.
        """
        finished = anyio.CancelScope()
        with MemoryAccount(self.memory) as kept:
            self._shown = ShownImages(kept, self.progress.images)
            async with task_group() as tasks:
                tasks.start_soon(self._watch, process, finished)
                with CallsInFlight(tasks, self.progress.at_once) as in_flight:
                    request = message or await self._resume(process, in_flight)
                    message = await self._serve_requests(process, request, in_flight)
                finished.cancel()
        return message

    async def make_without_a_guest(self, calls: Iterable[OpenCall]) -> list[OpenCall]:
        """Make the open calls of a snippet that cannot resume. Return those that are suspended."""
        suspended = []

        async def make(call: OpenCall) -> None:
            with call.memory:
                if await self._answer(call) is None:
                    suspended.append(call)

        async with task_group() as tasks:
            for call in calls:
                tasks.start_soon(make, call)
                await anyio.lowlevel.checkpoint()  # trio would otherwise begin them in any order
        return sorted(suspended, key=lambda call: call.number)

    async def _resume(self, process: GuestProcess, in_flight: CallsInFlight) -> Received | OpenCall:
        """Make the open calls again, and return what the guest is waiting for."""
        progress = self.progress
        # The call that ended the snippet comes first, because it had cancelled the others.
        if (ending := progress.ending) and ending.ticket:
            ending.answer = await self._answer(ending)
        request: Wait | OpenCall | None = progress.wait
        for call in progress.open:
            if call.ticket:
                in_flight.start(call, self._answer)
                await anyio.lowlevel.checkpoint()  # trio would otherwise begin them in any order
            else:
                request = call
        progress.open, progress.ending, progress.wait = (), None, None
        return request or await process.receive(self.memory)

    async def _serve_requests(
        self, process: GuestProcess, message: Received | OpenCall, in_flight: CallsInFlight
    ) -> Received | None:
        while isinstance(message, OpenCall) or is_request(message):
            with self.memory.move_to(MemoryAccount(self.memory)) as memory:
                if reply := await self._reply_to(process, message, memory, in_flight):
                    process.send(reply)
                elif self.progress.open:
                    return None
                if type(reply) is Halt:
                    in_flight.cancel_all()
                    with anyio.move_on_after(_SECONDS_TO_HALT):
                        return await process.receive(self.memory)
                    raise violation("a message out of turn")
                await process.flush()
            message = await process.receive(self.memory)
        return message

    async def _reply_to(
        self,
        process: GuestProcess,
        request: Request | Dropped | OpenCall,
        memory: MemoryAccount,
        in_flight: CallsInFlight,
    ) -> Answer | TimeUp | None:
        progress = self.progress
        if isinstance(request, Wait):
            return Halt() if self.halted else await self._wait(request, memory, in_flight)
        if isinstance(request, Cancel):
            self._log.cancelled(in_flight.cancel(request.call).number)
            return None
        if isinstance(request, OpenCall):
            call = request
            call.memory = call.memory.move_to(memory)
        elif _kind_of(request) is Start:
            if len(in_flight) == progress.at_once:
                raise violation("more calls at once than it may")
            call = self._accept(process, request, memory, is_started=True)
            call.memory = memory.move_to(MemoryAccount(self.memory))
            call.ticket = progress.started = progress.started + 1
            in_flight.start(call, self._answer)
            return None
        elif progress.started:
            raise violation("a message out of turn")
        else:
            call = self._accept(process, request, memory, is_started=False)
        if not (answer := call.answer or await self._answer(call)):
            call.memory, progress.open = memory.move_to(MemoryAccount(self.memory)), (call,)
        return answer

    async def _wait(
        self, request: Wait, memory: MemoryAccount, in_flight: CallsInFlight
    ) -> Answer | TimeUp | None:
        if call := await in_flight.next_ended(request.seconds):
            call.memory.move_to(memory)
        if self.halted:
            return Halt()
        if call:
            assert isinstance(call.answer, Return | Raise)
            self._log.note(Delivered(call.number))
            return structs.replace(call.answer, call=call.ticket)
        if in_flight.are_all_suspended:
            self.progress.open, self.progress.wait = in_flight.take_suspended(), request
            return None
        self._log.note(TimeRanOut())
        return TimeUp()

    def _accept(
        self,
        process: GuestProcess,
        request: Call | Dropped,
        memory: MemoryAccount,
        is_started: bool,
    ) -> OpenCall:
        """Give a call its number, and log it."""
        number = self.progress.calls = self.progress.calls + 1
        if isinstance(request, Dropped):
            self._log.invalidate("the host had no memory for one of its calls")
            return OpenCall(number, "", None, None, memory, answer=CallFailed(request.error).reply)
        name = request.name
        if name not in self.progress.interface.functions and name not in BUILT_IN_CALLS:
            raise violation("a call to a function that it was not given")
        call = OpenCall(number, name, request.args, request.kwargs, memory)
        # The message outlives this call, and must not keep the arguments in memory.
        request.args = request.kwargs = None
        arguments = process.take_arguments(request)
        if name == SHOW:  # a replay makes an image again, so the log only has to recognise it
            arguments = memoryview(sha256(arguments).digest())
        self._log.called(number, name, is_started, arguments, process.output_digest())
        return call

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
                value = await self.handler.call(
                    SnippetCall(name, call.args, call.kwargs, call.number, call.again)
                )
        except CallFailed as failure:
            answer = failure.reply
        except SuspendCall:
            call.again = True
            return None
        except EndSnippet:
            self.halted = True
            memory.move_to(self.memory)  # the handler may keep the arguments, so they still count
            self._log.answered(call.number, Halt())
            return Halt()
        call.args = call.kwargs = None
        memory.give_back()
        if answer is None:
            if type(value) in SCALARS:
                answer = _reply(value, name, memory, self._dataframes)
            else:
                answer = await in_slices(_reply, value, name, memory, self._dataframes)
            del value
        self._log.answered(call.number, answer)
        if is_for_handler:
            await self.handler.on_answered(call.number)
        return answer

    async def _built_in(self, call: OpenCall) -> object:
        if call.name == SHOW:
            await in_slices(self._shown.show, call.args, call.kwargs)
            return None
        try:
            calls = await finished_calls(self._log.previous_events(), call.memory, self._dataframes)
        except (Unreplayable, MemoryRefused) as problem:
            message = f"the previous snippet's calls were not kept: {problem}"
            raise CallFailed(RuntimeError(message)) from None
        return await self.handler.last_calls(calls)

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
        if call.name not in self.handler.interface.functions:  # the run began with other functions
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
                self.handler.on_kill()


def _reply(value: object, name: str, memory: MemoryAccount, dataframes: bool) -> Return | Raise:
    name = name.strip("<>")
    try:
        packed = pack(to_plain(value, dataframes=dataframes))
        if len(packed) >= SMALL_FRAME:
            pause()  # freeing the copy may have taken a while, and so may freeing the value
            memory.take(len(packed))
        return Return(Raw(packed))
    except MemoryRefused as error:
        return CallFailed(MemoryRefused(f"{error} The call to {name} was made.")).reply
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        return CallFailed(kind(f"the result of {name} cannot enter the sandbox: {error}")).reply
