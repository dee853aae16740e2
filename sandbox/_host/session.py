"""`Session`: runs a sandbox's snippets, and restores its variables when its guest is replaced."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio

from sandbox._host.call_server import CallServer, is_request
from sandbox._host.calls import CallHandler
from sandbox._host.errors import SandboxError
from sandbox._host.fork_server import Allowance
from sandbox._host.fork_servers import servers
from sandbox._host.frames import GuestLost, violation
from sandbox._host.guest_config import checked_config, with_folder
from sandbox._host.inbox import Dropped, Received
from sandbox._host.limits import Limits
from sandbox._host.memory import MemoryAccount
from sandbox._host.process import DIED, GuestProcess
from sandbox._host.request import pack_inputs, run_message, source_of
from sandbox._host.result import ErrorKind, Result, SnippetError
from sandbox._host.session_files import SessionFiles
from sandbox._host.session_lock import SessionLock
from sandbox._host.slices import in_slices
from sandbox._host.snapshots import MAX_NAMES, SavedVariables
from sandbox._host.variables import Variables
from sandbox._wire import bounds
from sandbox._wire.messages import (
    CheckState,
    Done,
    Interface,
    Isolation,
    Language,
    Open,
    Restored,
    Run,
    Saved,
    StateChecked,
)
from sandbox._wire.text import cut

# Saving and restoring variables is not the snippet's work, so it does not count towards the run's
# timeout. It has this limit instead.
_SECONDS_TO_SAVE_OR_RESTORE = 10


class Session:
    """Runs snippets one at a time, and keeps their variables from one process to the next.

    It starts a confined process, called a guest, whenever it needs one. Use it on one event loop.

    Args:
        language: The language of the snippets.
        limits: The time and memory that snippets may use. The default is `Limits()`.
        allow_imports: Modules that Python snippets may import, beyond the standard ones.
        isolation: `"process"` goes without the kernel's confinement.
        prelude: A file of trusted code in `language`, which defines the adapters that an
            `Interface` can name.
        variables: Another session's `variables`, to start from.
        files: Gives the session a working folder with these files, as `add_files` does.
        dataframes: Whether Python snippets can import pandas, numpy and pyarrow, and DataFrames,
            Series and arrays cross as themselves. It needs the `data` extra.

    Raises:
        TypeError: `allow_imports` is one string, not a list of them.
        ValueError: An option is not valid for the language.
        SandboxError: This platform cannot run a sandbox.
    """

    def __init__(
        self,
        language: Language = "lua",
        *,
        limits: Limits | None = None,
        allow_imports: Iterable[str] = (),
        isolation: Isolation = "kernel",
        prelude: Path | None = None,
        variables: Variables | None = None,
        files: Mapping[str, bytes] | None = None,
        dataframes: bool = False,
    ) -> None:
        self._config = checked_config(language, isolation, allow_imports, prelude, dataframes)
        if variables and variables.dataframes and not self._config.dataframes:
            raise SandboxError("the saved variables hold DataFrames, which need dataframes=True")
        self._limits = limits or Limits()
        self._files = SessionFiles(self._limits.disk)
        self._allowance = Allowance(self._limits.memory or 0)
        """What the current process was started with."""
        if files is not None:
            self.add_files(files)
        servers.get().warm(self._config)
        self._process: GuestProcess | None = None
        self._declared: Interface | None = None
        """The names that the current process has been told to define."""
        self._needs_restore = False
        self._saved = SavedVariables(variables)
        self._memory = MemoryAccount()
        """The account that the last run was given."""
        self._assigned: list[str] = []
        """The variables that the last run set."""
        self._snapshot_due = False
        """Whether the guest has yet to send the snapshot of its last run."""
        self._runs = 0
        self._closed = False
        self._one_at_a_time = SessionLock()
        self._deadline: anyio.CancelScope | None = None

    @property
    def isolation(self) -> Isolation:
        """The isolation in force: `"kernel"`, or `"process"` if the kernel confines nothing."""
        return self._config.isolation

    async def run(
        self,
        code: str,
        handler: CallHandler,
        inputs: Mapping[str, object] | None = None,
        *,
        timeout: float | None = None,
        memory: MemoryAccount | None = None,
    ) -> Result:
        """Run a snippet. At its deadline, or if this is cancelled, its process is killed.

        Args:
            code: The snippet's source.
            handler: Defines the host's names for this run, and answers the calls to them.
            inputs: Values that are copied into variables of these names before it runs.
            timeout: Seconds for this run, in place of the limits' timeout. `math.inf` lifts it.
            memory: Counts what the host holds for this run, and for the variables that it leaves.
                A call's arguments are given back when the call has been answered.
                What the snippet's value takes is left for you to give back.

        Returns:
            The snippet's value, what it printed, and its error if it had one.

        Raises:
            TypeError: The code is not text, or an input is not plain data.
            ValueError: An input is past a limit, or its name is not one that a variable could have.
            SandboxError: The session is closed, or this machine cannot start or confine it.
            SandboxUnavailable: No process can be had at the moment.
        """
        source = source_of(code)
        if isinstance(source, SnippetError):
            return Result(error=source)
        if timeout is None:
            timeout = self._limits.timeout
        at_once = self._limits.max_concurrent_calls
        calls = CallServer(handler, memory or MemoryAccount(), self._config.dataframes, at_once)
        async with self._one_at_a_time:
            packed = await in_slices(self._packed, inputs) if inputs else {}
            try:
                process = await self._make_ready(handler.interface)
                self._runs += 1
                request = run_message(source, self._saved.inputs.take_due() | packed, self._runs)
                result = await self._run(process, request, calls, timeout)
            except GuestLost as cause:
                result = await self._kill("crashed", self._explain(cause))
            except BaseException:
                # If the last run's snapshot has yet to arrive, this snippet was never sent. Keep
                # the guest in that case, because the snapshot is still valid.
                if not self._snapshot_due:
                    await self._discard()
                raise
            # A snippet that the handler ended has no error, even if its guest had to be killed.
            if calls.halted:
                result = replace(result, error=None)
            if self._config.folder:
                result = await self._files.collect(result, calls.memory)
            if self._saved.has_losses:
                lost, reset = self._saved.take_lost(), self._saved.inputs.take_reset()
                result = replace(result, lost=lost, reset=reset)
            if calls.images:
                result = replace(result, images=calls.images)
        return result

    @property
    def files(self) -> Mapping[str, bytes] | None:
        """The working folder's files as the last run left them, or `None` if there is no folder.

        It has those that were added since, and no caches or temporary files. A file's bytes are
        the same object for as long as the file is unchanged.
        """
        return self._files.as_bytes() if self._config.folder else None

    def add_files(self, files: Mapping[str, bytes]) -> None:
        """Have files put in the working folder before the next run, in place of any of their names.

        A session that has no folder gets one. That takes a new guest, so the next result's `lost`
        names the variables that are not data.

        Args:
            files: The bytes of each file, under its name relative to the folder.

        Raises:
            TypeError: A name is not text, or a value is not bytes.
            ValueError: A name leaves the folder, or the folder would be past the disk limit.
            SandboxError: This machine has no Landlock.
        """
        config = with_folder(self._config)
        self._files.add(files)
        self._config = config

    def add_inputs(self, packed: Mapping[str, bytes]) -> None:
        """Set variables before the next run, and keep them so that they outlive any kill.

        An input that is too large for a snapshot goes back to this value when the guest is
        replaced, and a result then names it in `reset`.

        Args:
            packed: What `pack_inputs` returned.
        """
        self._saved.add_inputs(packed)

    @property
    def variables(self) -> Variables | None:
        """The variables as the last run left them, or `None` if there are none.

        Await `wait_for_snapshot` first, or you may get the variables of the run before that one.
        """
        return self._saved.as_variables(self._config.language)

    async def wait_for_snapshot(self) -> None:
        """Wait until `variables` is up to date. A large snapshot arrives after its run's result."""
        if self._snapshot_due:
            async with self._one_at_a_time:
                with suppress(GuestLost):  # the next run will notice the lost guest
                    await self._collect_snapshot()

    async def park(self) -> None:
        """End the guest to save memory, unless it has state that the next run could not restore."""
        async with self._one_at_a_time:
            with suppress(GuestLost):  # the next run will notice the lost guest
                await self._collect_snapshot()
                is_saved = not (self._saved.unsaved or self._saved.is_refused)
                if (process := self._process) and process.is_idle and is_saved:
                    process.send(CheckState())
                    if await self._receive_or_none(process) == StateChecked(pristine=True):
                        self._process = None
                        process.close()

    async def close(self) -> None:
        """Kill the guest and stop any run that is under way. The session cannot be used again."""
        self._closed = True
        if self._one_at_a_time.locked():
            if self._deadline:
                self._deadline.cancel()
            try:
                with anyio.CancelScope(shield=True):
                    async with self._one_at_a_time:
                        pass
            finally:  # asyncio's own cancellation passes the shield, and the run may yet succeed
                if self._process:
                    self._process.kill()
        self.reset()
        await self._files.wait_until_removed()

    async def start(self) -> None:
        """Start the guest now, so that a failure to start is raised before the first run.

        Raises:
            SandboxError: The session is closed, or this machine cannot start or confine a guest.
            SandboxUnavailable: No process can be had at the moment.
        """
        self._check_open()
        if self._config.folder:
            await self._prepare_folder()
        if self._process is None:
            self._process = await GuestProcess.start(self._config, self._allowance)
            self._declared, self._needs_restore = None, bool(self._saved.snapshot)
            self._one_at_a_time.watch(self._process.connection)

    def reset(self) -> None:
        """Kill the guest and forget the variables and files. Do not call this during a run."""
        if self._process:
            self._process.close()
        self._saved.release()
        self._process, self._saved, self._snapshot_due = None, SavedVariables(), False
        self._runs = 0
        self._files.clear()

    def _packed(self, inputs: Mapping[str, object]) -> dict[str, bytes]:
        return pack_inputs(inputs, dataframes=self._config.dataframes)

    async def _prepare_folder(self) -> None:
        folder = await self._files.prepare()
        if folder != self._allowance.folder:
            await self._discard()
            self._allowance = Allowance(self._allowance.memory, self._limits.disk or 0, folder)

    async def _make_ready(self, interface: Interface) -> GuestProcess:
        """Make sure that a live guest holds the variables, and that the host has their snapshot."""
        await self._collect_snapshot()
        if self._process and not self._process.is_idle:
            await self._discard()
        await self.start()
        process = self._process
        assert process
        if self._needs_restore:
            self._declared, self._needs_restore = interface, False
            process.send(self._saved.opening(interface))
            if not isinstance(await self._receive_or_none(process), Restored):
                self._saved.lose_snapshot()
                raise GuestLost("the variables could not be restored, and are all lost")
        self._check_open()
        return process

    async def _collect_snapshot(self) -> None:
        if self._process and self._snapshot_due:
            saved = await self._receive_or_none(self._process)
            if not isinstance(saved, Saved | Dropped):
                raise GuestLost(
                    "the sandbox's process died, or the host forked, before the previous run's "
                    "variables were saved, so they are as that run found them; this snippet was "
                    "not run"
                )
            self._store_snapshot(saved)

    def _check_open(self) -> None:
        if self._closed:
            raise SandboxError("this sandbox is closed: make a new one")

    async def _run(
        self, process: GuestProcess, request: Run, calls: CallServer, timeout: float | None
    ) -> Result:
        self._memory = calls.memory
        request.max_concurrent_calls = self._limits.max_concurrent_calls
        if self._config.dataframes:
            request.room_for_dataframes = self._saved.room_for_dataframes(calls.memory)
        interface = calls.handler.interface
        first, self._declared = interface != self._declared, interface
        process.send(*([Open(interface, b"")] if first else []), request)
        with anyio.move_on_after(timeout) as self._deadline:
            message = await process.receive(calls.memory)
            # Spares are forked only after the guest's first reply, so as not to compete with this
            # run for the CPU. A guest with a folder cannot be forked before its folder is known.
            if first and not self._config.folder:
                servers.get().restock(self._config, self._allowance)
            if is_request(message):
                message = await calls.serve(process, message)
            return await self._result_from(process, message)
        self._check_open()
        return await self._kill("timeout", f"the snippet ran past its timeout of {timeout:g} s")

    async def _result_from(self, process: GuestProcess, done: Received) -> Result:
        if isinstance(done, Dropped) and done.kind is Done:
            return await self._kill("memory", f"the snippet's value was dropped: {done.error}")
        if not isinstance(done, Done):
            raise violation("a message out of turn")
        if done.failure and done.failure.kind == "memory":
            return await self._kill("memory", self._out_of_memory())
        self._snapshot_due, self._assigned = True, done.assigned[:MAX_NAMES]
        if done.saved:
            self._store_snapshot(done.saved)
        error = None
        if failure := done.failure:
            message = cut(failure.message, 2 * bounds.MESSAGE_LENGTH)
            error = SnippetError(failure.kind, message, failure.line)
        return Result(done.value, process.take_output(), error, assigned=self._assigned)

    def _out_of_memory(self) -> str:
        if not (limit := self._limits.memory):
            return "the snippet ran out of memory"
        text = f"the snippet ran out of memory (the limit is {limit / bounds.MB:.0f} MB)"
        if (inputs := sum(map(len, self._saved.inputs.packed.values()))) > limit / 8:
            size = f"{inputs / bounds.MB:.0f} MB"
            return f"{text}. Its inputs take {size}, and need a few times that to be loaded"
        return text

    def _store_snapshot(self, saved: Saved | Dropped) -> None:
        self._saved.update(saved, self._assigned, self._memory)
        self._snapshot_due = False

    def _explain(self, cause: GuestLost) -> str:
        if str(cause) == DIED and self._config.packages and self._limits.memory:
            return f"{cause}. Some packages, such as polars, crash when they run out of memory"
        return str(cause)

    async def _kill(self, kind: ErrorKind, message: str) -> Result:
        return Result(output=await self._discard(), error=SnippetError(kind, message))

    async def _discard(self) -> str:
        process, self._process, self._snapshot_due = self._process, None, False
        self._saved.lose_guest()
        if process is None:
            return ""
        await process.kill_and_wait()
        return process.take_output()

    async def _receive_or_none(self, process: GuestProcess) -> Received | None:
        try:
            with (
                anyio.fail_after(_SECONDS_TO_SAVE_OR_RESTORE),
                MemoryAccount(self._memory) as memory,
            ):
                return await process.receive(memory)
        except (TimeoutError, GuestLost):
            return None
