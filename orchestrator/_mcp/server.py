"""Serves an agent's sandbox over stdio or HTTP, and decides who may connect."""

import hmac
import ipaddress
import os
import select
import socket
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import anyio
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken, TokenVerifier
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import METHOD_NOT_FOUND
from pydantic import AnyHttpUrl, ValidationError

from orchestrator._api.orchestrator import Orchestrator
from orchestrator._mcp.http_server import serve_app, with_request_limits, with_resource_metadata
from orchestrator._mcp.repl import Repl
from orchestrator._mcp.sessions import SessionLimits, Sessions
from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import AgentLike
from orchestrator._spec.declarations.budget import RateLimit
from orchestrator._spec.declarations.config import Config
from sandbox.embedding import task_group

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_STDIN = 0


async def serve_stdio(
    agent: AgentLike, *, config: Config | None = None, rate_limit: RateLimit | None = None
) -> None:
    """Serve an agent's sandbox over MCP on standard input and output, until the client leaves.

        from orchestrator.mcp import serve_stdio
        limit = RateLimit(max_evals=60)
        await serve_stdio(Lead, rate_limit=limit)

    The client gets two tools, `repl(code)` and `help(name)`, and its own model writes the code.
    The agent's tools, guard and settings apply. Its sub-agents and `HumanTool` are not available,
    and a call that needs approval is refused.

    All clients share the tools' descriptions, so an `instructions` method is not called. A request
    that is cancelled kills its snippet. Images come back as image content, unless `vision` is off.

    Args:
        agent: The agent whose sandbox is served, as a class or an instance.
        config: Default settings, as for `Orchestrator`.
        rate_limit: A limit on what the client may run.

    Raises:
        ConfigError: The agent's definition has a mistake, or the agent runs no code.
    """
    async with Orchestrator(config) as orchestrator:
        # Standard output carries the protocol. The SDK redirects it too, but only once it runs.
        with redirect_stdout(sys.stderr):
            server = await Repl(orchestrator, agent, rate_limit).server()
        await _serve_on_stdio(server)


