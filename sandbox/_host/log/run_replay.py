"""Takes a guest through one logged run. It answers each call from the log, and makes none."""

from contextlib import suppress

from msgspec import Raw

from sandbox._host.calls import CallFailed
from sandbox._host.images import ShownImages
from sandbox._host.inbox import Dropped, Received
from sandbox._host.log import entries as log
from sandbox._host.log.entries import DAMAGED, Unreplayable
from sandbox._host.log.outline import LoggedRun, Outline, contents
from sandbox._host.log.replies import Replies, answer_from
from sandbox._host.log.values import are_same, arguments_of, outcome_of
from sandbox._host.memory import MemoryAccount
from sandbox._host.process import GuestProcess
from sandbox._host.progress import OpenCall, Progress
from sandbox._host.request import run_message
from sandbox._host.slices import in_slices, pause
from sandbox._wire import bounds
from sandbox._wire.messages import (
    READ_VARIABLE,
    SHOW,
    Answer,
    Call,
    Cancel,
    Done,
    Halt,
    Return,
    Run,
    Start,
    Wait,
)
from sandbox._wire.text import cut

DIFFERENT = "its replay went differently"
_ROOM_FOR_A_RESULT = 256 * bounds.KB
"""Nobody needs a replayed run's value, so a larger one is not decoded."""


class RunReplay:
    """Any difference between the guest's requests and the log raises `Unreplayable`."""

    def __init__(
        self, process: GuestProcess, run: LoggedRun, memory: MemoryAccount, dataframes: bool
    ) -> None:
        self._process = process
        self._run = run
        self._memory = memory
        self._dataframes = dataframes
        self._events: list[log.Entry] = []
        self._progress = Progress(run.interface, run.began.max_concurrent_calls)
        self._open: dict[int, OpenCall] = {}
        self._blocking: OpenCall | None = None

    def read(self, outline: Outline, more_inputs: dict[str, bytes]) -> Run:
        """Decode the events, and return the request for the run. Call it through `in_slices`."""
        run, began = self._run, self._run.began
        for entry in filter(log.is_event, outline.entries[run.start : run.end]):
            self._events.append(log.decode(entry))
            pause()
        self._replies = Replies(self._process, self._events)
        inputs = more_inputs | contents(run.inputs) | began.inputs
        request = run_message(began.code, inputs, began.number)
        request.max_concurrent_calls = began.max_concurrent_calls
        request.tape = b"".join([event.data for event in self._events if type(event) is log.Read])
        if began.function:
            request.function, request.arguments = began.function, Raw(began.arguments)
        return request

    async def to_its_end(self) -> None:
        """Play a run that has ended, and check that it ends as it did."""
        assert self._run.ended
        process, memory = self._process, MemoryAccount(limit=_ROOM_FOR_A_RESULT)
        try:
            await self._play()
        finally:
            self._stop().release()
        last = self._progress.wait or self._blocking or await process.receive(memory)
        if (is_halted := self._progress.ending is not None) and isinstance(last, Wait | OpenCall):
            process.send(Halt())
            last = await process.receive(memory)
        process.take_output()
        if isinstance(last, Dropped) and last.kind is Done:
            return
        if not isinstance(last, Done):
            raise Unreplayable(DIFFERENT)
        if self._run.began.function == READ_VARIABLE:
            return  # it sets nothing, and a DataFrame that could not be copied then may be now
        if outcome_of(last, is_halted, self._progress.calls) != self._run.ended.outcome:
            raise Unreplayable(DIFFERENT)

    async def to_the_end_of_the_log(self) -> Progress:
        """Play an unfinished run as far as it had got, and leave the guest ready to go on."""
        try:
            await self._play()
        except BaseException:
            self._stop().release()
            raise
        return self._stop()

    def _stop(self) -> Progress:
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
            case log.Paused():
                if not self._blocking:
                    progress.wait = await self._expect_wait()
                self._process.take_output(run_goes_on=True)
                progress.take_images()
            case _:
                raise Unreplayable(DAMAGED)

    async def _next_request(self, memory: MemoryAccount) -> Received:
        if self._blocking:
            raise Unreplayable(DAMAGED)
        wait, self._progress.wait = self._progress.wait, None
        return wait or await self._process.receive(memory)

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
        call.args, call.kwargs = request.args, request.kwargs
        if logged.is_started:
            call.ticket = progress.started = progress.started + 1
        else:
            self._blocking = call

    async def _has_the_arguments(self, request: Call, logged: log.Called) -> bool:
        if self._process.take_arguments(request) == logged.arguments or request.name == SHOW:
            return True
        # Another release may encode the same values in another way.
        with MemoryAccount(self._memory) as memory:
            before = await arguments_of(logged.arguments, memory, self._dataframes)
            return await in_slices(are_same, list(before), [request.args, request.kwargs])

    async def _answered(self, number: int, answer: Answer) -> None:
        if not (call := self._open.pop(number, None)):
            return  # it ended after the snippet had cancelled it
        if call.name == SHOW and type(answer) is Return and not self._run.ended:
            with MemoryAccount() as memory, suppress(CallFailed):
                shown = ShownImages(memory, self._progress.images)
                await in_slices(shown.show, call.args, call.kwargs)
        call.answer, call.args, call.kwargs = answer, None, None
        call.memory.give_back()
        if call is self._progress.ending:
            self._progress.ending = None
        if call is self._blocking:
            self._blocking = None
            self._replies.send_next()
        else:
            self._open[number] = call

    def _close(self, number: int) -> OpenCall:
        call = self._open.pop(number)
        call.memory.give_back()
        return call
