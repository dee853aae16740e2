"""Sends a replayed run its logged replies, many at a time.

The guest then need not wait for the host between its calls. Nothing that it does with a reply has
any effect before the host has checked the requests that led to it, because a replay makes no calls.
"""

from collections import deque
from collections.abc import Iterable

from msgspec import Raw

from sandbox._host.log import entries as log
from sandbox._host.log.entries import DAMAGED, Unreplayable
from sandbox._host.process import GuestProcess
from sandbox._host.slices import pause
from sandbox._wire.bounds import KB
from sandbox._wire.messages import Raise, Return, TimeUp

# A batch must fit in the socket's buffer. Otherwise both sides could be stuck in a write.
_BATCH_SIZE = 32 * KB
_BATCH_LENGTH = 64

_Reply = Return | Raise | TimeUp


def answer_from(event: log.Returned | log.Raised, ticket: int = 0) -> Return | Raise:
    if isinstance(event, log.Returned):
        return Return(Raw(event.value), ticket)
    return Raise(event.name, event.base, event.message, ticket)


class Replies:
    def __init__(self, process: GuestProcess, events: Iterable[log.Entry]) -> None:
        """Make it through `in_slices`."""
        self._process = process
        self._sent_ahead = 0
        self._unsent: deque[_Reply | None] = deque()
        """`None` marks a suspension, at which the guest has to stop for its output to be taken."""
        tickets: dict[int, int] = {}
        answers: dict[int, _Reply] = {}
        for event in events:
            pause()
            if isinstance(event, log.Called):
                if event.is_started:
                    tickets[event.number] = len(tickets) + 1
            elif isinstance(event, log.Returned | log.Raised):
                if ticket := tickets.get(event.number):
                    answers[event.number] = answer_from(event, ticket)
                else:
                    self._unsent.append(answer_from(event))
            elif isinstance(event, log.Delivered):
                if event.number not in answers:
                    raise Unreplayable(DAMAGED)
                self._unsent.append(answers.pop(event.number))
            elif isinstance(event, log.TimeRanOut):
                self._unsent.append(TimeUp())
            elif isinstance(event, log.Paused):
                self._unsent.append(None)

    def send_next(self) -> None:
        """Make sure that the guest has been sent the next reply, which it has just asked for."""
        if self._sent_ahead:
            self._sent_ahead -= 1
            return
        unsent, batch, size = self._unsent, list[_Reply](), 0
        while unsent and unsent[0] is None:
            unsent.popleft()
        while unsent and (reply := unsent[0]) and len(batch) < _BATCH_LENGTH:
            size += _size_of(reply)
            if batch and size > _BATCH_SIZE:
                break
            batch.append(reply)
            unsent.popleft()
        if not batch:
            raise Unreplayable(DAMAGED)
        self._sent_ahead = len(batch) - 1
        self._process.send(*batch)


def _size_of(reply: _Reply) -> int:
    if isinstance(reply, Raise):
        return 4 * (len(reply.name) + len(reply.base) + len(reply.message))  # the most, in UTF-8
    return len(reply.value) if isinstance(reply, Return) else 0
