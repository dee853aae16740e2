"""An MCP server's tools, as a namespace of functions in the sandbox."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import RequestTimeoutError, SessionNotFoundError
from mcp.types import INVALID_PARAMS, Tool, ToolListChangedNotification

from orchestrator._mcp.results import ToolResults, cleaned, explained, read_tools, repair_replies
from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.tools import (
    SchemaFunction,
    ServerFunctions,
    SessionExpired,
    ToolServer,
)
from orchestrator._spec.settings import did_you_mean
from orchestrator._spec.validation.checked_arguments import CheckedArguments
from orchestrator._spec.validation.inputs import with_defaults
from orchestrator._spec.validation.json_schemas import all_properties
from orchestrator._spec.validation.tool_arguments import DEFAULT_MAX_SIZE, ToolArguments
from sandbox.embedding import CallFailed, cut, task_group

_SECONDS_TO_CHECK = 5


class MCPTools(ToolServer):
    """An MCP server's tools, for an agent's `tools`. Snippets call them as `name.tool(...)`.

        shop = MCPTools("Shop", "http://localhost:8000/mcp")
        class Lead(Agent):
            tools = [shop]

    An orchestrator connects when an agent first needs the server, and keeps that one connection
    until it closes. A failure to connect is a `ConfigError`. If the connection or its session is
    lost later, the next call makes a new one. If the server announces that its tools have changed,
    they are listed again before the next request or snippet.

    A tool's name is changed to one that both languages can write: `get-item` becomes `get_item`,
    and `end` becomes `end_`. A call returns the structured result if there is one, and otherwise
    the content, as a list if it has several blocks. Content that adds to a structured result is
    put in its field `_content`, or in the snippet's output if the result is not a record.

    A result is checked against the tool's output schema only with `validate_tool_results=True`,
    which the SDK does in one piece. Snippets see no `_meta`, and their output takes about 100,000
    characters of such content. NaN and bytes that are not UTF-8 are refused as arguments. A
    malformed part of a tool's definition is ignored. A result can have 40,000 blocks. Over
    HTTP, the SDK fails a call whose streamed result is larger than 1 MiB. To raise that limit, pass
    `streamable_http_client(url, max_sse_event_size=...)` as the server.

    The connection fails if the server lists over 5,000 tools, or tools with a size of over 2
    million, counted as for `max_argument_size`. A schema or another part of a definition is ignored
    with a warning past a size of 50,000, or 1,000 for a list such as `icons`. A description or the
    server's instructions lose their middle past 100,000 characters. In the prompt, a signature ends
    in `...` after about 100,000 characters, and once an agent's functions have taken 4 million,
    further ones are only named.

    If the server answers 404 for an expired session, the call is sent once more, in a new session.
    Any state that the server kept for the old one is gone.

    Args:
        name: The name of the namespace in the sandbox.
        server: What `mcp.Client` takes: a URL, `StdioServerParameters`, a transport, or an
            `MCPServer` in this process.
        max_argument_size: The largest size of one call's arguments, or `None` for no limit. Each
            value counts as 1, and so do 100 characters. The SDK encodes a request in one piece,
            so a larger one would hold up every other task.
        only: The tools to offer, by the server's names for them or by those that snippets write.
        exclude: The tools not to offer. A name in either list that the server does not have is a
            `ConfigError` when the orchestrator first connects.
        connect_timeout: The seconds in which the server must connect and list its tools, or `None`
            for no limit. A first `npx` or `uvx` may need more.
        **options: Further keywords for `mcp.Client`.
    """

    def __init__(
        self,
        name: str,
        server: Any,
        *,
        max_argument_size: int | None = DEFAULT_MAX_SIZE,
        only: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        connect_timeout: float | None = 60,
        **options: Any,
    ) -> None:
        if not (
            connect_timeout is None
            or (type(connect_timeout) in (int, float) and connect_timeout > 0)
        ):
            raise ConfigError(
                f"connect_timeout must be seconds above 0, or None, not {connect_timeout!r}"
            )
        self.connect_timeout = connect_timeout
        if max_argument_size is not None and max_argument_size <= 0:
            raise ConfigError("max_argument_size must be positive, or None for no limit")
        self.name = name
        self._max_argument_size = max_argument_size
        self._only = _names_in("only", only)
        self._exclude = _names_in("exclude", exclude) or frozenset()
        self._server = server
        self._options = options

    @asynccontextmanager
    async def connect(self, on_lost: Callable[[], None]) -> AsyncIterator[ServerFunctions]:
        """Connect to the server for the length of an `async with`. The orchestrator calls this.

        Args:
            on_lost: Is called when a tool call finds that the connection can take no more calls.

        Yields:
            A list with one function for each of the server's tools.

        Raises:
            Exception: Whatever `mcp.Client` raises if it cannot connect or list the tools.
        """
        watch = _ListWatch(self._options.get("message_handler"))
        async with self._new_client(watch) as client, task_group() as tasks:

            async def listed() -> ServerFunctions:
                await watch.begin(client, tasks)
                functions = await self._functions(client, on_lost)
                functions.is_outdated, functions.list_again = lambda: watch.has_changed, listed
                return functions

            yield await listed()
            tasks.cancel_scope.cancel()

    async def _functions(self, client: Client, on_lost: Callable[[], None]) -> ServerFunctions:
        known: set[str] = set()

        def function_for(tool: Tool, own_name: str) -> SchemaFunction | None:
            known.update(spellings := {tool.name, own_name})
            if spellings & self._exclude or not (self._only is None or spellings & self._only):
                return None
            name = f"{self.name}.{own_name}"
            return _Function(name, tool, self._max_argument_size, client, on_lost)

        functions = await read_tools(client, function_for)
        return ServerFunctions(functions, cleaned(client.instructions), self._mistake(known))

    def _mistake(self, known: set[str]) -> str:
        """Report a misspelt name. One in `exclude` would leave the real tool on offer."""
        for name in sorted(self._exclude.union(self._only or ()) - known):
            return (
                f"MCPTools({self.name!r}) names '{name}', which the server does not have."
                f"{did_you_mean(name, known)} It has: {cut(', '.join(sorted(known)), 2000)}."
            )
        return ""

    def _new_client(self, watch: "_ListWatch") -> Client:
        options: dict[str, Any] = {
            # The SDK would discard the result of a tool that has run, if Python could not read
            # its output schema or the result did not fit it.
            "validate_tool_results": False,
            # Otherwise one failed request closes the client, and fails every call in progress.
            "keep_open_on_network_error": isinstance(self._server, str),
            **self._options,
            "message_handler": watch.hear,
        }
        options["middleware"] = [*(options.get("middleware") or ()), repair_replies]
        return Client(_reopened(self._server), **options)


class _ListWatch:
    """Notes that a server's tools have changed. They are listed only when they are next needed."""

    def __init__(self, users_handler: Callable[[Any], Awaitable[None]] | None) -> None:
        self.has_changed = False
        self._users_handler = users_handler
        self._has_subscribed = False

    async def hear(self, message: Any) -> None:
        self.has_changed |= isinstance(message, ToolListChangedNotification)
        if self._users_handler is not None:
            await self._users_handler(message)

    async def begin(self, client: Client, tasks: TaskGroup) -> None:
        """Call this before each listing. In the newest protocol, a client has to ask to be told."""
        tools = client.server_capabilities.tools
        if tools and tools.list_changed and not self._has_subscribed:
            self._has_subscribed, answered = True, anyio.Event()
            tasks.start_soon(self._subscribe, client, answered)
            with anyio.move_on_after(_SECONDS_TO_CHECK):
                await answered.wait()
        self.has_changed = False

    async def _subscribe(self, client: Client, answered: anyio.Event) -> None:
        with suppress(Exception):  # an older server refuses, and tells us all the same
            async with client.listen(tools_list_changed=True) as subscription:
                answered.set()
                async for _ in subscription:
                    self.has_changed = True
        if answered.is_set():  # a change may be missed until the next subscription
            self.has_changed, self._has_subscribed = True, False
        answered.set()


