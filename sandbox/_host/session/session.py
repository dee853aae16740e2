"""`Session`: runs a sandbox's snippets, and restores its variables when its guest is replaced."""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from sandbox._host.base.concurrency import run_in_thread
from sandbox._host.base.errors import GuestLost, SandboxError
from sandbox._host.base.limits import Limits
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.base.time_zones import check_timezone
from sandbox._host.files.changes import Changes
from sandbox._host.files.mounts import Mounted
from sandbox._host.functions.calls import CallHandler
from sandbox._host.process.fork_servers import servers
from sandbox._host.process.guest_config import checked_config
from sandbox._host.process.output import OutputCallback, check_callback
from sandbox._host.session.checking import CallCheck, Checker
from sandbox._host.session.execution import Execution
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.host_code import checked_host_code
from sandbox._host.session.progress import RunProgress
from sandbox._host.session.request import (
    FunctionCall,
    check_call,
    pack_arguments,
    pack_inputs,
    source_of,
)
from sandbox._host.session.resuming import give_up_run, resume_run
from sandbox._host.session.upgrade import OldState
from sandbox._host.state.dumps import pack_state
from sandbox._host.state.log_entries import Log, Unreplayable
from sandbox._host.state.snapshots import SessionState, Variables
from sandbox._host.values.plain import Marker
from sandbox._host.values.result import Replacement, Result, SnippetError
from sandbox._wire import bounds
from sandbox._wire.forking import Isolation, Language
from sandbox._wire.messages import PREFIX_WITH_DATAFRAMES, Interface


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
        log: That session's `log`, read at the same moment as its `variables` and `files`. With it,
            an unfinished run can be resumed, and `last_calls()` works. A damaged one is ignored.
        dataframes: Whether Python snippets can import pandas, numpy and pyarrow, and DataFrames,
            Series and arrays cross as themselves. It needs the `data` extra.
        setup: Source that each new guest runs before its variables are restored.
        modules: The source of each module that snippets can `import` or `require`, by its name.
        mounts: That session's `mounts`, which belong with its `files`.
        file_memory: Counts the files that snippets make, in place of each run's `memory`.
        timezone: The IANA name of the time zone that is local to snippets.

    Raises:
        TypeError: `allow_imports` is one string, or the setup or a module is not text.
        ValueError: An option is not valid for the language, or a source is too long. Or there is
            no such time zone.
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
        log: Log | None = None,
        dataframes: bool = False,
        setup: str | None = None,
        modules: Mapping[str, str] | None = None,
        mounts: Mapping[str, Mounted] | None = None,
        file_memory: MemoryAccount | None = None,
        timezone: str = "UTC",
    ) -> None:
        self._timezone = check_timezone(timezone)
        config = checked_config(language, isolation, allow_imports, prelude, dataframes)
        host_code = checked_host_code(setup, modules, config)
        state = SessionState(variables, files, log, mounts or {}, timezone)
        self._old = old = OldState(language, state) if OldState.is_old(state) else None
        has_frames = variables and variables.snapshot.startswith(PREFIX_WITH_DATAFRAMES)
        if (old.holds_dataframes if old else has_frames) and not config.dataframes:
            raise SandboxError("the saved variables hold DataFrames, which need dataframes=True")
        state = state._replace(variables=old.variables) if old else state
        self._guest = SessionGuest(config, limits or Limits(), host_code, state, file_memory)
        self._idle_memory = 0
        servers.get().warm(self._guest.config)
        self._time_left: float | None = None

    @property
    def isolation(self) -> Isolation:
        """The isolation in force: `"kernel"`, or `"process"` if that was asked for."""
        return self._guest.config.isolation

    async def run(
        self,
        code: str | FunctionCall,
        handler: CallHandler,
        inputs: Mapping[str, object] | None = None,
        *,
        timeout: float | None = None,
        memory: MemoryAccount | None = None,
        cpu: float | None = None,
        on_output: OutputCallback | None = None,
        check: CallCheck | None = None,
        marker: Marker | None = None,
    ) -> Result:
        """Run a snippet. At its deadline, or if this is cancelled, its process is killed.

        A run that is unfinished is abandoned first.

        Args:
            code: The snippet's source, or a `FunctionCall`.
            handler: Defines the host's names for this run, and answers the calls to them.
            inputs: Values that are copied into variables of these names before it runs.
            timeout: Seconds for this run, in place of the limits' timeout. `math.inf` lifts it.
            memory: Counts what the host holds for this run, and for the variables that it leaves.
                A call's arguments are given back when the call has been answered.
                What the snippet's value takes is left for you to give back.
            cpu: Seconds of CPU time for this run, in place of the limits'. `math.inf` lifts it.
            on_output: A sync or async function that gets the snippet's text as it is printed. If
                it raises, the snippet's process is killed and the exception is raised here.
            check: Has a snippet that may call the host checked first. If it has a sure mistake,
                none of it runs, and an error of the kind `"mistake"` lists all that were found.
            marker: Has Python mark the dates, times, durations and decimals in the snippet's value,
                and in the arguments of a call that ends it, for `Marker.restore`.

        Returns:
            The snippet's value, what it printed, and its error if it had one.

        Raises:
            TypeError: The code is not text, or an input is not plain data.
            ValueError: An input is past a limit, or its name is not one that a variable could have.
            SandboxError: The session is closed, or this machine cannot start or confine it. Or
                its setup failed.
            SandboxUnavailable: No process can be had at the moment.
            Suspended: The snippet can only wait for calls that the handler has suspended.
        """
        guest, call = self._guest, None
        if isinstance(code, FunctionCall):
            call, code = code, ""
            check_call(call, guest.config.language)
        source = source_of(code)
        if isinstance(source, SnippetError):
            return Result(error=source)
        check_callback(on_output)
        memory, interface = memory or MemoryAccount(), handler.interface
        async with guest:  # as `_in_use` does, which is slow for a trivial run
            await self._begin_use(memory)
            dataframes = guest.config.dataframes
            packed = {}
            if inputs:
                packed = await in_slices(partial(pack_inputs, inputs, dataframes=dataframes))
            function = call and (call.name, await in_slices(pack_arguments, call, dataframes))
            try:
                await guest.make_ready(interface, memory)
            except GuestLost as cause:
                return await guest.report(Result(error=SnippetError("crashed", str(cause))))
            guest.set_timeout(timeout)
            if check and not call:
                seconds = min(bounds.SECONDS_TO_CHECK, max(guest.timeout, 1))
                checker = Checker(guest, interface, check, packed, memory, seconds)
                if refusal := await checker.refusal(source):
                    return await guest.report(Result(error=refusal))
            prefix = marker.prefix if marker else b""
            request = guest.begin_run(source, packed, function, interface, prefix)
            request.streams_output = on_output is not None
            progress = RunProgress(interface, request.max_concurrent_calls)
            return await Execution(guest, handler, progress, memory, cpu).run(request, on_output)

    async def continue_run(
        self,
        handler: CallHandler,
        *,
        timeout: float | None = None,
        memory: MemoryAccount | None = None,
        cpu: float | None = None,
        on_output: OutputCallback | None = None,
        make_open_calls: bool = False,
    ) -> Result:
        """Resume the unfinished run: in its own guest, or by a replay if that guest is gone.

        Args:
            handler: Gets each call that has no answer in the log again, and then any new ones.
            timeout: Seconds for the rest of the run. The replay does not count.
            memory: As for `run`.
            cpu: Seconds of CPU time for the rest of the run.
            on_output: As for `run`. After a replay it gets only the first part of a long output.
            make_open_calls: Whether the handler gets the unanswered calls even if the snippet
                cannot be resumed. The next snippet then finds their answers in `last_calls()`.

        Returns:
            The run's result, without what `Suspended` has reported. If the snippet cannot be
            resumed, the run is abandoned, and the result has an error of the kind `"crashed"`.

        Raises:
            SandboxError: As for `run`, including `SandboxUnavailable` and `Suspended`.
        """
        guest, memory, self._time_left = self._guest, memory or MemoryAccount(), timeout
        async with self._in_use(memory):
            guest.check_open()
            if not guest.is_mid_run:
                problem = "the snippet cannot be continued: no snippet is unfinished"
                return await guest.report(Result(error=SnippetError("crashed", problem)))
            guest.set_timeout(self._time_left)
            try:
                progress = await resume_run(guest, handler.interface, memory)
            except Unreplayable as cause:
                problem = str(cause)
            else:
                return await Execution(guest, handler, progress, memory, cpu).run(None, on_output)
            error = await give_up_run(guest, problem, handler if make_open_calls else None, memory)
            return await guest.report(Result(error=error))

    def set_time_left(self, seconds: float) -> None:
        """Give the `continue_run` that is under way this many seconds from now."""
        self._time_left = seconds
        self._guest.set_timeout(seconds)

    async def abandon_run(self) -> None:
        """End the unfinished run, if there is one, as if it had been killed."""
        async with self._guest:
            if self._guest.is_mid_run:
                await self._guest.discard()
                await self._guest.collect_files_for_later()

    async def check(
        self,
        code: str,
        interface: Interface,
        *,
        inputs: Iterable[str] = (),
        calls: CallCheck | None = None,
    ) -> list[SnippetError]:
        """Find a snippet's syntax errors, refusals and sure mistakes, without running it.

        Args:
            code: The snippet's source.
            interface: The host's names, as the handler of a run would declare them.
            inputs: The names of the inputs that a run would be given.
            calls: Checks the arguments of its calls. Without it, only names are checked.

        Returns:
            The errors in the order of their lines, or an empty list.

        Raises:
            TypeError: The code is not text, or `inputs` is not a collection of names.
            SandboxError: As for `run`.
        """
        source = source_of(code)
        if isinstance(source, SnippetError):
            return [source]
        names = list(inputs)
        if isinstance(inputs, str) or not all(isinstance(name, str) for name in names):
            raise TypeError("inputs must be a list of names, or a map that has them as its keys")
        async with self._in_use():
            guest = self._guest
            if not guest.is_mid_run:
                return await Checker(guest, interface, calls, names, MemoryAccount()).errors(source)
            # The session's own guest cannot answer until its run has been continued.
            guest.check_open()
            state = SessionState(self.variables)
            other = SessionGuest(guest.config, guest.limits, guest.host_code, state)
            names += [*guest.saved.names, *guest.saved.unsaved]
            try:
                return await Checker(other, interface, calls, names, MemoryAccount()).errors(source)
            finally:
                other.reset()

    @property
    def files(self) -> Mapping[str, bytes] | None:
        """The working folder's files as the last run left them, or `None` if there is no folder.

        It has those that were added since, and no caches or temporary files. The mapping never
        changes, and a file's bytes are the same object for as long as the file is unchanged. Of a
        mount, it has only the files that snippets have changed.
        """
        return self._guest.files.as_bytes() if self._guest.config.folder else None

    def take_rewritten_files(self) -> dict[str, bytes]:
        """Return the files that have been written again with the same bytes, since the last call.

        They have not changed, so no result has them.
        """
        return self._guest.files.take_rewritten()

    @property
    def mounts(self) -> Mapping[str, Mounted]:
        """Each mount by its name, with the record of its changes."""
        return self._guest.files.mounts

    @property
    def removed_from_mounts(self) -> set[str]:
        """The names of the mounts' files that snippets have removed."""
        return self._guest.files.removed_from_mounts

    async def changes(self) -> dict[str, Changes]:
        """Return the changes in each writable mount, as of the last run's end."""
        return await self._guest.files.changes()

    def copy_of_mount(self, name: str) -> tuple[Mounted, dict[str, bytes]]:
        """Return what `add_files` needs to give another session a mount as it is at this moment.

        Call it through `in_slices`, while a run waits for its handler.

        Args:
            name: One of `mounts`.
        """
        return self._guest.files.as_it_is_now(name)

    def add_files(
        self, files: Mapping[str, bytes], mounts: Mapping[str, Mounted] | None = None
    ) -> None:
        """Have files put in the working folder before the next run, in place of any of their names.

        A session that has no folder gets one. That takes a new guest, so the next result's `lost`
        names any variables that cannot be brought back.

        Args:
            files: The bytes of each file, under its name relative to the folder.
            mounts: What `read_mounts` returned. One that the session already has keeps its changes,
                unless it comes with another session's. A new one takes a new guest.

        Raises:
            TypeError: A name is not text, or a value is not bytes.
            ValueError: A name leaves the folder, or the folder would be past the disk limit.
            SandboxError: This machine has no Landlock.
        """
        self._guest.add_files(files, mounts or {})

    def add_inputs(self, packed: Mapping[str, bytes]) -> None:
        """Set variables before the next run, and keep them so that they outlive any kill.

        An input that is too large for a snapshot goes back to this value when the guest is
        replaced, and a result then names it in `reset`.

        Args:
            packed: What `pack_inputs` returned.
        """
        self._guest.add_inputs(packed)

    @property
    def variables(self) -> Variables | None:
        """The variables as the last run left them, or `None` if there are none.

        Await `wait_for_snapshot` first, or you may get the variables of the run before that one.
        """
        saved = self._guest.saved.as_variables(self._guest.config.language)
        return self._old.as_stored(saved) if self._old else saved

    @property
    def log(self) -> Log | None:
        """The unfinished run and the previous one's calls, if any. It can be read during a run."""
        return self._guest.log.view

    @property
    def unfinished_code(self) -> str | None:
        """The source of the run in the middle of which the log ends, or `None` if there is none."""
        run = self._guest.log.unfinished
        return run.code.decode(errors="replace") if run and self._guest.is_mid_run else None

    @property
    def lost_after_restore(self) -> list[str]:
        """The variables that are known to be lost, and that the next result will name.

        If some then cannot be restored, that result names more.
        """
        return sorted(self._old.known_lost if self._old else self._guest.saved.lost)

    async def dump(self) -> bytes:
        """Return the variables, the files and the log in the form that `Sandbox.dump` gives.

        Raises:
            SandboxError: The session is closed.
        """
        async with self._in_use():
            self._guest.check_open()
            await self._guest.settle()
            self._guest.log.shorten()
            state = SessionState(self.variables, self.files, self.log, self.mounts, self._timezone)
        return await run_in_thread(partial(pack_state, self._guest.config.language, state))

    async def wait_for_snapshot(self) -> None:
        """Wait until `variables` and `log` are up to date. A large snapshot follows its result."""
        if self._guest.is_saving:
            async with self._guest:
                await self._guest.collect_snapshot_or_lose_all()

    async def park(self) -> None:
        """Bring `variables` and `files` up to date, and stop the guest until it is next needed."""
        async with self._guest:
            await self._guest.settle()
            if process := self._guest.process:
                process.connection.stop()
                self._idle_memory = process.meter.own_memory()

    @property
    def idle_memory(self) -> int:
        """The bytes that the guest held at `park`. It is 0 if it has been used or ended since."""
        return self._idle_memory if self._guest.process else 0

    @property
    def is_whole(self) -> bool:
        """Whether the snapshot has all the variables, and no run is suspended."""
        return not (self._guest.saved.unsaved or self._guest.log.unfinished)

    async def evict(self) -> None:
        """End a parked guest to free its memory. The next result reports that as it would a kill.

        A suspended run stays unfinished. This does nothing if the guest has been used since `park`.
        """
        if self.idle_memory:
            async with self._guest:
                if self.idle_memory:
                    await self._guest.end_process()

    async def prepare(
        self, interface: Interface, memory: MemoryAccount | None = None
    ) -> Replacement | None:
        """If the guest has been replaced since the last result, restore the variables now.

        Args:
            interface: The host's names, as the handler of the next run will declare them.
            memory: As for `run`.

        Returns:
            What was lost, which the next result names too. It is `None` if the guest has not been
            replaced, or if a run is unfinished.

        Raises:
            SandboxError: As for `start`.
        """
        guest = self._guest
        if guest.is_mid_run or not guest.is_replaced:
            return None
        async with self._in_use(memory):
            await guest.settle()
            with suppress(GuestLost):  # the next result names the variables that were lost
                await guest.make_ready(interface, memory)
        return Replacement(sorted(guest.saved.lost), sorted(guest.saved.inputs.reset))

    async def close(self) -> None:
        """Kill the guest and stop any run that is under way. The session cannot be used again."""
        await self._guest.close()
        self.reset()
        await self._guest.files.wait_until_removed()

    async def start(self, interface: Interface | None = None) -> None:
        """Start the guest now, so that a failure to start is raised before the first run.

        Args:
            interface: The host's names. If they are given, the setup runs now too.

        Raises:
            SandboxError: The session is closed, or this machine cannot start or confine a guest.
                Or the setup failed.
            SandboxUnavailable: No process can be had at the moment.
        """
        guest = self._guest
        if interface is None or not guest.host_code or guest.is_mid_run:
            await guest.start()
            return
        async with self._in_use():
            with suppress(GuestLost):  # the next result names the variables that were lost
                await guest.make_ready(interface)

    async def forget_variables(
        self, but: Collection[str], *, keep_last_calls: bool = False
    ) -> None:
        """Kill the guest and forget most variables. The files and the mounts stay as they are.

        Args:
            but: The names of the variables that keep their values.
            keep_last_calls: As for `reset`.
        """
        guest = self._guest
        async with self._in_use() if but else guest:
            if but:
                await guest.collect_snapshot_or_lose_all()
            if guest.files.may_have_changed:
                await guest.end_process()
                await guest.collect_files_for_later()
            self._old, self._idle_memory = None, 0
            guest.forget_variables(but, keep_last_calls)

    def reset(self, *, keep_last_calls: bool = False) -> None:
        """Kill the guest and forget the variables and files. Do not call this during a run.

        Args:
            keep_last_calls: Whether the next snippet's `last_calls()` still has the last one's.
        """
        self._old, self._idle_memory = None, 0
        self._guest.reset(keep_last_calls)

    @asynccontextmanager
    async def _in_use(self, memory: MemoryAccount | None = None) -> AsyncIterator[None]:
        async with self._guest:
            await self._begin_use(memory)
            yield

    async def _begin_use(self, memory: MemoryAccount | None) -> None:
        self._idle_memory = 0
        if self._old:
            self._guest.check_open()
            await self._old.bring_over(self._guest, memory or MemoryAccount())
            self._old = None
