"""Runs an ASGI application until it is stopped, and adds what the SDK's own lacks."""

import re
import socket
from itertools import islice
from urllib.parse import urlsplit

import anyio
import uvicorn
from mcp.server.transport_security import (
    RequestBodyLimitMiddleware,
    TransportSecurityMiddleware,
    TransportSecuritySettings,
)
from mcp.types import INVALID_REQUEST
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator._records.bounds import MAX_MCP_REQUEST_SIZE, MAX_MCP_REQUEST_TOKENS

_TOKEN = re.compile(rb'"[^"]*"?|[,\[{]')
_WELL_KNOWN = "/.well-known/oauth-protected-resource"


async def serve_app(app: ASGIApp, listener: socket.socket) -> None:
    """Serve `app` until a signal or a cancellation. Its lifespan is left to the caller."""
    server = _Server(app)

    async def serve() -> None:
        # If uvicorn were cancelled, it would leave its connections and their tasks behind.
        with anyio.CancelScope(shield=True):
            await server.serve([listener])
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        try:
            await anyio.sleep_forever()
        finally:
            server.should_exit = True


class _Server(uvicorn.Server):
    """Ends its requests when it stops. uvicorn would wait for them, and log each as an error."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests: set[anyio.CancelScope] = set()
        super().__init__(
            uvicorn.Config(
                self._handle,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_level="warning",
                timeout_graceful_shutdown=5,
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for request in self._requests:
            request.cancel()
        await super().shutdown(sockets)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}

        async def send_and_note(message: Message) -> None:
            nonlocal last
            await send(message)
            last = message

        if not self.should_exit:
            with anyio.CancelScope() as request:
                self._requests.add(request)
                try:
                    await self._app(scope, receive, send_and_note)
                finally:
                    self._requests.remove(request)
        if not self.should_exit:
            return
        if not last:
            await PlainTextResponse("The server is stopping.", 503)(scope, receive, send)
        elif last["type"] == "http.response.start" or last.get("more_body"):
            await send({"type": "http.response.body"})


def with_request_limits(app: ASGIApp) -> ASGIApp:
    """Refuse a request that is too large, since the SDK reads each in one piece."""

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        if _has_too_many_tokens(body):
            most = MAX_MCP_REQUEST_TOKENS
            problem = f"A request may have {most:,} strings, commas and opening brackets."
            await refusal(problem, 413)(scope, receive, send)
        else:
            await app(scope, receive_again, send)

    return RequestBodyLimitMiddleware(check, MAX_MCP_REQUEST_SIZE)


def _has_too_many_tokens(body: bytes) -> bool:
    # Without escaped backslashes and quotes, each quote that is left starts or ends a string.
    unescaped = body.replace(rb"\\", b"").replace(rb"\"", b"")
    return any(islice(_TOKEN.finditer(unescaped), MAX_MCP_REQUEST_TOKENS, None))


def refusal(message: str, status: int) -> JSONResponse:
    error = {"code": INVALID_REQUEST, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)


def with_resource_metadata(
    app: ASGIApp, security: TransportSecuritySettings, issuer: str | None, public_url: str | None
) -> ASGIApp:
    """Tell clients where to sign in, with the protected-resource metadata of RFC 9728.

    The SDK can publish this only for one fixed URL. A client refuses metadata for any URL but the
    one that it used, and a server has several names, so by default each request's own URL is used.
    """
    guard = TransportSecurityMiddleware(security)

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        # The host is checked first, because the answers below repeat it.
        if refused := await guard.validate_request(request):
            await refused(scope, receive, send)
            return
        resource = public_url or f"{request.url.scheme}://{request.url.netloc}/mcp"
        scheme, host, path, *_ = urlsplit(resource)
        origin, location = f"{scheme}://{host}", _WELL_KNOWN + path.removesuffix("/")
        if request.method == "GET" and scope["path"] in (_WELL_KNOWN, location):
            document = {
                "resource": resource,
                # One is required. The origin is where clients look when they are told nothing.
                "authorization_servers": [issuer or origin],
                "bearer_methods_supported": ["header"],
            }
            await JSONResponse(document)(scope, receive, send)
            return

        async def send_with_pointer(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if "www-authenticate" in headers:
                    headers["www-authenticate"] += f', resource_metadata="{origin}{location}"'
            await send(message)

        await app(scope, receive, send_with_pointer)

    return wrapped