class _Function:
    def __init__(
        self,
        name: str,
        tool: Tool,
        max_size: int | None,
        client: Client,
        on_lost: Callable[[], None],
    ) -> None:
        self.arguments = ToolArguments(name, tool.input_schema, max_size)
        self._results = ToolResults(tool.output_schema)
        self._remote_name = tool.name
        self._client = client
        self._on_lost = on_lost
        self.name = name
        self.description = cleaned(tool.description)
        self.inputs = tool.input_schema
        self.returns = self._results.schema
        hints = tool.annotations
        may_repeat = hints and (hints.idempotent_hint or hints.read_only_hint)
        self.marks: Mapping[str, Any] = {"from_mcp": True} | (
            {"idempotent": True} if may_repeat else {}
        )

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> CheckedArguments:
        sent = self.arguments.bind(args, kwargs)
        return CheckedArguments(sent, partial(with_defaults, self.inputs), self._amended)

    def _amended(self, sent: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        # Most schemas allow any further key, under which a misspelt correction would be lost.
        for name in sorted(changes.keys() - sent.keys() - all_properties(self.inputs).keys()):
            raise TypeError(f"it has no argument {name!r}")
        amended: dict[str, Any] = self.arguments.bind([], sent | changes)
        return amended

    async def call(
        self, arguments: dict[str, Any], context: Context, approved: bool = False
    ) -> object:
        try:
            result = await self._client.call_tool(self._remote_name, arguments)
            return await self._results.read(result)
        except SessionNotFoundError as error:
            self._on_lost()
            raise SessionExpired(error) from error
        except MCPError as error:
            if await _is_lost(self._client, error):
                self._on_lost()
            raise CallFailed(await explained(error)) from error
        except Exception as error:
            raise CallFailed(error) from error


def _reopened(server: Any) -> Any:
    """Copy a transport that `asynccontextmanager` made, because each can be opened only once."""
    if not inspect.isasyncgenfunction(opener := getattr(server, "func", None)):
        return server
    is_http = opener is inspect.unwrap(streamable_http_client)
    defaults = {"keep_open_on_network_error": True} if is_http else {}
    return asynccontextmanager(opener)(*server.args, **defaults | server.kwds)


def _names_in(option: str, value: object) -> frozenset[str] | None:
    if value is None:
        return None
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise ConfigError(f"{option} must be a list of the names of tools, not {value!r}")
    return frozenset(names)


async def _is_lost(client: Client, error: MCPError) -> bool:
    """Find out whether an error was only one call's, by asking the server for something harmless.

    The error does not tell. A dropped request looks like a dead process, and many servers answer
    a session that they have forgotten with a 400. A session may hold state, so a sound one is kept.
    """
    if error.code == INVALID_PARAMS or isinstance(error, RequestTimeoutError):
        return False
    try:
        with anyio.move_on_after(_SECONDS_TO_CHECK):
            await client.list_tools(cache_mode="bypass")
    except Exception:
        return True
    return False
