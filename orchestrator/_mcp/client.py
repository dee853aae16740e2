"""An MCP server's tools, as a namespace of functions in the sandbox."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types import CallToolResult, TextContent, Tool

from orchestrator._spec.inputs import by_name
from orchestrator._spec.schema import schema_of
from orchestrator._spec.tools import Language, SchemaFunction, ToolServer
from sandbox.embedding import CallFailed, Mismatch, check_name


class ToolError(Exception):
    """The server ran the tool, and it failed."""


class MCPTools(ToolServer):
    """List this in an agent's `tools`, and snippets get the server's tools as `name.tool(...)`.

    `server` and the keywords are those of `mcp.Client`: a URL, `StdioServerParameters`, or an
    `MCPServer` in this process. An orchestrator connects when it first needs to, and only once.
    """

    def __init__(self, name: str, server: Any, **options: Any) -> None:
        self.name = name
        self._server = server
        self._options = options

    @asynccontextmanager
    async def connect(self, on_lost: Callable[[], None]) -> AsyncIterator[Sequence[SchemaFunction]]:
        async with Client(self._server, **self._options) as client:
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            functions: dict[str, SchemaFunction] = {}
            # Sorted, so that neither the prompt nor the names depend on the server's order.
            for tool in sorted(tools, key=lambda tool: (not tool.name.isidentifier(), tool.name)):
                name = re.sub(r"\W|^(?=\d)", "_", tool.name, flags=re.ASCII)
                while name in functions or _is_keyword(name):
                    name += "_"
                functions[name] = _Function(f"{self.name}.{name}", tool, client, on_lost)
            yield list(functions.values())


class _Function:
    def __init__(self, name: str, tool: Tool, client: Client, on_lost: Callable[[], None]) -> None:
        self.name = name
        self.description = inspect.cleandoc(tool.description or "")
        self.inputs = tool.input_schema
        self.returns = tool.output_schema
        self._wrapped = _is_wrapper(self.returns or {})
        if self.returns and self._wrapped:
            definitions = {"$defs": self.returns.get("$defs", {})}
            self.returns = self.returns["properties"]["result"] | definitions
        self._remote_name = tool.name
        self._client = client
        self._on_lost = on_lost

    async def call(
        self, args: list[Any], kwargs: dict[str, Any], language: Language, supplied: object = None
    ) -> object:
        try:
            result = await self._client.call_tool(self._remote_name, self._arguments(args, kwargs))
            return self._value(result)
        except Exception as error:
            if isinstance(error, ConnectionClosedError):
                self._on_lost()
            raise CallFailed(error) from error

    def _arguments(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        names = list(self.inputs.get("properties", ()))
        # ToolServers tend to ignore a misspelt argument, and would then run with its default.
        strict = (
            {"additionalProperties": False} if "properties" in self.inputs else {}
        ) | self.inputs
        try:
            return schema_of(strict, self.name).validate(by_name(self.inputs, args, kwargs))
        except Mismatch as error:
            takes = ", ".join(names) or "nothing"
            raise TypeError(f"bad call to {self.name}: {error}. It takes {takes}.") from None

    def _value(self, result: CallToolResult) -> object:
        blocks = [
            block.text
            if isinstance(block, TextContent)
            else block.model_dump(exclude_none=True, mode="json")
            for block in result.content
        ]
        if result.is_error:
            raise ToolError(" ".join(map(str, blocks)))
        if result.structured_content is not None:
            return (
                result.structured_content["result"] if self._wrapped else result.structured_content
            )
        return blocks[0] if len(blocks) == 1 else blocks or None


def _is_keyword(name: str) -> bool:
    try:
        check_name(name, "lua")
        check_name(name, "python")
    except ValueError:
        return True
    return False


def _is_wrapper(schema: dict[str, Any]) -> bool:
    """A structured result is an object, so the SDK wraps any other in one. That has no title, or in
    older versions one like `addOutput`.
    """
    unnamed = schema.get("title", "Output").endswith("Output")
    return bool(unnamed) and list(schema.get("properties", ())) == ["result"]
