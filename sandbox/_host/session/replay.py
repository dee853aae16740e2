"""Takes a guest through one logged run. It answers each call from the log, and makes none."""

from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import sha256

import anyio
from msgspec import Raw

from sandbox._host.base.concurrency import run_in_thread
from sandbox._host.base.errors import GuestLost
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.slices import in_slices
from sandbox._host.files.given_files import read_files
from sandbox._host.functions.calls import CallFailed
from sandbox._host.process.guest_process import GuestProcess
from sandbox._host.process.inbox import Received
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import RunProgress
from sandbox._host.session.request import run_message
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Unreplayable
from sandbox._host.state.logged_calls import (
    LoggedRun,
    are_same,
    arguments_of,
    events_in,
)
from sandbox._wire.bounds import KB
from sandbox._wire.messages import (
    SHOW,
    Answer,
    Call,
    CancelStarted,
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

# The limit that counts is the one on CPU time, which a busy machine hardly changes. The one on
# wall-clock time stops a guest that waits for ever.
_SPARE_SECONDS, _TIMES_THE_CPU_LIMIT = 10, 3
_TOO_SLOW = "its replay took too long"
# A batch must fit in the socket's buffer. Otherwise both sides could be stuck in a write.
_BATCH_SIZE = 32 * KB
_BATCH_LENGTH = 64

_Reply = Return | Raise | TimeUp
CANNOT_CONTINUE = "the snippet cannot be continued, because "
DIFFERENT = "its replay went differently"
_OTHER_OUTPUT = f"{DIFFERENT}: it printed something else"


def _answer_from(event: log.Returned | log.Raised, ticket: int = 0) -> Return | Raise:
    if isinstance(event, log.Returned):
        return Return(Raw(event.value), ticket)
    return Raise(event.name, event.base, event.message, ticket)


@asynccontextmanager
async def replaying(guest: SessionGuest, owner: SessionGuest) -> AsyncIterator[anyio.CancelScope]:
    """If the block fails, end the guest and have the folder go back to the host's copy.

    Closing `owner`, for whom the replay is made, stops the block.
    """
    try:
        with owner.until_closed() as scope:
            yield scope
            return
        guest.check_open()
        raise Unreplayable(_TOO_SLOW)
    except BaseException as error:
        is_slow = guest.process is not None and guest.process.meter.is_past_cpu_limit
        guest.files.start_over(None)
        await guest.end_process()
        if isinstance(error, GuestLost):
            raise Unreplayable(_TOO_SLOW if is_slow else DIFFERENT) from None
        if isinstance(error, MemoryRefused):
            raise Unreplayable("the host has no memory for its replay") from None
        raise


def limit_time(scope: anyio.CancelScope, process: GuestProcess, cpu_time: float) -> None:
    scope.deadline = anyio.current_time() + _SPARE_SECONDS + _TIMES_THE_CPU_LIMIT * cpu_time
    process.meter.start(cpu_time)


async def checked_files(guest: SessionGuest, files: dict[str, bytes]) -> dict[str, bytes]:
    """Check that a log's files stay inside the folder, and fit in it."""
    if files and not guest.config.folder:
        raise Unreplayable("its log has files, and this sandbox has no folder")
    try:
        return await run_in_thread(partial(read_files, files, guest.limits.disk)) if files else {}
    except ValueError:
        raise Unreplayable(DAMAGED) from None


class _Replies:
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
                    answers[event.number] = _answer_from(event, ticket)
                else:
                    self._unsent.append(_answer_from(event))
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


def _refuse_readings(_: bytes | None) -> None:
    raise Unreplayable(f"{DIFFERENT}: it read the clock or random bytes at other points")


class RunReplay:
    """Any difference in the guest's requests, output or images raises `Unreplayable`."""

    def __init__(self, guest: SessionGuest, run: LoggedRun, memory: MemoryAccount) -> None:
        assert guest.process
        self._guest, self._process = guest, guest.process
        self._run = run
        self._memory = memory
        self._progress = RunProgress(run.interface, run.began.max_concurrent_calls)
        self._printed = b""

    async def play(self, lost: Iterable[str] = (), *, is_format_2: bool = False) -> RunProgress:
        """Play the run as far as the log goes, and leave the guest ready to resume.

        `lost` are the variables that the logged run may have had, and that this guest lacks.
        """
        events = await in_slices(list, events_in(self._run.entries))
        self._replies = await in_slices(_Replies, self._process, events)
        self._process.on_readings = _refuse_readings
        request = self._request(events, sorted(lost))
        request.is_format_2 = is_format_2
        self._guest.send(self._run.interface, request)
        del request  # it holds the inputs
        try:
            for event in events:
                if type(event) is log.Called:
                    await self._expect_call(event)
                elif isinstance(event, log.Returned | log.Raised):
                    await self._answered(event.number, _answer_from(event))
                elif type(event) is not log.Read:
                    await self._play_other(event)
        except BaseException:
            self._progress.release()
            raise
        return self._progress

    def _request(self, events: list[log.Entry], lost: list[str]) -> RunCode:
        began, imports = self._run.began, self._run.imports
        request = run_message(began.code, {**self._run.held_inputs, **began.inputs}, began.number)
        request.marker = self._guest.marker
        request.max_concurrent_calls, request.lost = began.max_concurrent_calls, lost
        request.tape = b"".join([event.data for event in events if type(event) is log.Read])
        if began.function:
            request.function, request.arguments = began.function, Raw(began.arguments)
        # An import that was refused has to be refused again, even if it is allowed by now.
        if imports is not None and not set(imports).issuperset(self._guest.config.imports):
            request.imports = imports
        return request

    async def _play_other(self, event: log.Entry) -> None:
        progress = self._progress
        match event:
            case log.Delivered(number) if call := progress.open.get(number):
                await self._expect_wait()
                progress.close(call).give_back()
                self._replies.send_next()
            case log.TimeRanOut():
                if (await self._expect_wait()).seconds is None:
                    raise Unreplayable(DIFFERENT)
                self._replies.send_next()
            case log.CallCancelled(number) if call := progress.open.get(number):
                if await self._next_request() != CancelStarted(call.ticket):
                    raise Unreplayable(DIFFERENT)
                progress.close(call).give_back()
            case log.EndedSnippet(number):
                progress.ending = progress.ending or progress.open.get(number)
            case log.Printed(output):
                self._printed = output
            case log.RunSuspended(output):
                if not progress.blocking:
                    progress.wait = await self._expect_wait()
                printed = self._process.output.take(will_resume=True)
                if output and output != sha256(printed.encode()).digest():
                    raise Unreplayable(_OTHER_OUTPUT)
                progress.take_images()
            case _:
                raise Unreplayable(DAMAGED)

    async def _next_request(self, memory: MemoryAccount | None = None) -> Received:
        if self._progress.blocking:
            raise Unreplayable(DAMAGED)
        wait, self._progress.wait = self._progress.wait, None
        request = wait or await self._process.receive(memory or self._memory)
        if isinstance(request, LostVariableRead):
            raise Unreplayable(needs_lost_variable(request))
        return request

    async def _expect_wait(self) -> Wait:
        if not isinstance(request := await self._next_request(), Wait):
            raise Unreplayable(DIFFERENT)
        return request

    async def _expect_call(self, logged: log.Called) -> None:
        progress = self._progress
        if logged.number != progress.calls + 1 or len(progress.open) >= progress.at_once:
            raise Unreplayable(DAMAGED)
        with MemoryAccount(self._memory) as memory:
            request = await self._next_request(memory)
            call = progress.begin(logged.is_started, memory)
        if not (
            isinstance(request, Call)
            and (type(request) is Start, request.name) == (logged.is_started, logged.name)
            and await self._has_the_arguments(request, logged)
        ):
            raise Unreplayable(f"{DIFFERENT} at call {call.number}, to {cut(logged.name, 100)}")
        if self._printed and self._process.output.digest() != self._printed:
            raise Unreplayable(_OTHER_OUTPUT)
        call.name, call.args, call.kwargs, call.again = (
            request.name,
            request.args,
            request.kwargs,
            True,
        )

    async def _has_the_arguments(self, request: Call, logged: log.Called) -> bool:
        arguments = self._process.take_arguments(request)
        if request.name == SHOW:  # version 1 has no digest
            return not logged.arguments or logged.arguments == sha256(arguments).digest()
        if arguments == logged.arguments:
            return True
        # Another release may encode the same values in another way.
        with MemoryAccount(self._memory) as memory:
            before = await arguments_of(logged.arguments, memory, self._guest.config.dataframes)
            return await in_slices(are_same, list(before), [request.args, request.kwargs])

    async def _answered(self, number: int, answer: Answer) -> None:
        progress = self._progress
        if not (call := progress.open.get(number)):
            return  # it ended after the snippet had cancelled it
        if call.answer:
            raise Unreplayable(DAMAGED)
        if call.name == SHOW and type(answer) is Return:
            with suppress(CallFailed):
                await in_slices(progress.show, call, MemoryAccount())
        call.args = call.kwargs = None
        call.memory.give_back()
        if call is progress.ending:
            progress.ending = None
        if call is progress.blocking:
            progress.close(call)
            self._replies.send_next()
        else:
            progress.set_answer(call, answer)
