"""Deals with the unanswered calls of a snippet that cannot be resumed.

The log holds their arguments, so the host can make them without the snippet.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

import anyio

from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import CallHandler
from sandbox._host.session.call_server import CallServer
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import OpenCall, RunProgress
from sandbox._host.state.log_entries import Called, Unreplayable
from sandbox._host.state.logged_calls import arguments_of, calls_in
from sandbox._host.values.result import SnippetError, Suspended
from sandbox._wire.messages import BUILT_IN_CALLS
from sandbox._wire.text import cut

_CALLS_NAMED = 20


class OpenCalls:
    def __init__(self, guest: SessionGuest, problem: Unreplayable) -> None:
        self._guest = guest
        self._reason = cut(str(problem), 500)
        self._answered: dict[int, Called] = {}
        self._is_late = False
        self._scope = anyio.CancelScope()

    def stop(self) -> None:
        self._scope.cancel()

    def set_time_left(self, seconds: float) -> None:
        self._scope.deadline = anyio.current_time() + seconds

    async def make(self, handler: CallHandler, memory: MemoryAccount, seconds: float) -> None:
        """Give each open call to the handler, and log its answer. It may raise `Suspended`."""
        self.set_time_left(seconds)
        guest, logged = self._guest, await self._open()
        if not guest.log.keeps_calls:
            self._reason += ", and the calls that had ended by then were not kept"
        await guest.end_process()
        guest.log.keep_calls_from_now_on(self._reason)
        server = CallServer(
            handler, memory, guest.config.dataframes, guest.log, RunProgress(handler.interface, 0)
        )
        suspended = None
        try:
            with self._scope:
                calls = await self._decoded(logged.values(), memory)
                suspended = await server.make_without_a_guest(calls)
        finally:
            if suspended is None:
                self._is_late = True
                handler.on_kill()
        if suspended:
            raise Suspended([call.number for call in suspended], "", [])
        still_open = await self._open()
        self._answered = {n: call for n, call in logged.items() if n not in still_open}

    async def error(self) -> SnippetError:
        """Say what has become of the snippet and its calls. Call it before the run is ended."""
        text = f"the snippet cannot be continued, because {self._reason}"
        if self._answered:
            text += (
                f". These calls were carried out without it: {_names(self._answered)}. "
                "last_calls() has the result or the error of each"
            )
        if self._is_late:
            text += ". Its time ran out while its open calls were being made"
        if still_open := await self._open():
            text += f". These calls had begun and not ended: {_names(still_open)}"
        return SnippetError("timeout" if self._is_late else "crashed", text)

    async def _open(self) -> dict[int, Called]:
        try:
            _, calls = await in_slices(calls_in, self._guest.log.run_entries())
        except Unreplayable:
            return {}
        return {n: call for n, call in calls.items() if call.name not in BUILT_IN_CALLS}

    async def _decoded(self, logged: Iterable[Called], memory: MemoryAccount) -> list[OpenCall]:
        calls = []
        for call in logged:
            with MemoryAccount(memory) as own, suppress(Unreplayable, MemoryRefused):
                args, kwargs = await arguments_of(
                    call.arguments, own, self._guest.config.dataframes
                )
                held = own.move_to(MemoryAccount(memory))
                calls.append(OpenCall(call.number, call.name, args, kwargs, held, again=True))
        return calls


def _names(calls: Mapping[int, Called]) -> str:
    first = islice(calls.values(), _CALLS_NAMED)
    names = ", ".join(f"{cut(call.name, 100)} (call {call.number})" for call in first)
    return f"{names}, and {more:,} more" if (more := len(calls) - _CALLS_NAMED) > 0 else names
