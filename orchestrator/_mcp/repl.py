"""An agent as two MCP tools, `repl` and `help`. The client's model writes the code."""

import base64
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from mcp.server import MCPServer, ServerRequestContext
from mcp.server.mcpserver import Context
from mcp.server.session import ServerSession
from mcp.types import (
    AudioContent,
    BlobResourceContents,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    TextContent,
)
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from orchestrator._api.chat import Chat
from orchestrator._api.chat_access import conversation_of, describe_script, run_models_code
from orchestrator._api.front_ends import start_isolated
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._display.media import file_name
from orchestrator._mcp.sessions import ServedSession, Sessions
from orchestrator._model.prompts import tool_help
from orchestrator._model.prompts.instructions import mcp_instructions
from orchestrator._records.errors import CancelCall, ConfigError, OrchestratorError
from orchestrator._records.outcome import media_for_a_model
from orchestrator._spec.declarations.agent import AgentLike
from orchestrator._spec.declarations.budget import RateLimit
from orchestrator._spec.reading.agent_spec import AgentSpec
from sandbox import Media
from sandbox.embedding import in_slices

_SETTINGS: dict[str, Any] = {"binding_scope": "conversation", "idle_timeout": None}
_LAST_SESSION = "orchestrator.last_session"
_EXPIRED = (
    "Error (session_expired): Your session expired, because it ran no code for {:g} s. Its "
    "variables are gone, and this code was not run. Your next call starts with an empty sandbox."
)


class Repl:
    def __init__(
        self,
        orchestrator: Orchestrator,
        agent: AgentLike,
        rate_limit: RateLimit | None,
        sessions: Sessions | None = None,
    ) -> None:
        """There are `sessions` only over HTTP. Over stdio, the process is the one session."""
        self._orchestrator = orchestrator
        self._agent = agent
        self._rate_limit = rate_limit
        self._sessions = sessions
        self._stdio_session = ServedSession()

    async def server(self, middleware: Sequence[Any] = (), **options: Any) -> MCPServer:
        sample = await start_isolated(
            self._orchestrator, self._agent, context={"identity": None}, **_SETTINGS
        )
        try:
            self._spec: AgentSpec = await conversation_of(sample).connected_spec()
        except CancelCall as cancel:  # a toolset could not list its tools
            raise ConfigError(cancel.reason.message) from None
        finally:
            await sample.stop()
        if not (language := self._spec.config.language):
            raise ConfigError(f'{self._spec.name} runs no code: give it language="lua" or "python"')
        self._language = language
        describe = partial(mcp_instructions, self._spec, language)
        description = await in_slices(partial(describe, has_session=True))
        self._without_session = await in_slices(partial(describe, has_session=False))
        layers = [*middleware, self._describe_without_session]
        server = MCPServer(self._spec.name, log_level="WARNING", middleware=layers, **options)
        server.add_tool(self.repl, description=description)
        server.add_tool(self.help)
        return server

    async def repl(self, code: str, request: Context[Any, Any]) -> CallToolResult:
        try:
            async with self._session_of(request) as session, session.running:
                outcome = await run_models_code(await self._chat(session), code)
        except OrchestratorError as error:
            return _result(str(error), failed=True)
        config, media = self._spec.config, media_for_a_model([outcome])
        told = await describe_script([outcome], config, asker="this server")
        assert outcome.trace
        snippet = next(iter(outcome.trace.children), outcome.trace)
        if snippet.details.get("assigned") and not _has_session(request.request_context):
            told += "\nIts variables are gone, because this client has no session."
        return _result(told, not outcome.ok, media if config.vision else [])

    async def help(self, name: str = "") -> CallToolResult:
        """Give a function's name for its arguments, some words to search, or nothing to list."""
        try:
            text = await in_slices(tool_help.look_up, self._spec, self._language, name)
            return _result(text, failed=False)
        except LookupError as error:
            return _result(str(error), failed=True)

    async def _describe_without_session(self, ctx: Any, call_next: Any) -> Any:
        """This middleware tells a client that has no session that its variables do not last."""
        reply = await call_next(ctx)
        if ctx.method != "tools/list" or _has_session(ctx):
            return reply
        changed = {"description": self._without_session}
        tools = [tool | changed if tool["name"] == "repl" else tool for tool in reply["tools"]]
        return reply | {"tools": tools}

    @asynccontextmanager
    async def _session_of(self, request: Context[Any, Any]) -> AsyncIterator[ServedSession]:
        if not self._sessions:
            yield self._stdio_session
            return
        assert request.request_context.request
        async with self._sessions.use(request.request_context.request.scope) as session:
            remembered = state_of(request.session)
            if remembered.setdefault(_LAST_SESSION, weakref.ref(session))() is not session:
                del remembered[_LAST_SESSION]
                raise OrchestratorError(_EXPIRED.format(self._sessions.limits.session_idle_timeout))
            yield session

    async def _chat(self, session: ServedSession) -> Chat:
        limit, identity = self._rate_limit, session.identity
        if limit and identity:
            limit = limit.model_copy(update={"key": identity})
        async with session.starting:
            session.chat = session.chat or await start_isolated(
                self._orchestrator,
                self._agent,
                context={"identity": identity},
                rate_limit=limit,
                **_SETTINGS,
            )
        return session.chat


def _has_session(request: ServerRequestContext[Any, Any]) -> bool:
    """Over stdio the process is the session. Over HTTP only the protocol's older forms have one."""
    return request.request is None or request.protocol_version not in MODERN_PROTOCOL_VERSIONS


def _result(text: str, failed: bool, media: Sequence[Media] = ()) -> CallToolResult:
    content: list[ContentBlock] = [TextContent(type="text", text=text)]
    content += [_block(each, number) for number, each in enumerate(media, 1)]
    return CallToolResult(content=content, is_error=failed)


def _block(media: Media, number: int) -> ContentBlock:
    data, media_type = base64.b64encode(media.data).decode(), media.media_type
    if media.is_image:
        return ImageContent(type="image", data=data, mime_type=media_type)
    if media_type.startswith("audio/"):
        return AudioContent(type="audio", data=data, mime_type=media_type)
    uri = f"shown:///{file_name(media, number)}"
    resource = BlobResourceContents(uri=uri, blob=data, mime_type=media_type)
    return EmbeddedResource(type="resource", resource=resource)


def state_of(session: ServerSession) -> dict[str, Any]:
    """Return a dict that lasts as long as the SDK's session, which outlives ours.

    It has no public name. This is the package's only use of the SDK's private names.
    """
    return session._connection.state
