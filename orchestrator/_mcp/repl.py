"""An agent as two MCP tools, `repl` and `help`. The client's model writes the code."""

from typing import Any

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, TextContent

from orchestrator._definitions.agent import AgentLike
from orchestrator._definitions.budget import RateLimit
from orchestrator._definitions.errors import ConfigError, OrchestratorError
from orchestrator._definitions.plan import Plan
from orchestrator._runtime import feedback, manual, prompt
from orchestrator._runtime.chat import Chat, conversation_of
from orchestrator._runtime.orchestrator import Orchestrator, start_alone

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
        sample = await start_alone(self._orchestrator, self._agent, **_SETTINGS)
        self._plan: Plan = await conversation_of(sample).connected_plan()
        await sample.stop()
        if not (language := self._plan.config.language):
            raise ConfigError(f'{self._plan.name} runs no code: give it language="lua" or "python"')
        self._language = language
        server = MCPServer(self._plan.name, log_level="WARNING", **options)
        server.add_tool(self.repl, description=prompt.for_a_client(self._plan, language))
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
        limit = self._plan.config.max_message_length
        return _result(feedback.wording(problem, outcome.value, snippet, limit), not outcome.ok)

    async def help(self, name: str = "") -> CallToolResult:
        """The arguments and the full description of a function. With no name, a list of all."""
        try:
            return _result(manual.look_up(self._plan, self._language, name), failed=False)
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
                self._chats[key] = await start_alone(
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
