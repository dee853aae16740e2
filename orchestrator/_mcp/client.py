"""An MCP server's tools, as a namespace of functions in the sandbox."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types import CallToolResult, TextContent, Tool

from orchestrator._mcp.schemas import ToolArguments, unwrapped_result
from orchestrator._spec.tools import Language, SchemaFunction, ToolServer
from sandbox.embedding import CallFailed, check_name


class ToolError(Exception):
    """The server ran the tool, and it failed."""


class MCPTools(ToolServer):
    """An MCP server's tools, for an agent's `tools`. Snippets call them as `name.tool(...)`.

        shop = MCPTools("Shop", "http://localhost:8000/mcp")
        class Lead(Agent):
            tools = [shop]

    An orchestrator connects when an agent first needs the server, and keeps that one connection
    until it closes. A failure to connect is a `ConfigError`. If the connection dies, that call
    fails and the next snippet reconnects.

    A tool's name is changed to one that both languages can write: `get-item` becomes `get_item`,
    and `end` becomes `end_`. A call returns the structured result if there is one, and otherwise
    the content, as a list if it has several blocks.

    Args:
        name: The name of the namespace in the sandbox.
        server: What `mcp.Client` takes: a URL, `StdioServerParameters`, or an `MCPServer` in this
            process.
        **options: Further keywords for `mcp.Client`.
    """

    def __init__(self, name: str, server: Any, **options: Any) -> None:
        self.name = name
        self._server = server
        self._options = options

    @asynccontextmanager
    async def connect(self, on_lost: Callable[[], None]) -> AsyncIterator[Sequence[SchemaFunction]]:
        """Connect to the server for the length of an `async with`. The orchestrator calls this.

        Args:
            on_lost: Is called when a tool call finds that the connection has closed.

        Yields:
            One function for each of the server's tools.

        Raises:
            Exception: Whatever `mcp.Client` raises if it cannot connect or list the tools.
        """
        async with Client(self._server, **self._options) as client:
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            functions: dict[str, SchemaFunction] = {}
            # The tools are sorted, so that neither the prompt nor the names depend on the order in
            # which the server lists them.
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
        unwrapped = unwrapped_result(tool.output_schema)
        self.returns = unwrapped or tool.output_schema
        self._wrapped = bool(unwrapped)
        self._arguments = ToolArguments(name, tool.input_schema)
        self._remote_name = tool.name
        self._client = client
        self._on_lost = on_lost

    async def call(
        self, args: list[Any], kwargs: dict[str, Any], language: Language, supplied: object = None
    ) -> object:
        try:
            result = await self._client.call_tool(
                self._remote_name, self._arguments.bind(args, kwargs)
            )
            return self._value(result)
        except Exception as error:
            if isinstance(error, ConnectionClosedError):
                self._on_lost()
            raise CallFailed(error) from error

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
