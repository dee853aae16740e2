"""An agent and a token verifier for `orchestrator mcp`, and an MCP server, `shop`, to call.

Run as a script, this file serves `shop`: over HTTP if it is given a listening socket's descriptor,
and otherwise over stdio.
"""

import os
import sys

from mcp import StdioServerParameters
from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

from orchestrator import Agent, Context, HumanTool


def python_over_stdio(*arguments):
    """Parameters for a server that keeps the tests' PYTHONPATH, which the SDK would drop."""
    environment = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    return StdioServerParameters(command=sys.executable, args=list(arguments), env=environment)


def whoami(context: Context) -> str | None:
    """Who is calling.

    It comes from the bearer token.
    """
    return context["identity"]


class Helper(Agent):
    """Must stay hidden."""


class Served(Agent):
    """You know who calls."""

    tools = [whoami, HumanTool(input)]
    agents = [Helper]


class Verifier:
    async def verify_token(self, token):
        user = token.removeprefix("valid-")
        return (
            AccessToken(token=token, client_id="c", subject=user, scopes=[])
            if user != token
            else None
        )


class Item(BaseModel):
    name: str
    tags: dict[str, str]


shop = MCPServer("shop", log_level="CRITICAL")


@shop.tool()
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Both are whole.
    """
    return a + b


@shop.tool(name="get-item")
def get_item(name: str, tags: dict[str, str]) -> Item:
    return Item(name=name, tags=tags)


@shop.tool(name="end", structured_output=False)
def end(reason: str):
    if reason:
        raise ToolError(reason)
    return "ended"


class Tally(BaseModel):
    result: int


@shop.tool()
def count(entries: dict[str, int]) -> Tally:
    return Tally(result=len(entries))


@shop.tool()
def crash() -> None:
    assert __name__ == "__main__", "only as a process of its own"
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        import socket

        import uvicorn

        app = uvicorn.Config(shop.streamable_http_app(), log_level="critical")
        uvicorn.Server(app).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        shop.run()
