"""Tells clients where to sign in, with the protected-resource metadata of RFC 9728.

The SDK can publish this only for one fixed URL. A client refuses metadata for any URL but the one
that it used, and a server has several names, so by default each request's own URL is used here.
"""

from urllib.parse import urlsplit

from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from pydantic import AnyHttpUrl, ValidationError
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator._records.errors import ConfigError

_WELL_KNOWN = "/.well-known/oauth-protected-resource"


class ResourceMetadata:
    def __init__(self, issuer: str | None, public_url: str | None) -> None:
        self._issuer = _checked(issuer)
        self._public_url = _checked(public_url)
        self.hosts = [urlsplit(public_url).netloc] if public_url else []
        """The host of the public URL, which requests must be allowed to name."""

    def added_to(self, app: ASGIApp, security: TransportSecuritySettings) -> ASGIApp:
        """Wrap `app`, so that it serves the metadata and points to it when it asks for a token."""
        guard = TransportSecurityMiddleware(security)

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope)
            # The host is checked first, because the answers below repeat it.
            if refusal := await guard.validate_request(request):
                await refusal(scope, receive, send)
                return
            resource = self._public_url or f"{request.url.scheme}://{request.url.netloc}/mcp"
            scheme, host, path, *_ = urlsplit(resource)
            origin, location = f"{scheme}://{host}", _WELL_KNOWN + path.removesuffix("/")
            if request.method == "GET" and scope["path"] in (_WELL_KNOWN, location):
                await self._document(resource, origin)(scope, receive, send)
                return

            async def send_with_pointer(message: Message) -> None:
                if message["type"] == "http.response.start":
                    headers = MutableHeaders(scope=message)
                    if "www-authenticate" in headers:
                        headers["www-authenticate"] += f', resource_metadata="{origin}{location}"'
                await send(message)

            await app(scope, receive, send_with_pointer)

        return wrapped

    def _document(self, resource: str, origin: str) -> JSONResponse:
        return JSONResponse(
            {
                "resource": resource,
                # One is required. The origin is where clients look when they are told nothing.
                "authorization_servers": [self._issuer or origin],
                "bearer_methods_supported": ["header"],
            }
        )


def _checked(url: str | None) -> str | None:
    """Return the URL as it was written, because clients compare issuers as text."""
    if url is not None:
        try:
            AnyHttpUrl(url)
        except ValidationError:
            raise ConfigError(f"{url!r} is not an http:// or https:// URL") from None
    return url
