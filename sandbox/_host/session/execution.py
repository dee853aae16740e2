"""Takes one run from its request to its result, within its limits on time."""

import time
from dataclasses import replace
from hashlib import sha256

import anyio
import anyio.lowlevel

from sandbox._host.base.errors import GuestLost, violation
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import CallHandler
from sandbox._host.process.guest_process import DIED
from sandbox._host.process.inbox import Dropped, Received
from sandbox._host.process.output_stream import OutputCallback, OutputStream
from sandbox._host.session.call_server import CallServer, is_request
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import OpenCall, RunProgress
from sandbox._host.session.run_replay import needs_lost_variable
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import RunSuspended
from sandbox._host.state.logged_calls import outcome_of
from sandbox._host.values.plain import pack
from sandbox._host.values.result import ErrorKind, Result, SnippetError, Suspended, error_from
from sandbox._wire import bounds
from sandbox._wire.messages import Done, LostVariableRead, RunCode, SkipTime


class Execution:
    def __init__(
        self,
        guest: SessionGuest,
        handler: CallHandler,
        progress: RunProgress,
        memory: MemoryAccount,
        timeout: float | None,
        cpu: float | None,
    ) -> None:
        """The guest must be ready. A limit that is `None` is taken from the sandbox's."""
        assert guest.process
        self._guest, self._process = guest, guest.process
        self._calls = CallServer(handler, memory, guest.config.dataframes, guest.log, progress)
        self._timeout = guest.seconds_for(timeout)
        self._cpu = cpu or guest.limits.cpu
        self._is_stopped = False
        self._deadline: anyio.CancelScope | None = None

    def stop(self) -> None:
        """End the run as if its deadline had come."""
        self._is_stopped = True
        if self._deadline:
            self._deadline.cancel()

    def set_time_left(self, seconds: float) -> None:
        self._timeout = seconds
        if self._deadline and self._guest.process:
            self._deadline.deadline = anyio.current_time() + seconds
            self._process.meter.set_time_left(seconds)

    async def run(self, request: RunCode | None, on_output: OutputCallback | None) -> Result:
        """Run the request, or with none, resume the run that the guest is in.

        Any exception but `Suspended` kills the guest.
        """
        guest, progress = self._guest, self._calls.progress
        try:
            result = await (self._stream(request, on_output) if on_output else self._run(request))
        except BaseException as error:
            if not (isinstance(error, Suspended) and guest.is_suspended):
                await guest.discard_after_interruption()
            raise
        finally:
            if progress.open and not guest.is_suspended:
                progress.release()
        # A snippet that the handler ended has no error, even if its guest had to be killed.
        if self._calls.halted:
            result = replace(result, error=None)
        return replace(result, images=progress.take_images()) if progress.images else result

    async def _run(self, request: RunCode | None) -> Result:
        """Send the code, answer its calls until it ends or its deadline passes, and save."""
        guest, process, calls = self._guest, self._process, self._calls
        guest.mark_running(calls.memory)
        process.meter.start(self._cpu, self._timeout)
        try:
            if request:
                guest.send(calls.progress.interface, request)
            elif (since := calls.progress.suspended_at) is not None:
                process.send(SkipTime(time.monotonic() - since))
            ends_at = time.monotonic() + self._timeout

            message = await process.receive_if_quick() if request else None
            if type(message) is Done:  # so that a quick run does not pay for setting a timer
                guest.restock_spares()
                return await self._save(message)

            with anyio.move_on_after(ends_at - time.monotonic()) as self._deadline:
                if self._is_stopped:
                    self._deadline.cancel()
                if request and not message:
                    message = await process.wait_for_message(calls.memory)
                guest.restock_spares()
                if message is None or is_request(message):
                    message = await calls.serve(process, message)
                if message is None:
                    raise await self._suspend()
                return await self._save(message)
        except GuestLost as cause:
            process.meter.stop()
            return await self._kill("crashed", self._explain(cause))

        # The deadline has passed, or the session was closed.
        guest.check_open()
        return await self._kill("timeout", self._out_of_time())

    async def _stream(self, request: RunCode | None, on_output: OutputCallback) -> Result:
        if request:
            request.streams_output = True
        self._process.stream = OutputStream(on_output)
        try:
            async with self._process.stream.running():
                result = await self._run(request)
        finally:
            self._process.stream = None
        return result

    async def _suspend(self) -> Suspended:
        self._process.meter.stop()
        log, progress = self._guest.log, self._calls.progress
        if not log.keeps_calls:  # some arguments may have been too large to log
            log.set_open_calls(await in_slices(list, map(_as_logged, progress.open)))
        self._guest.suspend(progress)
        output = self._process.take_output(will_resume=True)
        log.note(RunSuspended(sha256(output.encode()).digest()))
        return Suspended([call.number for call in progress.open], output, progress.take_images())

    async def _save(self, done: Received) -> Result:
        """Keep the variables of a run that has ended within its limits, and return its result."""
        meter = self._process.meter
        meter.stop()
        if meter.is_past_cpu_limit:
            return await self._kill("timeout", self._out_of_cpu_time())
        if meter.is_past_deadline:
            return await self._kill("timeout", self._out_of_time())
        if isinstance(done, LostVariableRead):
            problem = f"the snippet cannot be continued, because {needs_lost_variable(done)}"
            return await self._kill("crashed", problem)
        if isinstance(done, Dropped) and done.kind is Done:
            problem = f"the snippet's value was dropped: {done.error}"
            return await self._kill("memory", problem)
        if not isinstance(done, Done):
            raise violation("a message out of turn")
        if done.failure and done.failure.kind == "memory":
            return await self._kill("memory", self._out_of_memory())
        outcome = outcome_of(done, self._calls.halted, self._calls.progress.calls)
        assigned = self._guest.save_after(done, outcome)
        return Result(
            done.value,
            self._process.take_output(),
            error_from(done.failure) if done.failure else None,
            assigned=assigned,
            cpu_time=meter.cpu_time,
            peak_memory=meter.peak_memory,
            duration=meter.duration,
        )

    async def _kill(self, kind: ErrorKind, message: str) -> Result:
        meter = self._process.meter
        if kind == "crashed" and meter.is_past_cpu_limit:  # the meter has killed it
            kind, message = "timeout", self._out_of_cpu_time()
        elif kind == "crashed" and meter.is_past_deadline:
            kind, message = "timeout", self._out_of_time()
        result = Result(output=await self._guest.discard(), error=SnippetError(kind, message))
        return replace(
            result, cpu_time=meter.cpu_time, peak_memory=meter.peak_memory, duration=meter.duration
        )

    def _out_of_time(self) -> str:
        return f"the snippet ran past its timeout of {self._timeout:g} s"

    def _out_of_cpu_time(self) -> str:
        return f"the snippet ran past its limit of {self._cpu:g} s of CPU time"

    def _out_of_memory(self) -> str:
        if not (limit := self._guest.limits.memory):
            return "the snippet ran out of memory"
        text = f"the snippet ran out of memory (the limit is {limit / bounds.MB:.0f} MB)"
        if (inputs := sum(map(len, self._guest.saved.inputs.packed.values()))) > limit / 8:
            size = f"{inputs / bounds.MB:.0f} MB"
            return f"{text}. Its inputs take {size}, and need a few times that to be loaded"
        return text

    def _explain(self, cause: GuestLost) -> str:
        if str(cause) == DIED and self._guest.config.packages and self._guest.limits.memory:
            return f"{cause}. Some packages, such as polars, crash when they run out of memory"
        return str(cause)


def _as_logged(call: OpenCall) -> log.Called:
    """Encode a call's arguments again. Call it through `in_slices`."""
    arguments = memoryview(pack(call.args) + pack(call.kwargs))
    return log.Called(call.number, call.name, bool(call.ticket), arguments)
