"""An agent as two MCP tools, `repl` and `help`. The client's model writes the code."""

from typing import Any

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, TextContent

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

    async def server(self, **options: Any) -> MCPServer:
        sample = await start_isolated(self._orchestrator, self._agent, **_SETTINGS)
        self._spec: AgentSpec = await conversation_of(sample).connected_spec()
        await sample.stop()
        if not (language := self._spec.config.language):
            raise ConfigError(f'{self._spec.name} runs no code: give it language="lua" or "python"')
        self._language = language
        server = MCPServer(self._spec.name, log_level="WARNING", **options)
        server.add_tool(self.repl, description=mcp_instructions(self._spec, language))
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
        return _result(
            feedback.describe_result(problem, outcome.value, snippet, limit), not outcome.ok
        )

    async def help(self, name: str = "") -> CallToolResult:
        """The arguments and the full description of a function. With no name, a list of all."""
        try:
            return _result(tool_docs.look_up(self._spec, self._language, name), failed=False)
        except LookupError as error:
            return _result(str(error), failed=True)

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


def _result(text: str, failed: bool) -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=failed)
