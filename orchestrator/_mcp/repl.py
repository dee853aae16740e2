"""An agent as two MCP tools, `repl` and `help`. The client's model writes the code."""

from collections.abc import Sequence
from typing import Any

import anyio
from mcp.server import MCPServer, ServerRequestContext
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, TextContent
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from orchestrator._api.chat import Chat
from orchestrator._api.front_ends import conversation_of, start_isolated
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._model import feedback, tool_docs
from orchestrator._model.instructions import mcp_instructions
from orchestrator._records.errors import ConfigError, OrchestratorError
from orchestrator._spec.agent import AgentLike
from orchestrator._spec.agent_spec import AgentSpec
from orchestrator._spec.budget import RateLimit

_SETTINGS: dict[str, Any] = {"binding_scope": "conversation", "idle_timeout": None}


class Repl:
    def __init__(
        self, orchestrator: Orchestrator, agent: AgentLike, rate_limit: RateLimit | None
    ) -> None:
        self._orchestrator = orchestrator
        self._agent = agent
        self._rate_limit = rate_limit
        self._chats: dict[object, Chat] = {}
        self._starting = anyio.Lock()

    async def server(self, middleware: Sequence[Any] = (), **options: Any) -> MCPServer:
        sample = await start_isolated(self._orchestrator, self._agent, **_SETTINGS)
        self._spec: AgentSpec = await conversation_of(sample).connected_spec()
        await sample.stop()
        if not (language := self._spec.config.language):
            raise ConfigError(f'{self._spec.name} runs no code: give it language="lua" or "python"')
        self._language = language
        layers = [*middleware, self._describe_without_session]
        server = MCPServer(self._spec.name, log_level="WARNING", middleware=layers, **options)
        server.add_tool(self.repl, description=self._description(has_session=True))
        server.add_tool(self.help)
        return server

    async def repl(self, code: str, request: Context[Any, Any]) -> CallToolResult:
        try:
            outcome = await (await self._chat(request)).eval(code)
        except OrchestratorError as error:
            return _result(str(error), failed=True)
        problem = (
            None if outcome.ok else f"Error ({outcome.reason.error}): {outcome.reason.message}"
        )
        assert outcome.trace
        snippet = next(iter(outcome.trace.children), outcome.trace)
        limit = self._spec.config.max_message_length
        told = feedback.describe_result(problem, outcome.value, snippet, limit)
        if snippet.details.get("assigned") and not _has_session(request.request_context):
            told += "\nIts variables are gone, because this client has no session."
        return _result(told, not outcome.ok)

    async def help(self, name: str = "") -> CallToolResult:
        """The arguments and the full description of a function. With no name, a list of all."""
        try:
            return _result(tool_docs.look_up(self._spec, self._language, name), failed=False)
        except LookupError as error:
            return _result(str(error), failed=True)

    def _description(self, *, has_session: bool) -> str:
        return mcp_instructions(self._spec, self._language, has_session=has_session)

    async def _describe_without_session(self, ctx: Any, call_next: Any) -> Any:
        """This middleware tells a client that has no session that its variables do not last."""
        reply = await call_next(ctx)
        if ctx.method != "tools/list" or _has_session(ctx):
            return reply
        changed = {"description": self._description(has_session=False)}
        tools = [tool | changed if tool["name"] == "repl" else tool for tool in reply["tools"]]
        return reply | {"tools": tools}

    async def _chat(self, request: Context[Any, Any]) -> Chat:
        http = request.request_context.request
        # The SDK gives a tool no other way to learn when its client has gone.
        connection = request.session._connection if http else None
        token = getattr(http.scope.get("user"), "access_token", None) if http else None
        identity = token and (token.subject or token.client_id)
        key = (connection, identity)
        async with self._starting:
            if key not in self._chats:
                limit = self._rate_limit
                self._chats[key] = await start_isolated(
                    self._orchestrator,
                    self._agent,
                    context={"identity": identity},
                    rate_limit=limit.model_copy(update={"key": identity})
                    if limit and identity
                    else limit,
                    **_SETTINGS,
                )
                if connection:
                    connection.exit_stack.push_async_callback(self._forget, key)
        return self._chats[key]

    async def _forget(self, key: object) -> None:
        await self._chats.pop(key).stop()


def _has_session(request: ServerRequestContext[Any, Any]) -> bool:
    """Over stdio the process is the session. Over HTTP only the protocol's older forms have one."""
    return request.request is None or request.protocol_version not in MODERN_PROTOCOL_VERSIONS


def _result(text: str, failed: bool) -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=failed)
