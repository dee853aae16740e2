"""An orchestrator's connections to tool servers. Each is made when it is needed, and shared."""

import copy
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import anyio

from orchestrator._core.tree.cancellation import Spawn, abort_all
from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.tools import (
    SchemaFunction,
    ServerFunctions,
    SessionExpired,
    Tool,
    ToolServer,
    check_marks,
)
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.validation.checked_arguments import CheckedArguments
from orchestrator._spec.validation.inputs import with_defaults
from sandbox.embedding import CallFailed, in_slices


class ToolServers:
    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._clients: dict[weakref.ref[ToolServer], _Client] = {}

    async def connected(self, spec: AgentSpec) -> AgentSpec:
        """Return the spec with the functions of its tool servers filled in."""
        if not any(tool.server for tool in spec.tools):
            return spec
        tools = [await self._filled_in(tool) for tool in spec.tools]
        if tools == spec.tools:
            return spec
        # The same object is returned while the connections last, so its prompt is made only once.
        if ToolServers not in spec.cache or spec.cache[ToolServers].tools != tools:
            spec.cache[ToolServers] = replace(spec, tools=tools)
        connected: AgentSpec = spec.cache[ToolServers]
        return connected

    async def close(self) -> None:
        await abort_all([each for client in self._clients.values() for each in client.connections])

    async def _filled_in(self, tool: Tool) -> Tool:
        if not tool.server:
            return tool
        functions = await self._client_for(tool.server).functions(tool.name)
        description = tool.description or functions.instructions
        tool = replace(tool, functions=functions, description=description)
        check_marks(tool)
        return tool

    def _client_for(self, server: ToolServer) -> "_Client":
        if (key := weakref.ref(server)) not in self._clients:
            self._close_unused()
            # The client gets a copy, or it would keep the user's object alive for ever.
            self._clients[key] = _Client(copy.copy(server), self._spawn)
        return self._clients[key]

    def _close_unused(self) -> None:
        """Disconnect from the servers that the program has dropped, as it may per request."""
        for key, client in list(self._clients.items()):
            if key() is None:
                for connection in client.connections:
                    connection.abort()
                if all(connection.has_ended for connection in client.connections):
                    del self._clients[key]


class _Client:
    """Sends calls to one server, and makes a new connection when the last one is lost."""

    def __init__(self, server: ToolServer, spawn: Spawn) -> None:
        self.connections: list[_Connection] = []
        """The last one takes new calls. Any before it are lost, and are finishing their calls."""
        self._server = server
        self._spawn = spawn
        self._listed: ServerFunctions | None = None
        self._by_namespace: dict[str, ServerFunctions] = {}

    async def functions(self, namespace: str) -> ServerFunctions:
        """Return the functions that the server last listed, under the name of a namespace.

        Only the first use connects. After that, a server that is down fails the calls that are
        made to it, and not every agent that lists it.
        """
        if self._listed is None:
            try:
                await self._connection().ready()
            except ConnectionError as error:
                raise ConfigError(str(error)) from None
        await self.connections[-1].list_again_if_outdated()
        assert self._listed is not None
        if namespace not in self._by_namespace:
            functions = [_Function(function, namespace, self) for function in self._listed]
            self._by_namespace[namespace] = ServerFunctions(functions, self._listed.instructions)
        return self._by_namespace[namespace]

    async def call(self, name: str, *arguments: Any) -> object:
        connection = self._connection()
        with connection.in_use():
            try:
                await connection.ready()
            except ConnectionError as error:
                raise CallFailed(error) from error
            if name not in connection.functions:
                raise CallFailed(LookupError(f"the server has stopped offering {name}"))
            return await connection.functions[name].call(*arguments)

    def _connection(self) -> "_Connection":
        if not self.connections or self.connections[-1].is_lost:
            unfinished = [each for each in self.connections if not each.has_ended]
            self.connections = [*unfinished, _Connection(self._server, self._on_listed)]
            self._spawn(self.connections[-1].serve)
        return self.connections[-1]

    def _on_listed(self, listed: ServerFunctions) -> None:
        # A tool that a server stops offering later fails only the calls to it.
        if listed.mistake and self._listed is None:
            raise ConfigError(listed.mistake)
        self._listed, self._by_namespace = listed, {}