async def serve_http(
    agent: AgentLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    verifier: TokenVerifier | None = None,
    allowed_hosts: Sequence[str] = (),
    config: Config | None = None,
    rate_limit: RateLimit | None = None,
    issuer: str | None = None,
    public_url: str | None = None,
    session_idle_timeout: float | None = 1800,
    max_sessions: int | None = 1000,
    max_sessions_per_identity: int | None = 100,
) -> None:
    """Serve an agent's sandbox over MCP's Streamable HTTP, at `/mcp`, until it is stopped.

        from orchestrator.mcp import serve_http
        token = os.environ["MCP_TOKEN"]
        await serve_http(Lead, port=8000, token=token)

    Clients get the same tools as from `serve_stdio`, and each client has its own variables. A
    client's identity is its token's subject, or else its client id. The agent's tools find it in
    `context["identity"]`.

    With a `verifier`, it publishes protected-resource metadata (RFC 9728) at
    `/.well-known/oauth-protected-resource/mcp`. A client past `max_sessions` gets a 503, and one
    past its identity's limit a 429. A request of over 2 MB, or with over 10,000 strings, commas and
    opening brackets, gets a 413.

    An expired session's next `repl` fails with `session_expired`, and the one after it has an empty
    sandbox. After ten idle timeouts, or a minute if that is longer, the session is forgotten.
    Variables need a session, so clients are made to use the `initialize` handshake. One that
    insists on working without a session starts each call with no variables.

    Args:
        agent: The agent whose sandbox is served, as a class or an instance.
        host: The address to listen on. Any but loopback needs a `token` or a `verifier`.
        port: The port to listen on. With 0, a free one is chosen. The URL is printed on standard
            error.
        token: A bearer token that every client must send.
        verifier: One of the MCP SDK's `TokenVerifier`s, to check tokens in place of `token`.
        allowed_hosts: Further names by which clients reach this server, beside `host` and
            loopback. Requests for other hosts, or from other origins, are refused.
        config: Default settings, as for `Orchestrator`.
        rate_limit: A limit on what clients may run. A client's identity, if it has one, is its key.
        issuer: The URL of the authorization server whose tokens `verifier` checks. Clients are
            sent there to sign in. The default is this server's own origin.
        public_url: The URL of `/mcp` as clients see it, if a proxy changes it. Clients that sign
            in ask for a token for this URL. The default is the URL that each request names.
        session_idle_timeout: A session that runs no code for this many seconds expires, and loses
            its process and its variables. With `None`, sessions never expire.
        max_sessions: How many sessions may be open at once, or `None` for no limit.
        max_sessions_per_identity: The same limit for each identity. All the clients that send
            `token` have one identity.

    Raises:
        ConfigError: `token` is empty or is given with `verifier`; `host` is not loopback and has
            neither; `issuer` or `public_url` is not an HTTP URL or has no `verifier`; a limit on
            sessions is not positive; the port cannot be listened on; the agent's definition has a
            mistake; or the agent runs no code.
    """
    if token is not None and (verifier or not token):
        raise ConfigError("give either a token that is not empty, or a verifier")
    if not (verifier or token or _is_loopback(host)):
        raise ConfigError(
            f"anyone who can reach {host} could run code here: give a bearer token or a verifier"
        )
    if not verifier and (issuer or public_url):
        raise ConfigError("an issuer or a public URL is for clients that sign in: give a verifier")
    for url in (issuer, public_url):
        try:
            if url is not None:
                AnyHttpUrl(url)  # it is kept as it was written, because clients compare it as text
        except ValidationError:
            raise ConfigError(f"{url!r} is not an http:// or https:// URL") from None
    limits = SessionLimits(
        session_idle_timeout=session_idle_timeout,
        max_sessions=max_sessions,
        max_sessions_per_identity=max_sessions_per_identity,
    )
    sessions = Sessions(limits)
    options: dict[str, Any] = {"middleware": [_require_sessions]}
    if verifier or token:
        # The SDK requires an issuer's URL, but never uses it in this setup.
        unused = AnyHttpUrl("http://localhost")
        options["auth"] = AuthSettings(issuer_url=unused, resource_server_url=None)
        options["token_verifier"] = _OneToken(token) if token else verifier
    async with Orchestrator(config) as orchestrator:
        server = await Repl(orchestrator, agent, rate_limit, sessions).server(**options)
        public = [urlsplit(public_url).netloc] if public_url else []
        security = _security([*_LOOPBACK_NAMES, _as_in_url(host), *allowed_hosts, *public])
        app = server.streamable_http_app(
            transport_security=security,
            session_idle_timeout=limits.seconds_remembered,
            max_sessions=None,
        )
        # At this depth, a request's token has been checked and its session has not been opened.
        manager: Any = server.session_manager
        manager.asgi_app = with_request_limits(partial(sessions.handle, manager.asgi_app))
        served = with_resource_metadata(app, security, issuer, public_url) if verifier else app
        with _listen(host, port) as listener:
            async with manager.run(), task_group() as tasks:
                tasks.start_soon(sessions.expire_idle)
                await serve_app(served, listener)
                tasks.cancel_scope.cancel()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None
    url = f"http://{_as_in_url(host)}:{listener.getsockname()[1]}/mcp"
    print(f"Serving at {url}", file=sys.stderr, flush=True)
    return listener


def _as_in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _security(names: list[str]) -> TransportSecuritySettings:
    """Allow only these hosts and origins. By default, the SDK checks them only on loopback."""
    hosts = [form for name in names for form in (name, f"{name}:*")]
    origins = [f"{scheme}://{host}" for host in hosts for scheme in ("http", "https")]
    return TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)


async def _require_sessions(request: Any, call_next: Any) -> Any:
    """Refuse `server/discover`, so that the client falls back to `initialize` and gets a session.

    Variables need a session, and the protocol's newest form has no sessions over HTTP.
    """
    if request.method == "server/discover":
        raise MCPError(METHOD_NOT_FOUND, "this server keeps sessions: use initialize")
    return await call_next(request)


class _OneToken:
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def verify_token(self, token: str) -> AccessToken | None:
        valid = hmac.compare_digest(token.encode(), self._token)
        return AccessToken(token=token, client_id="token", scopes=[]) if valid else None


async def _serve_on_stdio(server: MCPServer) -> None:
    """Run a server so that Ctrl-C or a cancellation can stop it.

    The SDK reads standard input in a thread that only the end of input can stop. So it is given a
    pipe in its place, which we can close.
    """
    original = os.dup(_STDIN)
    reading_end, writing_end = os.pipe()
    os.dup2(reading_end, _STDIN)
    os.close(reading_end)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.run_stdio_async)
            with os.fdopen(writing_end, "wb", buffering=0) as pipe:
                await _copy(original, pipe)
    except* BrokenPipeError:
        pass  # the client left without waiting for its answers
    finally:
        os.dup2(original, _STDIN)
        os.close(original)


async def _copy(source: int, pipe: BinaryIO) -> None:
    while True:
        with suppress(PermissionError):  # a file cannot be waited on, and is always ready
            await anyio.wait_readable(source)
        if not (data := os.read(source, select.PIPE_BUF)):
            return
        await anyio.wait_writable(pipe)
        pipe.write(data)
