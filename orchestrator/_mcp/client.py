"""An MCP server's tools, as a namespace of functions in the sandbox."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from mcp import Client
from mcp.types import CallToolResult, TextContent, Tool

from orchestrator._definitions.inputs import by_name
from orchestrator._definitions.schema import schema_of
from orchestrator._definitions.tools import SchemaFunction, ToolServer
from sandbox._host.calls import CallFailed
from sandbox._host.signature import is_keyword
from sandbox._host.validation import Mismatch
from sandbox._wire.messages import Language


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
    async def connect(self) -> AsyncIterator[Sequence[SchemaFunction]]:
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
                while name in functions or is_keyword(name, "lua") or is_keyword(name, "python"):
                    name += "_"
                functions[name] = _Function(f"{self.name}.{name}", tool, client)
            yield list(functions.values())


class _Function:
    def __init__(self, name: str, tool: Tool, client: Client) -> None:
        self.name = name
        self.description = (tool.description or "").strip()
        self.inputs = tool.input_schema
        self.returns = tool.output_schema
        # A result must be an object, so servers wrap any other under this one key.
        self._wrapped = list((self.returns or {}).get("properties", ())) == ["result"]
        if self.returns and self._wrapped:
            self.returns = self.returns["properties"]["result"] | {
                "$defs": self.returns.get("$defs", {})
            }
        self._remote_name = tool.name
        self._client = client

    async def call(
        self, args: list[Any], kwargs: dict[str, Any], language: Language, supplied: object = None
    ) -> object:
        try:
            result = await self._client.call_tool(self._remote_name, self._arguments(args, kwargs))
            return self._value(result)
        except Exception as error:
            raise CallFailed(error) from error

    def _arguments(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        names = list(self.inputs.get("properties", ()))
        try:
            return schema_of(self.inputs, self.name).validate(by_name(names, args, kwargs))
        except Mismatch as error:
            raise TypeError(
                f"bad call to {self.name}: {error}. It takes {', '.join(names)}."
            ) from None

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
