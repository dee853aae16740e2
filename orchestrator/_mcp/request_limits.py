"""Refuses a request to our HTTP server that is too large, since the SDK reads each in one piece."""

import re
from itertools import islice

from mcp.server.transport_security import RequestBodyLimitMiddleware
from mcp.types import INVALID_REQUEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandbox.embedding import MAX_CODE_SIZE

_MAX_BYTES = 8 * MAX_CODE_SIZE  # JSON may take six bytes to write one
_MAX_TOKENS = 10_000
_TOKEN = re.compile(rb'"[^"]*"?|[,\[{]')


def with_request_limits(app: ASGIApp) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        if _has_too_many_tokens(body):
            problem = f"A request may have {_MAX_TOKENS:,} strings, commas and opening brackets."
            await refusal(problem, 413)(scope, receive, send)
        else:
            await app(scope, receive_again, send)

    return RequestBodyLimitMiddleware(check, _MAX_BYTES)


def _has_too_many_tokens(body: bytes) -> bool:
    # Without escaped backslashes and quotes, each quote that is left starts or ends a string.
    unescaped = body.replace(rb"\\", b"").replace(rb"\"", b"")
    return any(islice(_TOKEN.finditer(unescaped), _MAX_TOKENS, None))


def refusal(message: str, status: int) -> JSONResponse:
    error = {"code": INVALID_REQUEST, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)
