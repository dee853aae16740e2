"""Takes one run from its request to its result, within its limits on time."""

import time
from contextlib import nullcontext
from dataclasses import replace
from hashlib import sha256

from sandbox._host.base.errors import GuestLost, violation
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import CallHandler
from sandbox._host.process.guest_process import DIED
from sandbox._host.process.inbox import Dropped, Received
from sandbox._host.process.output import OutputCallback
from sandbox._host.session.call_server import CallServer
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import OpenCall, RunProgress
from sandbox._host.session.replay import CANNOT_CONTINUE, needs_lost_variable
from sandbox._host.state.log_entries import Called, RunSuspended
from sandbox._host.state.logged_calls import outcome_of
from sandbox._host.values.plain import pack
from sandbox._host.values.result import Result, SnippetError, Suspended, error_from
from sandbox._wire import bounds
from sandbox._wire.messages import Done, LostVariableRead, RunCode, SkipTime


class Execution:
    def __init__(
        self,
        guest: SessionGuest,
        handler: CallHandler,
        progress: RunProgress,
        memory: MemoryAccount,
        cpu: float | None,
    ) -> None:
        """The guest must be ready. Without `cpu`, the sandbox's limit holds."""
        assert guest.process
        self._guest, self._process = guest, guest.process
        self._progress, self._memory = progress, memory
        self._calls = CallServer(guest, handler, progress, memory)
        self._cpu = cpu or guest.limits.cpu

    async def run(self, request: RunCode | None, on_output: OutputCallback | None) -> Result:
        """Run the request, or with none, resume the run that the guest is in.

        Any exception but `Suspended` kills the guest.
        """
        guest, progress, output = self._guest, self._progress, self._process.output
        if on_output is None:
            output.allow_batches()
        try:
            async with nullcontext() if on_output is None else output.streamed_to(on_output):
                result = await self._run(request)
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
        if progress.images:
            media = progress.take_images()
            result = replace(result, media=media, images=[m for m in media if m.is_image])
        return await guest.report(result)

    async def _run(self, request: RunCode | None) -> Result:
        """Send the code, answer its calls until it ends or its deadline passes, and save."""
        guest, process, progress = self._guest, self._process, self._progress
        guest.mark_running(self._memory)
        process.meter.start(self._cpu, guest.timeout)
        try:
            if request:
                guest.send(progress.interface, request)
            elif progress.suspended_at is not None:
                process.send(SkipTime(time.monotonic() - progress.suspended_at))

            message = await process.receive_if_quick() if request else None
            if type(message) is Done:  # so that a quick run does not pay for setting a timer
                guest.restock_spares()
                return await self._save(message)

            with guest.until_deadline(process.meter.time_left):
                if request and not message:
                    message = await process.wait_for_message(self._memory)
                guest.restock_spares()
                if not (message := await self._calls.serve(process, message)):
                    raise await self._suspend()
                return await self._save(message)
        except GuestLost as cause:
            process.meter.stop()
            # If it is past a limit, it is the meter that has killed it.
            return await self._kill(self._past_a_limit() or self._crash(cause))

        # The deadline has passed, or the session was closed.
        guest.check_open()
        return await self._kill(self._out_of_time())

    async def _suspend(self) -> Suspended:
        self._process.meter.stop()
        log, progress = self._guest.log, self._progress
        if not log.keeps_calls:  # some arguments may have been too large to log
            log.set_open_calls(await in_slices(list, map(_as_logged, progress.open.values())))
        self._guest.suspend(progress)
        output = self._process.output.take(will_resume=True)
        log.note(RunSuspended(sha256(output.encode()).digest()))
        return Suspended(list(progress.open), output, progress.take_images())

    async def _save(self, done: Received) -> Result:
        """Keep the variables of a run that has ended within its limits, and return its result."""
        self._process.meter.stop()
        if error := self._past_a_limit() or self._fatal_error_in(done):
            return await self._kill(error)
        if not isinstance(done, Done):
            raise violation("a message out of turn")
        outcome = outcome_of(done, self._calls.halted, self._progress.calls)
        assigned = self._guest.save_after(done, outcome)
        error = error_from(done.failure) if done.failure else None
        return self._result(done.value, self._process.output.take(), error, assigned)

    async def _kill(self, error: SnippetError) -> Result:
        return self._result(None, await self._guest.discard(), error, [])

    def _result(
        self, value: object, output: str, error: SnippetError | None, assigned: list[str]
    ) -> Result:
        meter = self._process.meter
        return Result(
            value,
            output,
            error,
            assigned=assigned,
            cpu_time=meter.cpu_time,
            peak_memory=meter.peak_memory,
            duration=meter.duration,
        )

    def _past_a_limit(self) -> SnippetError | None:
        if self._process.meter.is_past_cpu_limit:
            problem = f"the snippet ran past its limit of {self._cpu:g} s of CPU time"
            return SnippetError("timeout", problem)
        return self._out_of_time() if self._process.meter.is_past_deadline else None

    def _fatal_error_in(self, last: Received) -> SnippetError | None:
        if type(last) is Done and last.failure and last.failure.kind == "memory":
            return SnippetError("memory", self._out_of_memory())
        if type(last) is Dropped and last.kind is Done:
            return SnippetError("memory", f"the snippet's value was dropped: {last.error}")
        if type(last) is LostVariableRead:
            return SnippetError("crashed", CANNOT_CONTINUE + needs_lost_variable(last))
        return None

    def _out_of_time(self) -> SnippetError:
        problem = f"the snippet ran past its timeout of {self._guest.timeout:g} s"
        return SnippetError("timeout", problem)

    def _out_of_memory(self) -> str:
        if not (limit := self._guest.limits.memory):
            return "the snippet ran out of memory"
        text = f"the snippet ran out of memory (the limit is {limit / bounds.MB:.0f} MB)"
        if (inputs := sum(map(len, self._guest.saved.inputs.packed.values()))) > limit / 8:
            size = f"{inputs / bounds.MB:.0f} MB"
            return f"{text}. Its inputs take {size}, and need a few times that to be loaded"
        return text

    def _crash(self, cause: GuestLost) -> SnippetError:
        problem = str(cause)
        if self._guest.files.take_out_of_threads():
            problem = (
                "the snippet needed another thread, and the host has reached its limit on "
                "processes and threads (ulimit -u, or a container's limit on pids)"
            )
        if problem == DIED and self._guest.config.packages and self._guest.limits.memory:
            problem += ". Some packages, such as polars, crash when they run out of memory"
        return SnippetError("crashed", problem)


def _as_logged(call: OpenCall) -> Called:
    """Encode a call's arguments again. Call it through `in_slices`."""
    arguments = memoryview(pack(call.args) + pack(call.kwargs))
    return Called(call.number, call.name, bool(call.ticket), arguments)
