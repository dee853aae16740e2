"""Takes a guest through one logged run. It answers each call from the log, and makes none."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256

from msgspec import Raw

from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import CallFailed
from sandbox._host.process.guest_process import GuestProcess
from sandbox._host.process.inbox import Received
from sandbox._host.session.progress import OpenCall, RunProgress, ShownImages
from sandbox._host.session.request import run_message
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Unreplayable
from sandbox._host.state.logged_calls import are_same, arguments_of
from sandbox._wire.bounds import KB
from sandbox._wire.messages import (
    SHOW,
    Answer,
    Call,
    Cancel,
    Interface,
    LostVariableRead,
    Raise,
    Return,
    RunCode,
    Start,
    TimeUp,
    Wait,
)
from sandbox._wire.pacing import pause
from sandbox._wire.text import cut

# A batch must fit in the socket's buffer. Otherwise both sides could be stuck in a write.
_BATCH_SIZE = 32 * KB
_BATCH_LENGTH = 64

_Reply = Return | Raise | TimeUp
DIFFERENT = "its replay went differently"
_OTHER_OUTPUT = f"{DIFFERENT}: it printed something else"


def answer_from(event: log.Returned | log.Raised, ticket: int = 0) -> Return | Raise:
    if isinstance(event, log.Returned):
        return Return(Raw(event.value), ticket)
    return Raise(event.name, event.base, event.message, ticket)


class Replies:
    """Sends a replayed run its logged replies, many at a time.

    The guest then need not wait for the host between its calls. Nothing that it does with a reply
    has any effect before the host has checked the requests that led to it: a replay makes no calls.
    """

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
            elif isinstance(event, log.RunSuspended):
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


def needs_lost_variable(read: LostVariableRead) -> str:
    return f"it needs {cut(read.name, 100)}, which was lost with the sandbox's process"


class RunReplay:
    """Any difference in the guest's requests, output or images raises `Unreplayable`."""

    def __init__(self, process: GuestProcess, memory: MemoryAccount, dataframes: bool) -> None:
        self._process = process
        self._memory = memory
        self._dataframes = dataframes
        self._events: list[log.Entry] = []
        self._open: dict[int, OpenCall] = {}
        self._printed = b""
        self.blocking: OpenCall | None = None
        """The call that the guest is waiting for, if it is doing nothing else."""

    def read(
        self,
        began: log.RunBegan,
        entries: Sequence[bytes],
        interface: Interface,
        held_inputs: Mapping[str, bytes],
    ) -> RunCode:
        """Decode the events, and return the request for the run. Call it through `in_slices`."""
        for entry in filter(log.is_event, entries):
            self._events.append(log.decode(entry))
            pause()
        self._progress = RunProgress(interface, began.max_concurrent_calls)
        self._replies = Replies(self._process, self._events)
        request = run_message(began.code, {**held_inputs, **began.inputs}, began.number)
        request.max_concurrent_calls = began.max_concurrent_calls
        request.tape = b"".join([event.data for event in self._events if type(event) is log.Read])
        if began.function:
            request.function, request.arguments = began.function, Raw(began.arguments)
        return request

    async def play(self) -> RunProgress:
        """Play the run as far as the log goes, and leave the guest ready to resume."""
        try:
            await self._play()
        except BaseException:
            self._stop().release()
            raise
        return self._stop()

    def _stop(self) -> RunProgress:
        self._progress.open = tuple(self._open.values())
        return self._progress

    async def _play(self) -> None:
        for event in self._events:
            if type(event) is log.Called:
                await self._expect_call(event)
            elif isinstance(event, log.Returned | log.Raised):
                await self._answered(event.number, answer_from(event))
            elif type(event) is not log.Read:
                await self._play_other(event)

    async def _play_other(self, event: log.Entry) -> None:
        progress = self._progress
        match event:
            case log.Delivered(number) if number in self._open:
                await self._expect_wait()
                self._close(number)
                self._replies.send_next()
            case log.TimeRanOut():
                if (await self._expect_wait()).seconds is None:
                    raise Unreplayable(DIFFERENT)
                self._replies.send_next()
            case log.Cancelled(number) if number in self._open:
                if await self._next_request(self._memory) != Cancel(self._close(number).ticket):
                    raise Unreplayable(DIFFERENT)
            case log.EndedSnippet(number):
                progress.ending = progress.ending or self._open.get(number)
            case log.Printed(output):
                self._printed = output
            case log.RunSuspended(output):
                if not self.blocking:
                    progress.wait = await self._expect_wait()
                printed = self._process.take_output(will_resume=True)
                if output and output != sha256(printed.encode()).digest():
                    raise Unreplayable(_OTHER_OUTPUT)
                progress.take_images()
            case _:
                raise Unreplayable(DAMAGED)

    async def _next_request(self, memory: MemoryAccount) -> Received:
        if self.blocking:
            raise Unreplayable(DAMAGED)
        wait, self._progress.wait = self._progress.wait, None
        if isinstance(request := wait or await self._process.receive(memory), LostVariableRead):
            raise Unreplayable(needs_lost_variable(request))
        return request

    async def _expect_wait(self) -> Wait:
        if not isinstance(request := await self._next_request(self._memory), Wait):
            raise Unreplayable(DIFFERENT)
        return request

    async def _expect_call(self, logged: log.Called) -> None:
        progress = self._progress
        progress.calls += 1
        if logged.number != progress.calls or len(self._open) >= progress.at_once:
            raise Unreplayable(DAMAGED)
        call = OpenCall(logged.number, logged.name, None, None, MemoryAccount(self._memory))
        call.again, self._open[call.number] = True, call
        request = await self._next_request(call.memory)
        if not (
            isinstance(request, Call)
            and (type(request) is Start, request.name) == (logged.is_started, logged.name)
            and await self._has_the_arguments(request, logged)
        ):
            raise Unreplayable(f"{DIFFERENT} at call {call.number}, to {cut(logged.name, 100)}")
        if self._printed and self._process.output_digest() != self._printed:
            raise Unreplayable(_OTHER_OUTPUT)
        call.args, call.kwargs = request.args, request.kwargs
        if logged.is_started:
            call.ticket = progress.started = progress.started + 1
        else:
            self.blocking = call

    async def _has_the_arguments(self, request: Call, logged: log.Called) -> bool:
        arguments = self._process.take_arguments(request)
        if request.name == SHOW:  # version 1 has no digest
            return not logged.arguments or logged.arguments == sha256(arguments).digest()
        if arguments == logged.arguments:
            return True
        # Another release may encode the same values in another way.
        with MemoryAccount(self._memory) as memory:
            before = await arguments_of(logged.arguments, memory, self._dataframes)
            return await in_slices(are_same, list(before), [request.args, request.kwargs])

    async def _answered(self, number: int, answer: Answer) -> None:
        if not (call := self._open.pop(number, None)):
            return  # it ended after the snippet had cancelled it
        if call.name == SHOW and type(answer) is Return:
            with MemoryAccount() as memory, suppress(CallFailed):
                shown = ShownImages(memory, self._progress.images)
                await in_slices(shown.show, call.args, call.kwargs)
        call.answer, call.args, call.kwargs = answer, None, None
        call.memory.give_back()
        if call is self._progress.ending:
            self._progress.ending = None
        if call is self.blocking:
            self.blocking = None
            self._replies.send_next()
        else:
            self._open[number] = call

    def _close(self, number: int) -> OpenCall:
        call = self._open.pop(number)
        call.memory.give_back()
        return call
