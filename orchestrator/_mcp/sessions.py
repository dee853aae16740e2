"""The sessions of our HTTP server: how many there may be, and when an idle one expires.

The SDK has limits of its own, but they know nothing of identities, and a client that keeps a stream
open never reaches its timeout.
"""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
import anyio.lowlevel
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ConfigDict
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator._api.chat import Chat
from orchestrator._mcp.http_server import refusal
from orchestrator._records.errors import OrchestratorError
from orchestrator._spec.settings import Positive, Seconds, Settings


class SessionLimits(Settings):
    model_config = ConfigDict(title="serve_http", allow_inf_nan=False)

    session_idle_timeout: Seconds | None
    max_sessions: Positive | None
    max_sessions_per_identity: Positive | None

    @property
    def seconds_remembered(self) -> float | None:
        """How long the SDK keeps an idle session, so that we can say that it has expired.

        Once the SDK has forgotten it, a client gets a 404. Many clients then start a new session
        without telling their model.
        """
        return self.session_idle_timeout and max(10 * self.session_idle_timeout, 60)


class TooManySessions(OrchestratorError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(f"{message} Close one, or try again when an idle one has expired.")
        self.status = status


@dataclass(eq=False)
class ServedSession:
    identity: str | None = None
    id: str | None = None
    chat: Chat | None = None
    """It holds the client's variables. There is none until the client has sent code."""
    starting: anyio.Lock = field(default_factory=anyio.Lock)
    running: anyio.Lock = field(default_factory=anyio.Lock)
    """Has code sent only after the code before it has ended or paused, so that it ends a pause."""
    requests: int = 0
    last_used: float = field(default_factory=anyio.current_time)


class Sessions:
    def __init__(self, limits: SessionLimits) -> None:
        self.limits = limits
        self._open: set[ServedSession] = set()
        self._by_id: dict[tuple[str | None, str | None], ServedSession] = {}

    @asynccontextmanager
    async def use(self, request: Scope) -> AsyncIterator[ServedSession]:
        """Give the session of a request that the SDK has accepted, and keep it from expiring.

        If it has expired, a new one takes its id. A request that has no id gets one of its own.
        """
        identity = _identity_of(request)
        id = _session_id_of(request) if _has_sessions(request) else None
        session = self._by_id.get((identity, id)) or self._admit(identity)
        self._name(session, id)
        session.requests += 1
        try:
            yield session
        finally:
            session.requests -= 1
            session.last_used = anyio.current_time()
            if not session.id:
                await self._close(session)

    async def expire_idle(self) -> None:
        """Close each session when it has been idle for too long. This needs a task of its own."""
        timeout = self.limits.session_idle_timeout or math.inf
        while True:
            idle = [session for session in self._open if not session.requests]
            oldest = min(idle, key=lambda session: session.last_used, default=None)
            if oldest and oldest.last_used + timeout <= anyio.current_time():
                await self._close(oldest)
                await anyio.lowlevel.checkpoint()
            else:
                since = oldest.last_used if oldest else anyio.current_time()
                await anyio.sleep_until(since + timeout)

    async def handle(self, app: ASGIApp, request: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on to the SDK's `app`, and note the session that it opens or deletes."""
        id = _session_id_of(request)

        async def close_if_deleted(message: Message) -> None:
            session = self._by_id.get((_identity_of(request), id))
            if session and _is_success(message):
                await self._close(session)
            await send(message)

        if _has_sessions(request) and id is None:
            await self._open_for(app, request, receive, send)
        elif _has_sessions(request) and request["method"] == "DELETE":
            await app(request, receive, close_if_deleted)
        else:
            await app(request, receive, send)

    async def _open_for(self, app: ASGIApp, request: Scope, receive: Receive, send: Send) -> None:
        """Take a slot for a new session, and keep it if the SDK answers with an id."""

        async def note_id(message: Message) -> None:
            if _is_success(message):
                self._name(session, Headers(raw=message["headers"]).get(MCP_SESSION_ID_HEADER))
            await send(message)

        try:
            async with self.use(request) as session:
                await app(request, receive, note_id)
        except TooManySessions as error:
            await refusal(str(error), error.status)(request, receive, send)

    def _admit(self, identity: str | None) -> ServedSession:
        own, overall = self.limits.max_sessions_per_identity, self.limits.max_sessions
        if identity and own and sum(each.identity == identity for each in self._open) >= own:
            raise TooManySessions(f"You have reached your limit of {own:,} open sessions.", 429)
        if overall and len(self._open) >= overall:
            raise TooManySessions(f"The server is at its limit of {overall:,} open sessions.", 503)
        self._open.add(session := ServedSession(identity))
        return session

    def _name(self, session: ServedSession, id: str | None) -> None:
        if id:
            session.id = id
            self._by_id[session.identity, id] = session

    async def _close(self, session: ServedSession) -> None:
        if session not in self._open:
            return
        self._open.remove(session)
        self._by_id.pop((session.identity, session.id), None)
        with anyio.CancelScope(shield=True):
            async with session.starting:
                if session.chat:
                    await session.chat.stop()


def _identity_of(request: Scope) -> str | None:
    token = getattr(request.get("user"), "access_token", None)
    return (token.subject or token.client_id) if token else None


def _session_id_of(request: Scope) -> str | None:
    return Headers(scope=request).get(MCP_SESSION_ID_HEADER)


def _has_sessions(request: Scope) -> bool:
    """Under a version that has no sessions, the SDK neither opens one nor checks an id."""
    version = Headers(scope=request).get(MCP_PROTOCOL_VERSION_HEADER)
    return version is None or version in HANDSHAKE_PROTOCOL_VERSIONS


def _is_success(message: Message) -> bool:
    return bool(message["type"] == "http.response.start" and message["status"] < 400)
