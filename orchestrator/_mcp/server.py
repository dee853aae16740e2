"""Serving an agent: the transports, and who may connect."""

import hmac
import ipaddress
import socket
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import uvicorn
from mcp import MCPError
from mcp.server.auth.provider import AccessToken, TokenVerifier
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import METHOD_NOT_FOUND
from pydantic import AnyHttpUrl

from orchestrator._api.orchestrator import Orchestrator
from orchestrator._mcp.repl import Repl
from orchestrator._records.errors import ConfigError
from orchestrator._spec.agent import AgentLike
from orchestrator._spec.budget import RateLimit
from orchestrator._spec.config import Config

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")


async def serve_stdio(
    agent: AgentLike, *, config: Config | None = None, rate_limit: RateLimit | None = None
) -> None:
    """Serve an agent's sandbox to the client on standard input and output, until it leaves."""
    async with Orchestrator(config) as orchestrator:
        with redirect_stdout(sys.stderr):  # the SDK does this too, once it is running
            server = await Repl(orchestrator, agent, rate_limit).server()
        await server.run_stdio_async()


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
) -> None:
    """Serve an agent's sandbox over Streamable HTTP, at `/mcp`.

    Any address but loopback needs a bearer `token` or a `verifier`. A client's identity is
    `context["identity"]`, and is its key under `rate_limit`. `allowed_hosts` are further names by
    which clients reach this server.
    """
    if token is not None and (verifier or not token):
        raise ConfigError("give either a token that is not empty, or a verifier")
    verifier = _OneToken(token) if token else verifier
    if not verifier and not _is_loopback(host):
        raise ConfigError(
            f"anyone who can reach {host} could run code here: give a bearer token or a verifier"
        )
    options: dict[str, Any] = {"middleware": [_insist_on_sessions]}
    if verifier:
        issuer = AnyHttpUrl(f"http://localhost:{port}")  # the SDK wants one, and here never uses it
        options["auth"] = AuthSettings(issuer_url=issuer, resource_server_url=None)
        options["token_verifier"] = verifier
    async with Orchestrator(config) as orchestrator:
        server = await Repl(orchestrator, agent, rate_limit).server(**options)
        security = _security([*_LOOPBACK_NAMES, _as_in_url(host), *allowed_hosts])
        app = server.streamable_http_app(transport_security=security)
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        with _listen(host, port) as listener:
            await uvicorn.Server(settings).serve([listener])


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
    """Always given, since the SDK checks hosts and origins by itself only on loopback."""
    hosts = [form for name in names for form in (name, f"{name}:*")]
    origins = [f"{scheme}://{host}" for host in hosts for scheme in ("http", "https")]
    return TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)


async def _insist_on_sessions(request: Any, call_next: Any) -> Any:
    """Variables need a session, and the protocol's newest form has none over HTTP.

    Refused its opening question, a client falls back to the form that has.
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