class _Function:
    """A server's function. It outlives the connection that listed it, as a snippet may."""

    def __init__(self, listed: SchemaFunction, namespace: str, client: _Client) -> None:
        self.name = f"{namespace}.{listed.name.rpartition('.')[2]}"
        self.description = listed.description
        self.inputs = listed.inputs
        self.returns = listed.returns
        self.marks = listed.marks
        self.arguments = listed.arguments
        self._listed = listed
        self._client = client

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> CheckedArguments:
        return self._listed.bind(args, kwargs)

    async def call(
        self, arguments: dict[str, Any], context: Context, approved: bool = False
    ) -> object:
        if approved:
            arguments = await in_slices(self._with_explicit_defaults, arguments)
        try:
            return await self._client.call(self._listed.name, arguments, context, approved)
        except SessionExpired:
            return await self._client.call(self._listed.name, arguments, context, approved)

    def _with_explicit_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Send the defaults that a person saw, because the server may have others by now.

        A null stays left out, since a server may take it as an order to clear a field.
        """
        shown = with_defaults(self.inputs, arguments)
        try:
            given = {k: v for k, v in shown.items() if v is not None} | arguments
            return self.bind([], given).values
        except TypeError:  # a default does not fit the server's own schema
            return arguments


class _Connection:
    """One connection. It has a task of its own, because it outlives the turn that asked for it."""

    def __init__(self, server: ToolServer, on_listed: Callable[[ServerFunctions], None]) -> None:
        self.functions: dict[str, SchemaFunction] = {}
        self.is_lost = False
        self._server = server
        self._on_listed = on_listed
        self._calls = 0
        self._error: BaseException | None = None
        self._connecting = anyio.CancelScope(
            deadline=anyio.current_time() + (server.connect_timeout or math.inf)
        )
        self._listed = ServerFunctions()
        self._listing = anyio.Lock(fast_acquire=True)
        self._ready, self._unwanted, self._ended = anyio.Event(), anyio.Event(), anyio.Event()

    async def serve(self) -> None:
        try:
            with self._connecting:
                async with self._server.connect(self._on_lost) as functions:
                    self._connecting.deadline = math.inf
                    self._keep(functions)
                    self._ready.set()
                    await self._unwanted.wait()
        except Exception as error:
            self._error = error
        finally:
            self.is_lost = True
            self._ended.set()
            self._ready.set()

    async def list_again_if_outdated(self) -> None:
        """If the server does not answer, its earlier tools stay, and the next call reconnects."""
        async with self._listing:
            list_again, timeout = self._listed.list_again, self._server.connect_timeout
            if self.is_lost or not (list_again and self._listed.is_outdated()):
                return
            self._listed.is_outdated = lambda: True  # in case this is cancelled
            with self.in_use(), suppress(Exception), anyio.move_on_after(timeout):
                self._keep(await list_again())
                return
            self._on_lost()

    def _keep(self, listed: ServerFunctions) -> None:
        self._listed, self.functions = listed, {function.name: function for function in listed}
        self._on_listed(listed)

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    async def ready(self) -> None:
        """Wait until the server has listed its functions, or raise `ConnectionError`."""
        await self._ready.wait()
        if not self.has_ended:
            return
        error = self._error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConfigError):
            raise ConnectionError(str(error))
        is_late = self._connecting.deadline <= anyio.current_time()
        within = (
            f" within its connect_timeout of {self._server.connect_timeout:g} s" if is_late else ""
        )
        cause = f"{type(error).__name__}: {error}" if error else f"it did not answer{within}"
        raise ConnectionError(f"cannot connect to the tool server {self._server.name}: {cause}")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the connection open for a call. Even a lost one may still bring the answer."""
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._close_if_finished()

    def abort(self) -> None:
        self.is_lost = True
        self._unwanted.set()
        if not self._ready.is_set():
            self._connecting.cancel()

    async def wait(self) -> None:
        await self._ended.wait()

    def _on_lost(self) -> None:
        self.is_lost = True
        self._close_if_finished()

    def _close_if_finished(self) -> None:
        if self.is_lost and not self._calls:
            self.abort()
