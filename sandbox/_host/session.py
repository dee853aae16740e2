"""A sandbox's variables and runs, across however many processes that takes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
from msgspec import Raw

from sandbox._host import forks
from sandbox._host.calls import CallFailed, EndSnippet, Host
from sandbox._host.concurrency import task_group
from sandbox._host.errors import SandboxError
from sandbox._host.frames import WorkerLost, violation
from sandbox._host.limits import Limits
from sandbox._host.process import DIED, Process
from sandbox._host.result import ErrorKind, Result, SnippetError
from sandbox._wire import bounds
from sandbox._wire.messages import (
    Call,
    Done,
    Halt,
    Image,
    Interface,
    Message,
    Open,
    Raise,
    Restored,
    Return,
    Run,
    Saved,
    Survey,
    Surveyed,
    ToHost,
)
from sandbox._wire.packing import pack
from sandbox._wire.values import plain

# Starting, saving and restoring are not the snippet's doing, so they have a clock of their own.
_HOUSEKEEPING_SECONDS = 10
_SECONDS_TO_HALT = 1
_WATCH_INTERVAL = 0.25
_NO_INPUTS = Raw(pack([]))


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
        self._halted = False
        self._closed = False
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        self._clock: anyio.CancelScope | None = None

    async def run(
        self, code: str, host: Host, inputs: Mapping[str, object] | None = None
    ) -> Result:
        request = _request(code, inputs)
        if isinstance(request, SnippetError):
            return Result(error=request)
        async with self._one_at_a_time:
            self._halted = False
            try:
                process, lost = await self._make_ready()
                result = await self._run(process, request, host)
            except WorkerLost as cause:
                return await self._kill("crashed", str(cause))
            except BaseException:
                # A snapshot on its way is still good: nothing has run since.
                if not self._snapshot_due:
                    await self._discard()
                raise
        return replace(result, lost=sorted({*lost, *result.lost})) if lost else result

    def redeclare(self, image: Image, interface: Interface, limits: Limits) -> None:
        """Change what snippets can call, between runs. The variables stay if the process can."""
        if (image, limits.memory) != (self._image, self._limits.memory):
            self.reset()
        self._declared = self._declared and interface == self._interface
        self._image, self._interface, self._limits = image, interface, limits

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

    async def _run(self, process: Process, request: Run, host: Host) -> Result:
        first, self._declared = not self._declared, True
        process.send(*([Open(self._interface, b"")] if first else []), request)
        with anyio.move_on_after(self._limits.timeout) as self._clock:
            message = await process.receive()
            if first:  # not sooner, or the fork would take the CPU from this run
                forks.restock(self._image, self._limits.memory or 0)
            if isinstance(message, Call):
                message = await self._serve(process, message, host)
            return await self._conclude(process, message)
        self._check_open()
        return await self._kill(
            "timeout", f"the snippet ran past its timeout of {self._limits.timeout:g} s"
        )

    async def _serve(self, process: Process, message: ToHost, host: Host) -> ToHost:
        finished = anyio.CancelScope()
        async with task_group() as tasks:
            tasks.start_soon(_watch, process, host, finished)
            while isinstance(message, Call) and not self._halted:
                process.send(await self._answer(message, host))
                if self._halted:
                    with anyio.move_on_after(_SECONDS_TO_HALT):
                        message = await process.receive()
                else:
                    message = await process.receive()
            finished.cancel()
        return message

    async def _answer(self, call: Call, host: Host) -> Message:
        if call.name not in self._interface.functions:
            raise violation("a call to a function that it was not given")
        if not (isinstance(call.args, list) and _is_keywords(call.kwargs)):
            raise violation("a malformed call")
        try:
            return _reply(await host.call(call.name, call.args, call.kwargs), call.name)
        except CallFailed as failure:
            return failure.reply
        except EndSnippet:
            self._halted = True
            return Halt()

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
        # A snippet that was told to end has ended, even if it took a kill.
        error = None if self._halted else SnippetError(kind, message)
        return Result(output=output, error=error, lost=self._take_lost())

    async def _discard(self) -> str:
        process, self._process, self._snapshot_due = self._process, None, False
        if process is None:
            return ""
        await process.kill_and_wait()
        return process.take_output()


def _request(code: str, inputs: Mapping[str, object] | None) -> Run | SnippetError:
    if not isinstance(code, str):
        raise TypeError(f"code must be text, not {type(code).__name__}")
    try:
        source = code[: bounds.CODE_SIZE + 2].removeprefix("\ufeff").encode()
    except UnicodeEncodeError:
        return SnippetError("syntax", "the code holds a lone surrogate, which is not valid text")
    if len(source) > bounds.CODE_SIZE:
        limit = bounds.CODE_SIZE // bounds.KB
        return SnippetError("refused", f"the code is longer than the limit of {limit} kB")
    return Run(source, Raw(pack(plain_inputs(inputs))) if inputs else _NO_INPUTS)


def plain_inputs(inputs: Mapping[str, object]) -> list[Any]:
    """Copies of the inputs, as `[name, value]` pairs."""
    for name in inputs:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"the input {name!r} needs a name that a variable could have")
    pairs: list[Any] = plain(list(inputs.items()), outer_levels=2)
    return pairs


def _reply(value: object, name: str) -> Return | Raise:
    try:
        return Return(Raw(pack(plain(value))))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        return CallFailed(kind(f"the result of {name} cannot enter the sandbox: {error}")).reply


def _is_keywords(kwargs: Any) -> bool:
    return isinstance(kwargs, dict) and all(isinstance(name, str) for name in kwargs)


async def _housekeeping(process: Process) -> ToHost | None:
    try:
        with anyio.fail_after(_HOUSEKEEPING_SECONDS):
            return await process.receive()
    except (TimeoutError, WorkerLost):
        return None


async def _watch(process: Process, host: Host, finished: anyio.CancelScope) -> None:
    """While the run is busy in a host function, notice a dead worker or a cancellation."""
    try:
        with finished:
            # Polled, because only one task at a time may wait on the socket.
            while True:
                await anyio.sleep(_WATCH_INTERVAL)
                if process.gone:
                    raise WorkerLost(DIED)
    finally:
        if not finished.cancel_called:
            process.kill()
            host.abandon()
