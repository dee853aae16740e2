"""A sandbox's variables and runs, across however many processes that takes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import anyio

from sandbox._host import forks
from sandbox._host.calls import Host
from sandbox._host.errors import SandboxError
from sandbox._host.exchange import Exchange
from sandbox._host.frames import WorkerLost, violation
from sandbox._host.limits import Limits
from sandbox._host.process import Process
from sandbox._host.request import request_for
from sandbox._host.result import ErrorKind, Result, SnippetError
from sandbox._host.variables import Variables
from sandbox._wire import bounds
from sandbox._wire.messages import (
    Call,
    Done,
    Image,
    Interface,
    Open,
    Restored,
    Run,
    Saved,
    Survey,
    Surveyed,
    ToHost,
)

# Starting, saving and restoring are not the snippet's doing, so they have a clock of their own.
_HOUSEKEEPING_SECONDS = 10


class Session:
    """Runs one snippet at a time. It starts a process when it needs one."""

    def __init__(self, image: Image, interface: Interface, limits: Limits) -> None:
        self._image = image
        self._interface = interface
        self._limits = limits
        self._process: Process | None = None
        self._declared = False
        self._needs_restore = False
        self._snapshot = b""
        self._unsaved: list[str] = []
        self._snapshot_due = False
        self._runs = 0
        self._closed = False
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        self._clock: anyio.CancelScope | None = None

    async def run(
        self, code: str, host: Host, inputs: Mapping[str, object] | None = None
    ) -> Result:
        request = request_for(code, inputs)
        if isinstance(request, SnippetError):
            return Result(error=request)
        exchange = Exchange(host, self._interface)
        lost: list[str] = []
        async with self._one_at_a_time:
            try:
                process, lost = await self._make_ready()
                result = await self._run(process, request, exchange)
            except WorkerLost as cause:
                result = await self._kill("crashed", str(cause))
            except BaseException:
                # A snapshot on its way is still good: nothing has run since.
                if not self._snapshot_due:
                    await self._discard()
                raise
        if exchange.halted:  # it has ended as it was told to, even if that took a kill
            result = replace(result, error=None)
        return replace(result, lost=sorted({*lost, *result.lost})) if lost else result

    def redeclare(self, image: Image, interface: Interface, limits: Limits) -> None:
        """Change what snippets can call, between runs. The variables stay if the process can."""
        if (image, limits.memory) != (self._image, self._limits.memory):
            self.reset()
        self._declared = self._declared and interface == self._interface
        self._image, self._interface, self._limits = image, interface, limits

    @property
    def variables(self) -> Variables | None:
        """As the last run left them, once `settle` has returned."""
        if self._snapshot or self._unsaved:
            return Variables(self._image.language, self._snapshot, self._unsaved)
        return None

    def adopt(self, variables: Variables) -> None:
        """Go on from another session's variables. No run may be under way."""
        self.reset()
        self._snapshot, self._unsaved = variables.snapshot, variables.unsaved

    async def settle(self) -> None:
        """Wait for a large snapshot, which follows its run's result."""
        if self._snapshot_due:
            async with self._one_at_a_time:
                with suppress(WorkerLost):  # the next run will find that out, and report it
                    await self._collect_snapshot()

    async def park(self) -> None:
        """Give up the process, if the next run would be none the wiser."""
        async with self._one_at_a_time:
            with suppress(WorkerLost):  # the next run will find that out, and report it
                await self._collect_snapshot()
                if (process := self._process) and process.at_rest and not self._unsaved:
                    process.send(Survey())
                    if await _housekeeping(process) == Surveyed(pristine=True):
                        self._process = None
                        process.close()

    async def close(self) -> None:
        """End it for good, with any run that is under way."""
        self._closed = True
        if self._one_at_a_time.locked():
            if self._clock:
                self._clock.cancel()
            with anyio.CancelScope(shield=True):
                async with self._one_at_a_time:
                    pass
        self.reset()

    async def start(self) -> Process:
        self._check_open()
        if self._process is None:
            self._process = await Process.start(self._image, self._limits.memory or 0)
            self._declared, self._needs_restore = False, bool(self._snapshot)
        return self._process

    def reset(self) -> None:
        """End the process and forget the variables. No run may be under way."""
        if self._process:
            self._process.close()
        self._process, self._snapshot, self._unsaved, self._snapshot_due = None, b"", [], False
        self._runs = 0

    def _take_lost(self) -> list[str]:
        """The variables that went with a process and have not been reported yet."""
        if self._process:
            return []
        lost, self._unsaved = self._unsaved, []
        return lost

    async def _make_ready(self) -> tuple[Process, list[str]]:
        """Have a live process that holds the variables, with a copy of them safe on the host."""
        await self._collect_snapshot()
        if self._process and not self._process.at_rest:
            await self._discard()
        lost = self._take_lost()
        process = await self.start()
        if self._needs_restore:
            self._declared, self._needs_restore = True, False
            process.send(Open(self._interface, self._snapshot))
            if not isinstance(await _housekeeping(process), Restored):
                self._snapshot = b""
                raise WorkerLost("the variables could not be restored, and are all lost")
        self._check_open()
        return process, lost

    async def _collect_snapshot(self) -> None:
        if self._process and self._snapshot_due:
            saved = await _housekeeping(self._process)
            if not isinstance(saved, Saved):
                raise WorkerLost(
                    "the sandbox's process died before it had saved the previous run's variables, "
                    "so they are as that run found them; this snippet was not run"
                )
            self._keep(saved)

    def _check_open(self) -> None:
        if self._closed:
            raise SandboxError("this sandbox is closed: make a new one")

    async def _run(self, process: Process, request: Run, exchange: Exchange) -> Result:
        request.number = self._runs = self._runs + 1
        first, self._declared = not self._declared, True
        process.send(*([Open(self._interface, b"")] if first else []), request)
        with anyio.move_on_after(self._limits.timeout) as self._clock:
            message = await process.receive()
            if first:  # not sooner, or the fork would take the CPU from this run
                forks.restock(self._image, self._limits.memory or 0)
            if isinstance(message, Call):
                message = await exchange.serve(process, message)
            return await self._conclude(process, message)
        self._check_open()
        return await self._kill(
            "timeout", f"the snippet ran past its timeout of {self._limits.timeout:g} s"
        )

    async def _conclude(self, process: Process, done: ToHost) -> Result:
        if not isinstance(done, Done):
            raise violation("a message out of turn")
        if done.failure and done.failure.kind == "memory":
            limit = self._limits.memory
            return await self._kill(
                "memory",
                "the snippet ran out of memory"
                + (f" (the limit is {limit / bounds.MB:.0f} MB)" if limit else ""),
            )
        self._snapshot_due = True
        if done.saved:
            self._keep(done.saved)
        error = None
        if failure := done.failure:
            message = failure.message[: 2 * bounds.MESSAGE_LENGTH]
            error = SnippetError(failure.kind, message, failure.line)
        return Result(done.value, process.take_output(), error, assigned=done.assigned)

    def _keep(self, saved: Saved) -> None:
        if saved.snapshot is not None:
            # The slack is for the list that holds the variables.
            if len(saved.snapshot) > bounds.SNAPSHOT_SIZE + bounds.KB:
                raise violation("variables past the size limit")
            self._snapshot = saved.snapshot
        self._unsaved, self._snapshot_due = saved.lost, False

    async def _kill(self, kind: ErrorKind, message: str) -> Result:
        output = await self._discard()
        return Result(output=output, error=SnippetError(kind, message), lost=self._take_lost())

    async def _discard(self) -> str:
        process, self._process, self._snapshot_due = self._process, None, False
        if process is None:
            return ""
        await process.kill_and_wait()
        return process.take_output()


async def _housekeeping(process: Process) -> ToHost | None:
    try:
        with anyio.fail_after(_HOUSEKEEPING_SECONDS):
            return await process.receive()
    except (TimeoutError, WorkerLost):
        return None
