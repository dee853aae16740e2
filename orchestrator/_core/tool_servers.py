"""An orchestrator's connections to tool servers. Each is made once, when it is first needed."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

import anyio

from orchestrator._core.cancellation import abort_all
from orchestrator._records.errors import ConfigError
from orchestrator._spec.agent_spec import AgentSpec
from orchestrator._spec.tools import SchemaFunction, ToolServer

_SECONDS_TO_CONNECT = 60


class _Connection:
    """One connection. It has a task of its own, because it outlives the turn that asked for it."""

    def __init__(self, server: ToolServer) -> None:
        self._server = server
        self._functions: Sequence[SchemaFunction] = ()
        self._error: BaseException | None = None
        self._connecting = anyio.CancelScope(deadline=anyio.current_time() + _SECONDS_TO_CONNECT)
        self._ready, self._unwanted, self._ended = anyio.Event(), anyio.Event(), anyio.Event()

    async def serve(self) -> None:
        try:
            with self._connecting:
                async with self._server.connect(self.abort) as self._functions:
                    self._connecting.deadline = float("inf")
                    self._ready.set()
                    await self._unwanted.wait()
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()
            self._ready.set()

    @property
    def is_over(self) -> bool:
        return self._unwanted.is_set() or self._ended.is_set()

    async def functions(self) -> Sequence[SchemaFunction]:
        await self._ready.wait()
        if not self._ended.is_set():
            return self._functions
        error = self._error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = f"{type(error).__name__}: {error}" if error else "it did not answer"
        raise ConfigError(f"cannot connect to the tool server {self._server.name}: {cause}")

    def abort(self) -> None:
        self._unwanted.set()
        if not self._ready.is_set():
            self._connecting.cancel()

    async def wait(self) -> None:
        await self._ended.wait()


class ToolServers:
    def __init__(self, spawn: Callable[[Callable[[], Coroutine[Any, Any, None]]], None]) -> None:
        self._spawn = spawn
        self._connections: dict[ToolServer, _Connection] = {}

    async def connected(self, spec: AgentSpec) -> AgentSpec:
        """Return the spec with the functions of its tool servers filled in."""
        if not any(tool.server for tool in spec.tools):
            return spec
        tools = [
            replace(tool, functions=await self._functions(tool.server)) if tool.server else tool
            for tool in spec.tools
        ]
        # The same object is returned while the connections last, so its prompt is made only once.
        if ToolServers not in spec.cache or spec.cache[ToolServers].tools != tools:
            spec.cache[ToolServers] = replace(spec, tools=tools)
        connected: AgentSpec = spec.cache[ToolServers]
        return connected

    async def close(self) -> None:
        await abort_all(self._connections.values())

    async def _functions(self, server: ToolServer) -> Sequence[SchemaFunction]:
        if server not in self._connections or self._connections[server].is_over:
            self._connections[server] = _Connection(server)
            self._spawn(self._connections[server].serve)
        return await self._connections[server].functions()
