"""Takes one run from its request to its result, within its limits on time."""

import math
import time
from dataclasses import replace
from hashlib import sha256

import anyio
import anyio.lowlevel

from sandbox._host.base.errors import GuestLost, violation
from sandbox._host.base.slices import in_slices
from sandbox._host.process.guest_process import DIED, GuestProcess
from sandbox._host.process.inbox import Dropped, Received
from sandbox._host.process.output_stream import OutputCallback, OutputStream
from sandbox._host.session.call_server import CallServer, is_request
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import OpenCall
from sandbox._host.session.run_replay import needs_lost_variable
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import Paused
from sandbox._host.state.logged_calls import outcome_of
from sandbox._host.values.plain import pack
from sandbox._host.values.result import ErrorKind, Result, SnippetError, Suspended, error_from
from sandbox._wire import bounds
from sandbox._wire.messages import Done, LostVariableRead, Run, SkipTime


class Execution:
    def __init__(
        self, guest: SessionGuest, calls: CallServer, timeout: float | None, cpu: float | None
    ) -> None:
        self._guest = guest
        self._calls = calls
        self._timeout = timeout
        self._cpu = cpu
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
            self._guest.process.meter.set_time_left(seconds)

    async def run(self, process: GuestProcess, request: Run | None) -> Result:
        """Send the request to a guest that is ready, and answer its calls until it has ended.

        With no request, it goes on with the run that the guest is in.
        """
        guest, calls = self._guest, self._calls
        guest.memory, guest.files.may_have_changed = calls.memory, guest.config.folder
        process.on_readings = guest.log.read
        meter = process.meter
        seconds = math.inf if self._timeout is None else self._timeout
        meter.start(self._cpu, seconds)
        try:
            if request:
                guest.send(calls.progress.interface, request)
            elif (since := calls.progress.suspended_at) is not None:
                process.send(SkipTime(time.monotonic() - since))
            ends_at = time.monotonic() + seconds
            message = await process.receive_if_quick() if request else None
            if type(message) is Done:  # so that a quick run does not pay for setting a timer
                guest.restock_spares()
                meter.stop()
                return await self._result_from(process, message)
            with anyio.move_on_after(ends_at - time.monotonic()) as self._deadline:
                if self._is_stopped:
                    self._deadline.cancel()
                if request and not message:
                    message = await process.wait_for_message(calls.memory)
                guest.restock_spares()
                if message is None or is_request(message):
                    message = await calls.serve(process, message)
                meter.stop()
                if message is None:
                    raise await self._suspend(process)
                return await self._result_from(process, message)
        except GuestLost as cause:
            meter.stop()
            return await self._kill(process, "crashed", self._explain(cause))
        self._guest.check_open()
        return await self._kill(process, "timeout", self._out_of_time())

    async def run_streaming(
        self, process: GuestProcess, request: Run | None, on_output: OutputCallback
    ) -> Result:
        """Do as `run` does, and pass the output to a callback as it arrives."""
        if request:
            request.streams_output = True
        process.stream = OutputStream(on_output)
        try:
            async with process.stream.running():
                result = await self.run(process, request)
        finally:
            process.stream = None
        return result

    async def _suspend(self, process: GuestProcess) -> Suspended:
        log, progress = self._guest.log, self._calls.progress
        if not log.keeps_calls:  # some arguments may have been too large to log
            log.set_open_calls(await in_slices(list, map(as_logged, progress.open)))
        self._guest.suspended, progress.suspended_at = progress, time.monotonic()
        output = process.take_output(run_goes_on=True)
        log.note(Paused(sha256(output.encode()).digest()))
        return Suspended([call.number for call in progress.open], output, progress.take_images())

    async def _result_from(self, process: GuestProcess, done: Received) -> Result:
        meter = process.meter
        if meter.is_past_cpu_limit:
            return await self._kill(process, "timeout", self._out_of_cpu_time())
        if meter.is_past_deadline:
            return await self._kill(process, "timeout", self._out_of_time())
        if isinstance(done, LostVariableRead):
            problem = f"the snippet cannot be continued, because {needs_lost_variable(done)}"
            return await self._kill(process, "crashed", problem)
        if isinstance(done, Dropped) and done.kind is Done:
            problem = f"the snippet's value was dropped: {done.error}"
            return await self._kill(process, "memory", problem)
        if not isinstance(done, Done):
            raise violation("a message out of turn")
        if done.failure and done.failure.kind == "memory":
            return await self._kill(process, "memory", self._out_of_memory())
        outcome = outcome_of(done, self._calls.halted, self._calls.progress.calls)
        assigned = self._guest.save_after(done, outcome)
        return Result(
            done.value,
            process.take_output(),
            error_from(done.failure) if done.failure else None,
            assigned=assigned,
            cpu_time=meter.cpu_time,
            peak_memory=meter.peak_memory,
            duration=meter.duration,
        )

    async def _kill(self, process: GuestProcess, kind: ErrorKind, message: str) -> Result:
        meter = process.meter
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


def as_logged(call: OpenCall) -> log.Called:
    """Encode a call's arguments again. Call it through `in_slices`."""
    arguments = memoryview(pack(call.args) + pack(call.kwargs))
    return log.Called(call.number, call.name, bool(call.ticket), arguments)
