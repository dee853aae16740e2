"""Answers the calls that a snippet makes to the host during one run."""

from functools import partial
from typing import TypeGuard

import anyio
from msgspec import Raw

from sandbox._host.arguments import MAX_ARGUMENTS
from sandbox._host.calls import CallFailed, CallHandler, EndSnippet
from sandbox._host.calls_in_flight import CallsInFlight
from sandbox._host.concurrency import task_group
from sandbox._host.frames import SMALL_FRAME, GuestLost, violation
from sandbox._host.images import Image, ShownImages
from sandbox._host.inbox import Dropped, Received
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._host.plain import pack, to_plain
from sandbox._host.process import DIED, GuestProcess
from sandbox._host.slices import in_slices
from sandbox._wire.messages import (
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
        self, handler: CallHandler, memory: MemoryAccount, dataframes: bool, at_once: int
    ) -> None:
        self._dataframes = dataframes
        self._at_once = at_once
        self.halted = False
        """Whether the host has ended the snippet."""
        self.handler = handler
        self.memory = memory
        """Counts the message that has just arrived, which at the end is the snippet's value."""
        self.images: list[Image] = []
        """The images that the snippet has shown."""

    async def serve(self, process: GuestProcess, message: Received) -> Received:
        """Answer requests, starting with `message`, and return the first message left unanswered.

        The calls that are in flight by then are cancelled, and have ended when this returns.
        """
        finished = anyio.CancelScope()
        with MemoryAccount(self.memory) as kept:
            self._shown = ShownImages(kept, self.images)
            async with task_group() as tasks:
                tasks.start_soon(self._watch, process, finished)
                with CallsInFlight(tasks, self._at_once) as in_flight:
                    message = await self._serve_requests(process, message, in_flight)
                finished.cancel()
        return message

    async def _serve_requests(
        self, process: GuestProcess, message: Received, in_flight: CallsInFlight
    ) -> Received:
        while is_request(message):
            with self.memory.move_to(MemoryAccount(self.memory)) as memory:
                if reply := await self._reply_to(message, memory, in_flight):
                    process.send(reply)
                if type(reply) is Halt:
                    in_flight.cancel_all()
                    with anyio.move_on_after(_SECONDS_TO_HALT):
                        message = await process.receive(self.memory)
                    break
                await process.flush()
            message = await process.receive(self.memory)
        return message

    async def _reply_to(
        self, request: Request | Dropped, memory: MemoryAccount, in_flight: CallsInFlight
    ) -> Answer | TimeUp | None:
        if isinstance(request, Wait):
            reply = await in_flight.next_answer(request.seconds, memory)
            return Halt() if self.halted else reply
        if isinstance(request, Cancel):
            in_flight.cancel(request.call)
        elif _kind_of(request) is Start:
            in_flight.start(
                partial(self._answer, request), memory.move_to(MemoryAccount(self.memory))
            )
        elif in_flight.has_been_used:
            raise violation("a message out of turn")
        else:
            return await self._answer(request, memory)
        return None

    async def _answer(self, call: Call | Dropped, memory: MemoryAccount) -> Answer:
        """Make a call. `memory` counts its arguments at first, and its answer afterwards."""
        if self.halted:
            return Halt()
        if isinstance(call, Dropped):
            return CallFailed(call.error).reply
        # The message outlives this call, and must not keep the arguments in memory.
        args, kwargs, call.args, call.kwargs = call.args, call.kwargs, None, None
        try:
            if call.name == SHOW:
                await in_slices(self._shown.show, args, kwargs)
                value = None
            else:
                self._check(call.name, args, kwargs)
                value = await self.handler.call(call.name, args, kwargs)
        except CallFailed as failure:
            return failure.reply
        except EndSnippet:
            self.halted = True
            memory.move_to(self.memory)  # the handler may keep the arguments, so they still count
            return Halt()
        del args, kwargs
        memory.give_back()
        if type(value) in SCALARS:
            return _reply(value, call.name, memory, self._dataframes)
        return await in_slices(_reply, value, call.name, memory, self._dataframes)

    def _check(self, name: str, args: object, kwargs: object) -> None:
        if name not in self.handler.interface.functions:
            raise violation("a call to a function that it was not given")
        if not (isinstance(args, list) and isinstance(kwargs, dict)):
            raise violation("a malformed call")
        if len(args) + len(kwargs) > MAX_ARGUMENTS:
            raise CallFailed(TypeError(f"a call may have {MAX_ARGUMENTS:,} arguments: pass a list"))
        if kwargs and not all(isinstance(key, str) for key in kwargs):
            raise violation("a malformed call")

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
    try:
        packed = pack(to_plain(value, dataframes=dataframes))
        if len(packed) >= SMALL_FRAME:
            memory.take(len(packed))
        return Return(Raw(packed))
    except MemoryRefused as error:
        return CallFailed(MemoryRefused(f"{error} The call to {name} was made.")).reply
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        return CallFailed(kind(f"the result of {name} cannot enter the sandbox: {error}")).reply
