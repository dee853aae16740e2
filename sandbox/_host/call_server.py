"""Answers the calls that a snippet makes to the host during one run."""

import anyio
from msgspec import Raw

from sandbox._host.arguments import MAX_ARGUMENTS
from sandbox._host.calls import CallFailed, CallHandler, EndSnippet
from sandbox._host.concurrency import task_group
from sandbox._host.frames import GuestLost, violation
from sandbox._host.plain import pack, to_plain
from sandbox._host.process import DIED, GuestProcess
from sandbox._host.slices import in_slices
from sandbox._wire.messages import Call, Halt, Message, Raise, Return, ToHost
from sandbox._wire.values import SCALARS

_SECONDS_TO_HALT = 1
_WATCH_INTERVAL = 0.25


class CallServer:
    def __init__(self, handler: CallHandler) -> None:
        self.halted = False
        """Whether the host has ended the snippet."""
        self.handler = handler

    async def serve(self, process: GuestProcess, message: ToHost) -> ToHost:
        """Answer calls, starting with `message`, and return the first message left unanswered."""
        finished = anyio.CancelScope()
        async with task_group() as tasks:
            tasks.start_soon(self._watch, process, finished)
            while isinstance(message, Call) and not self.halted:
                process.send(await self._answer(message))
                if self.halted:
                    with anyio.move_on_after(_SECONDS_TO_HALT):
                        message = await process.receive()
                else:
                    message = await process.receive()
            finished.cancel()
        return message

    async def _answer(self, call: Call) -> Message:
        if call.name not in self.handler.interface.functions:
            raise violation("a call to a function that it was not given")
        if not (isinstance(call.args, list) and isinstance(call.kwargs, dict)):
            raise violation("a malformed call")
        if len(call.args) + len(call.kwargs) > MAX_ARGUMENTS:
            problem = f"a call may have {MAX_ARGUMENTS:,} arguments: pass a list"
            return CallFailed(TypeError(problem)).reply
        if call.kwargs and not all(isinstance(name, str) for name in call.kwargs):
            raise violation("a malformed call")
        try:
            value = await self.handler.call(call.name, call.args, call.kwargs)
        except CallFailed as failure:
            return failure.reply
        except EndSnippet:
            self.halted = True
            return Halt()
        if type(value) in SCALARS:
            return _reply(value, call.name)
        return await in_slices(_reply, value, call.name)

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


def _reply(value: object, name: str) -> Return | Raise:
    try:
        return Return(Raw(pack(to_plain(value))))
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        return CallFailed(kind(f"the result of {name} cannot enter the sandbox: {error}")).reply
