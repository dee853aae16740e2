"""Keeps the bulk of a reply from the SDK, which would validate and copy it in one piece.

A middleware sets that part aside, and the task that made the request reads it in slices.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from orchestrator._spec.schemas.json_schemas import Json
from sandbox.embedding import in_slices, pause

T = TypeVar("T")

_parts: ContextVar[Json] = ContextVar("set_aside")


async def with_parts_set_aside(request: Awaitable[T]) -> tuple[T, Json]:
    """Await a request. Return the SDK's result, and the fields that were kept from it."""
    parts: Json = {}
    token = _parts.set(parts)
    try:
        return await request, parts
    finally:
        _parts.reset(token)


async def set_aside(
    request: Any, call_next: Callable[[Any], Awaitable[Json]], *, sdk_checks_results: bool
) -> Json:
    """This is a middleware for `mcp.Client`. It must be the outermost."""
    reply, parts = await call_next(request), _parts.get(None)
    if parts is None or reply.get("resultType", "complete") != "complete":
        return reply
    if request.method == "tools/call":
        parts.update(content=reply["content"], structuredContent=reply.get("structuredContent"))
        return reply | {"content": []} | ({} if sdk_checks_results else {"structuredContent": {}})
    if request.method == "tools/list" and not sdk_checks_results:
        parts["tools"], for_sdk = await in_slices(_divided, reply["tools"])
        return reply | {"tools": for_sdk}
    return reply


def _divided(tools: list[Json]) -> tuple[list[Json], list[Json]]:
    """The SDK must see a tool that wants an argument repeated in an HTTP header."""
    ours: list[Json] = []
    for_sdk: list[Json] = []
    for tool in tools:
        (for_sdk if _names_a_header(tool) else ours).append(tool)
    return ours, for_sdk


def _names_a_header(data: Any) -> bool:
    pause()
    if isinstance(data, dict):
        return "x-mcp-header" in data or any(map(_names_a_header, data.values()))
    return isinstance(data, list) and any(map(_names_a_header, data))
