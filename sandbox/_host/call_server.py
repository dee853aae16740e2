"""Answers the calls that a snippet makes to the host during one run."""

from typing import TypeGuard

import anyio
from msgspec import Raw

from sandbox._host.arguments import MAX_ARGUMENTS
from sandbox._host.calls import CallFailed, CallHandler, EndSnippet
from sandbox._host.concurrency import task_group
from sandbox._host.frames import SMALL_FRAME, GuestLost, violation
from sandbox._host.images import Image, ShownImages
from sandbox._host.inbox import Dropped, Received
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._host.plain import pack, to_plain
from sandbox._host.process import DIED, GuestProcess
from sandbox._host.slices import in_slices
from sandbox._wire.messages import SHOW, Call, Halt, Message, Raise, Return
from sandbox._wire.values import SCALARS

_SECONDS_TO_HALT = 1
_WATCH_INTERVAL = 0.25


def is_call(message: Received) -> TypeGuard[Call | Dropped]:
    return isinstance(message, Call) or (isinstance(message, Dropped) and message.kind is Call)


class CallServer:
    def __init__(self, handler: CallHandler, memory: MemoryAccount, dataframes: bool) -> None:
        self._dataframes = dataframes
        self.halted = False
        """Whether the host has ended the snippet."""
        self.handler = handler
        self.memory = memory
        """Counts the call that is being answered, and at the end the snippet's value."""
        self.images: list[Image] = []
        """The images that the snippet has shown."""

    async def serve(self, process: GuestProcess, message: Received) -> Received:
        """Answer calls, starting with `message`, and return the first message left unanswered."""
        finished = anyio.CancelScope()
        with MemoryAccount(self.memory) as reply_memory, MemoryAccount(self.memory) as kept:
            shown = ShownImages(kept, self.images)
            async with task_group() as tasks:
                tasks.start_soon(self._watch, process, finished)
                while is_call(message) and not self.halted:
                    reply_memory.give_back()
                    process.send(await self._answer(message, reply_memory, shown))
                    if self.halted:  # the handler may keep the arguments, so they still count
                        with anyio.move_on_after(_SECONDS_TO_HALT):
                            message = await process.receive(self.memory)
                    else:
                        self.memory.give_back()
                        message = await process.receive(self.memory)
                finished.cancel()
        return message

    async def _answer(
        self, call: Call | Dropped, reply_memory: MemoryAccount, shown: ShownImages
    ) -> Message:
        if isinstance(call, Dropped):
            return CallFailed(call.error).reply
        # The message outlives this call, and must not keep the arguments in memory.
        args, kwargs, call.args, call.kwargs = call.args, call.kwargs, None, None
        try:
            if call.name == SHOW:
                await in_slices(shown.show, args, kwargs)
                return _reply(None, SHOW, reply_memory, self._dataframes)
            self._check(call.name, args, kwargs)
            value = await self.handler.call(call.name, args, kwargs)
        except CallFailed as failure:
            return failure.reply
        except EndSnippet:
            self.halted = True
            return Halt()
        if type(value) in SCALARS:
            return _reply(value, call.name, reply_memory, self._dataframes)
        return await in_slices(_reply, value, call.name, reply_memory, self._dataframes)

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
