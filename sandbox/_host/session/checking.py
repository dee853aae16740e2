"""Finds the errors in a snippet without running it.

A guest reads the source, because the host never parses untrusted code. The host then tries the
calls that the guest found, with the same binding that real calls get.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import anyio

from sandbox._host.base.errors import GuestLost, violation
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.process.inbox import Dropped
from sandbox._host.session.guest import SessionGuest
from sandbox._host.values.result import SnippetError, error_from
from sandbox._wire import bounds
from sandbox._wire.messages import CheckCode, CodeChecked, Interface, WrittenCall
from sandbox._wire.pacing import pause
from sandbox._wire.text import cut, sendable

_NOTHING_RAN = "None of the code was run, so nothing has changed. Correct {} and send it all again:"
_NAMES_SHOWN = 10


@dataclass(frozen=True)
class CallCheck:
    """How a `Session` checks the calls in a snippet's source.

    Args:
        mistakes_in: Returns a message for each sure mistake in a call. It runs in `in_slices`.
        harmless: The functions that have no effects. A run whose snippet can call no others is not
            checked.
    """

    mistakes_in: Callable[[WrittenCall], list[str]]
    """As it was given."""
    harmless: Collection[str] = ()
    """As it was given."""


@dataclass(frozen=True)
class Checker:
    guest: SessionGuest
    interface: Interface
    calls: CallCheck | None
    inputs: Collection[str]
    memory: MemoryAccount
    seconds: float = bounds.SECONDS_TO_CHECK

    async def refusal(self, source: bytes) -> SnippetError | None:
        """Return the one error that keeps a snippet from running, if it has any sure mistake."""
        if not (suspected := await self.errors(source, is_quick=True)):
            return None
        errors = await self.errors(source) if self.guest.process else suspected
        if not self.guest.process:  # the check has cost the guest, which the result must say
            return errors[0]
        # The full check clears some suspects. It also lists refusals that the run may never reach.
        if set(suspected).isdisjoint(errors):
            return None
        heading = _NOTHING_RAN.format("these mistakes" if len(errors) > 1 else "this mistake")
        return SnippetError("mistake", "\n".join([heading, *map(str, errors)]))

    async def errors(self, source: bytes, *, is_quick: bool = False) -> list[SnippetError]:
        guest = self.guest
        error = SnippetError("timeout", f"the code took more than {self.seconds:g} s to check")
        try:
            process = await guest.make_ready(self.interface)
            inputs = [*self.inputs, *guest.saved.inputs.packed]
            harmless = list(self.calls.harmless if self.calls else ())
            guest.send(self.interface, CheckCode(source, inputs, is_quick, harmless))
            with anyio.move_on_after(self.seconds), MemoryAccount(self.memory) as memory:
                reply = await process.receive(memory)
                guest.restock_spares()
                process.output.take()
                if isinstance(reply, Dropped):
                    return [] if is_quick else [SnippetError("memory", str(reply.error))]
                if not isinstance(reply, CodeChecked):
                    raise violation("a message out of turn")
                return await in_slices(self._errors_in, reply)
        except GuestLost as cause:
            error = SnippetError("crashed", str(cause))
        except BaseException:
            await guest.discard_after_interruption()
            raise
        await guest.discard()
        return [error]

    def _errors_in(self, reply: CodeChecked) -> list[SnippetError]:
        errors = [error_from(failure) for failure in reply.failures[: bounds.CHECKED_ERRORS]]
        for call in reply.calls[: bounds.CHECKED_CALLS]:
            pause()
            if len(errors) >= bounds.CHECKED_ERRORS or not self.calls:
                break
            if not _is_literal([call.args, call.kwargs]):
                raise violation("a malformed call")
            is_small = len(call.args) + len(call.kwargs) <= bounds.ARGUMENTS
            if is_small and call.name in self.interface.functions:
                errors += [_mistake(call, problem) for problem in self.calls.mistakes_in(call)]
        errors = sorted(dict.fromkeys(errors), key=lambda error: error.line or 0)
        return errors[: bounds.CHECKED_ERRORS]


def _is_literal(value: object) -> bool:
    """A guest that lies could send a DataFrame, which the checks of calls do not expect."""
    pause()
    if isinstance(value, dict | list):
        return all(map(_is_literal, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | bytes | int | float)


def _mistake(call: WrittenCall, problem: str) -> SnippetError:
    names = dict.fromkeys(name[: bounds.NAME_LENGTH] for name in call.nil_names[:_NAMES_SHOWN])
    message = "".join(f"'{name}' is not defined, so it is nil. " for name in names) + problem
    return SnippetError("mistake", sendable(cut(message, bounds.MESSAGE_LENGTH)), call.line)
