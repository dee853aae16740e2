"""`Sandbox`: a session whose snippets can call a fixed set of the host's functions."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from sandbox._host.base.errors import SandboxError, check_seconds
from sandbox._host.process.preloading import preload

if TYPE_CHECKING:
    from sandbox._host.base.limits import Limits
    from sandbox._host.files.given_files import Files
    from sandbox._host.session.request import FunctionCall
    from sandbox._host.values.result import Result, SnippetError

Functions: TypeAlias = Mapping[str, Callable[..., Any] | Mapping[str, Callable[..., Any]]]
OutputCallback: TypeAlias = Callable[[str], object]


class Sandbox:
    """A confined process in which snippets run one after another, sharing their variables.

    Under `async with`, your functions run on your event loop. Under `with`, or with neither, they
    run on a background loop until `close()`.

        with Sandbox("lua", functions={"add": lambda a, b: a + b}) as box:
            result = box.run_sync("return add(x, 2)", inputs={"x": 40})
        print(result.value)

    `on_output` gets one piece at a time, and has returned before any later call to your functions.
    After a kill it has 1 s to take the remaining text. If it raises, the process is killed and
    `run` raises that exception.

    A folder in `files` puts its files below its own name, or at the top if that is `"."`. A link in
    it that leads to a folder, or out of it, is refused.

    Args:
        language: The language of the snippets.
        functions: Your functions, sync or async, under the names that snippets call them by. A
            nested map makes a namespace: `{"Orders": {"find": find}}`.
        limits: The time and memory that snippets may use. The default is `Limits()`.
        allow_imports: Modules that Python snippets may import, beyond the standard ones. A package
            brings the packages that it requires.
        isolation: `"process"` goes without the kernel's confinement, and so does not contain
            hostile code.
        files: Gives the sandbox a private working folder, with copies of these files. It maps each
            name to bytes, to the `Path` of a file or a folder, or to a `Mount`. `{}` gives an empty
            folder.
        dataframes: Whether Python snippets can import pandas, numpy and pyarrow, and DataFrames,
            Series and arrays cross as themselves. It needs the `data` extra.
        setup: Your own helper code. What it defines is there for every run, also after a kill. It
            runs in each new process, and cannot call your functions while it does.
        modules: The source of each module that snippets can `import` or `require`, by its name.
        on_output: A sync or async function that gets the text of each run as it is printed.
        state: What another sandbox's `dump` returned, to start from its variables, functions and
            files. Give the other options as that sandbox had them. `files` are added to its own.
        timezone: The IANA name of the time zone that is local to snippets, such as `"Asia/Tokyo"`.
            The default is that of `state`, or else UTC.

    Raises:
        TypeError: A function is not callable, or its type hints cannot be resolved. Or a file
            is neither bytes nor a path, or the setup or a module is not text.
        ValueError: A name or an option is not valid for the language. Or a file cannot be read,
            has a name that leaves the folder, or is past the disk limit. Or a source is too long.
            Or a function needs approval. Or `state` is damaged, or is not that of a sandbox of this
            language.
        SandboxError: This platform cannot run a sandbox, or cannot confine one that has files.
    """

    def __init__(
        self,
        language: Literal["lua", "python"] = "lua",
        *,
        functions: Functions | None = None,
        limits: Limits | None = None,
        allow_imports: Iterable[str] = (),
        isolation: Literal["kernel", "process"] = "kernel",
        files: Files | None = None,
        dataframes: bool = False,
        setup: str | None = None,
        modules: Mapping[str, str] | None = None,
        on_output: OutputCallback | None = None,
        state: bytes | None = None,
        timezone: str | None = None,
    ) -> None:
        # A program's first sandbox imports the rest of the host while its fork server loads.
        if state is None and isinstance(allow_imports, Collection):
            preload(
                language,
                allow_imports=allow_imports,
                isolation=isolation,
                dataframes=dataframes,
                has_files=files is not None,
            )
        from sandbox._host.base.limits import Limits
        from sandbox._host.base.runner import Runner
        from sandbox._host.files.given_files import read_files, read_mounts
        from sandbox._host.files.mounts import mounted_again
        from sandbox._host.process.output import check_callback
        from sandbox._host.session.function_table import FunctionTable
        from sandbox._host.session.session import Session
        from sandbox._host.state.dumps import unpack_state
        from sandbox._host.state.snapshots import SessionState

        check_callback(on_output)
        self._on_output = on_output
        given = None if files is None else read_files(files, (limits or Limits()).disk)
        mounts = read_mounts(files or {}, (limits or Limits()).disk)
        saved = SessionState() if state is None else unpack_state(language, state)
        try:
            saved_mounts = mounted_again(saved.mounts, mounts)
        except ValueError as error:
            raise ValueError(f"state cannot be used: {error}") from None
        self._session = Session(
            language,
            limits=limits,
            allow_imports=allow_imports,
            isolation=isolation,
            dataframes=dataframes,
            variables=saved.variables,
            files=saved.files,
            log=saved.log,
            setup=setup,
            modules=modules,
            mounts=saved_mounts,
            timezone=saved.timezone if timezone is None else timezone,
        )
        if given is not None:
            self._session.add_files(given, mounts)
        self._has_writable_mounts = any(each.mount.writable for each in mounts.values())
        self._functions = FunctionTable(functions or {}, language)
        self._runner = Runner()

    @property
    def isolation(self) -> Literal["kernel", "process"]:
        """The isolation in force: `"kernel"`, or `"process"` if that was asked for."""
        return self._session.isolation

    async def run(
        self,
        code: str,
        *,
        inputs: Mapping[str, object] | None = None,
        timeout: float | None = None,
        on_output: OutputCallback | None = None,
    ) -> Result:
        """Run a snippet. Its own failure is not raised: it is the `error` of the result.

        Args:
            code: The snippet's source.
            inputs: Values that are copied into variables of these names before it runs.
            timeout: Seconds for this run only, in place of the limits'. `math.inf` lifts it.
            on_output: Gets this run's text as it is printed, in place of the sandbox's callback.

        Returns:
            The snippet's value, what it printed, and its error if it had one.

        Raises:
            TypeError: The code is not text, or an input is not plain data.
            ValueError: An input is past a limit, or its name is not one that a variable could have.
                Or `timeout` is not a number above 0.
            SandboxError: The sandbox is closed, or this machine cannot start or confine it. Or
                its setup failed.
            SandboxUnavailable: No process can be had at the moment.
        """
        return await self._runner.run(self._work(code, inputs, timeout, on_output))

    def run_sync(
        self,
        code: str,
        *,
        inputs: Mapping[str, object] | None = None,
        timeout: float | None = None,
        on_output: OutputCallback | None = None,
    ) -> Result:
        """Run a snippet as `run` does, and block until it ends. This works in a running loop too.

        Args:
            code: The snippet's source.
            inputs: Values that are copied into variables of these names before it runs.
            timeout: Seconds for this run only, in place of the limits'. `math.inf` lifts it.
            on_output: Gets this run's text as it is printed, in place of the sandbox's callback.

        Returns:
            The snippet's value, what it printed, and its error if it had one.

        Raises:
            TypeError: As for `run`.
            ValueError: As for `run`.
            SandboxError: As for `run`. Also if the sandbox was opened with `async with`, or if the
                caller is an async function on the background loop.
        """
        self._refuse_inside_async_with("use `await box.run(...)`")
        return self._runner.block_on(self._work(code, inputs, timeout, on_output))

    async def call(self, name: str, /, *args: object, **kwargs: object) -> Result:
        """Call a function that a snippet, the setup or a module has defined. This is a run too.

            result = await box.call("discount", order, country="NO")

        Built-in functions and your own cannot be called in this way. An error's `line` is in the
        snippet that defined the function. For the setup or a module, the message has the line
        instead.

        Args:
            name: The function's name. Dots lead into a table, an object or one of `modules`.
            *args: Its arguments, which are copied as data.
            **kwargs: Its keyword arguments. Lua gets them as one table, after the others.

        Returns:
            The function's value, what it printed, and its error if it had one. If there is no
            such function, that is an error of the kind `"runtime"`.

        Raises:
            TypeError: The name is not text, or an argument is not plain data.
            ValueError: The name is not valid in the language, or an argument is past a limit.
            SandboxError: As for `run`.
        """
        return await self._runner.run(self._calling(name, args, kwargs))

    def call_sync(self, name: str, /, *args: object, **kwargs: object) -> Result:
        """Call a function as `call` does, and block until it ends.

        Args:
            name: The function's name. Dots lead into a table, an object or one of `modules`.
            *args: Its arguments, which are copied as data.
            **kwargs: Its keyword arguments. Lua gets them as one table, after the others.

        Returns:
            The function's value, what it printed, and its error if it had one.

        Raises:
            TypeError: As for `call`.
            ValueError: As for `call`.
            SandboxError: As for `run_sync`.
        """
        self._refuse_inside_async_with("use `await box.call(...)`")
        return self._runner.block_on(self._calling(name, args, kwargs))

    async def check(self, code: str, *, inputs: Iterable[str] = ()) -> list[SnippetError]:
        """Find a snippet's syntax errors, refusals and sure mistakes, without running any of it.

        It finds up to 100. A mistake is a name that is defined nowhere, a member that a namespace
        lacks, or a call whose arguments cannot fit your function. Python's refusals are the first
        in each top-level statement, and each refused import that no `try` catches. Lua's are the
        uses of what is withheld, such as `os.execute`, unless the script defines or tests for it.

        Args:
            code: The snippet's source.
            inputs: The names of the inputs that its run will be given, or the map of those inputs.

        Returns:
            The errors in the order of their lines, or an empty list. Code that does not compile
            has only its first syntax error.

        Raises:
            TypeError: The code is not text, or `inputs` is not a collection of names.
            SandboxError: As for `run`.
        """
        return await self._runner.run(self._checking(code, inputs))

    def check_sync(self, code: str, *, inputs: Iterable[str] = ()) -> list[SnippetError]:
        """Find a snippet's errors as `check` does, and block until that is done.

        Args:
            code: The snippet's source.
            inputs: As for `check`.

        Returns:
            The errors in the order of their lines, or an empty list.

        Raises:
            TypeError: As for `check`.
            SandboxError: As for `run_sync`.
        """
        self._refuse_inside_async_with("use `await box.check(...)`")
        return self._runner.block_on(self._checking(code, inputs))

    async def dump(self) -> bytes:
        """Return the sandbox's state, from which `Sandbox(..., state=...)` starts in any process.

            state = await box.dump()
            async with Sandbox("lua", functions=functions, state=state) as other: ...

        Returns:
            The variables, functions and classes by value, the files, and the last snippet's calls
            with their results. Any of those may be secret.

        Raises:
            SandboxError: The sandbox is closed.
        """
        return await self._runner.run(self._session.dump)

    def dump_sync(self) -> bytes:
        """Return the sandbox's state as `dump` does, and block until that is done.

        Raises:
            SandboxError: As for `run_sync`.
        """
        self._refuse_inside_async_with("use `await box.dump()`")
        return self._runner.block_on(self._session.dump)

    def close(self) -> None:
        """Kill the process and stop any run that is under way. The sandbox cannot be used again.

        Raises:
            SandboxError: The sandbox was opened with `async with`, which closes it by itself, or
                the caller is an async function on the background loop.
        """
        self._refuse_inside_async_with("it closes at the end of that block")
        self._runner.block_on(self._session.close)

    async def __aenter__(self) -> Self:
        await self._session.start(self._functions.interface)
        self._runner.on_callers_loop = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
        self._runner.on_callers_loop = False

    def __enter__(self) -> Self:
        self._runner.block_on(partial(self._session.start, self._functions.interface))
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _work(
        self,
        code: str | FunctionCall,
        inputs: Mapping[str, object] | None = None,
        timeout: float | None = None,
        on_output: OutputCallback | None = None,
    ) -> Callable[[], Awaitable[Result]]:
        check_seconds("timeout", timeout)
        on_output = self._on_output if on_output is None else on_output
        run = self._session.run
        work = partial(run, code, self._functions, inputs, timeout=timeout, on_output=on_output)
        return partial(self._with_changes, work) if self._has_writable_mounts else work

    def _calling(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Callable[[], Awaitable[Result]]:
        from sandbox._host.session.request import FunctionCall

        return self._work(FunctionCall(name, args, kwargs))

    def _checking(
        self, code: str, inputs: Iterable[str]
    ) -> Callable[[], Awaitable[list[SnippetError]]]:
        from sandbox._host.session.checking import CallCheck

        interface, calls = self._functions.interface, CallCheck(self._functions.mistakes_in)
        return partial(self._session.check, code, interface, inputs=inputs, calls=calls)

    async def _with_changes(self, work: Callable[[], Awaitable[Result]]) -> Result:
        from dataclasses import replace

        return replace(await work(), changes=await self._session.changes())

    def _refuse_inside_async_with(self, advice: str) -> None:
        if self._runner.on_callers_loop:
            raise SandboxError(f"this sandbox was opened with `async with`: {advice}")
