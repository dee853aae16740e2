"""A snippet's calls to the host, one at a time or side by side. Both interpreters use it."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Raw

from sandbox._wire.messages import Answer, Call, Cancel, Halt, Message, Start, TimeUp, Wait

NO_KEYWORDS = b"\x80"


class _Host(Protocol):
    halted: bool
    is_between_runs: bool

    @property
    def lock(self) -> AbstractContextManager[object]: ...

    def send(self, message: Message) -> None: ...

    def ask(self, request: Call | Wait) -> Answer | TimeUp: ...


class Calls:
    """Gives each call that is started a ticket, which is never used again in this guest.

    All calls are forgotten when the next run begins. The host has cancelled them by then.
    """

    def __init__(self, host: _Host) -> None:
        self._host = host
        self._tickets = itertools.count(1)
        self._held_back: OrderedDict[int, Start] = OrderedDict()
        self._numbers: dict[int, int] = {}
        """Maps the ticket of each call in flight to the number that the host knows it by."""
        self._in_flight: dict[int, int] = {}
        """The same the other way round."""
        self._answers: OrderedDict[int, Answer] = OrderedDict()
        """The answers that came while `call` was waiting for another one."""
        self._sent = 0
        self.at_once = 1
        """How many calls the host lets this run have in flight."""
        self.call_in_task: Callable[[str, bytes, bytes], Answer] | None = None
        """Takes the place of `call` while a Python snippet has tasks, to let the others run."""

    def begin_run(self, at_once: int) -> None:
        self.at_once = at_once
        if self._sent:
            self._sent = 0
            for calls in (self._held_back, self._numbers, self._in_flight, self._answers):
                calls.clear()

    def call(self, name: str, args: bytes, kwargs: bytes = NO_KEYWORDS) -> Answer:
        """Make a call, and wait for its answer. Those that are in flight keep running."""
        with self._host.lock:
            if not self._sent:
                answer = self._host.ask(Call(name, Raw(args), Raw(kwargs)))
                assert not isinstance(answer, TimeUp)
                return answer
            ticket = self.start(name, args, kwargs)
            while ticket not in self._answers and not self._host.halted:
                self._receive(None)
            return self._answers.pop(ticket, Halt())

    def start(self, name: str, args: bytes, kwargs: bytes = NO_KEYWORDS) -> int:
        """Begin a call, or queue it for a slot, and return its ticket."""
        if self._host.is_between_runs:
            raise RuntimeError("the host cannot be called while variables are saved or restored")
        with self._host.lock:
            ticket = next(self._tickets)
            self._held_back[ticket] = Start(name, Raw(args), Raw(kwargs))
            self._send_what_fits()
            return ticket

    def cancel(self, ticket: int) -> None:
        """Give up a call. This does nothing if its answer has been taken."""
        with self._host.lock:
            self._held_back.pop(ticket, None)
            self._answers.pop(ticket, None)
            if (number := self._numbers.pop(ticket, None)) and not self._host.halted:
                del self._in_flight[number]
                self._host.send(Cancel(number))

    def wait(self, seconds: float | None = None) -> tuple[int, Answer] | None:
        """Return the ticket and the answer of the next call to end, or `None` after `seconds`.

        A `Halt` comes with the ticket 0. Without `seconds`, a call must be pending.
        """
        with self._host.lock:
            if not self._answers:
                self._receive(seconds)
            if self._host.halted:
                return 0, Halt()
            return self._answers.popitem(last=False) if self._answers else None

    def _receive(self, seconds: float | None) -> None:
        # A slot that an answer or a cancellation has freed is filled only now. Otherwise a call
        # would be sent just before an error, or the next cancellation, gave it up.
        self._send_what_fits()
        reply = self._host.ask(Wait(seconds))
        if not isinstance(reply, Halt | TimeUp):
            ticket = self._in_flight.pop(reply.call)
            del self._numbers[ticket]
            self._answers[ticket] = reply

    def _send_what_fits(self) -> None:
        while self._held_back and len(self._in_flight) < self.at_once and not self._host.halted:
            ticket, start = self._held_back.popitem(last=False)
            self._sent += 1
            self._numbers[ticket], self._in_flight[self._sent] = self._sent, ticket
            self._host.send(start)
