"""A server's list of tools can have pages, can change, and has to arrive in time."""

from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import INVALID_PARAMS

from orchestrator import ConfigError
from orchestrator.mcp import MCPTools
from orchestrator.testing import code
from tests.agents import agent


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_tool_that_the_server_announces_is_there_in_the_same_turn(orc, mode):
    server, heard = MCPServer("bank", log_level="CRITICAL"), []

    @server.tool()
    async def log_in(request: Context) -> None:
        server.add_tool(lambda: "17", name="balance")
        server.remove_tool("log_in")
        tell = request.session.send_tool_list_changed
        await (tell if mode == "legacy" else request.notify_tools_changed)()

    async def hear(message):
        heard.append(message.method)

    tools = [MCPTools("Bank", server, mode=mode, message_handler=hear)]
    lead = agent("Lead", code("Bank.log_in()"), code("finish(Bank.balance())"), tools=tools)
    assert (await orc.execute(lead, "go")).unwrap() == "17"
    before, after = (request.instructions for request in lead.model.requests)
    assert "balance" not in before and "Bank.balance" in after and "log_in" not in after
    assert "notifications/tools/list_changed" in heard


@pytest.mark.parametrize(("has_more", "names"), [(True, ["a", "b"]), (False, ["a"])])
async def test_an_empty_cursor_is_followed_unless_the_server_refuses_it(orc, has_more, names):
    server = MCPServer("pages", log_level="CRITICAL")
    for name in "ab":
        server.add_tool(lambda: None, name=name)

    async def in_pages(request, call_next):
        if request.method != "tools/list":
            return await call_next(request)
        is_first = (request.params or {}).get("cursor") is None
        if not (is_first or has_more):
            raise MCPError(INVALID_PARAMS, "no such cursor")
        reply = await call_next(request)
        first, second = reply["tools"]
        return reply | ({"tools": [first], "nextCursor": ""} if is_first else {"tools": [second]})

    lead = agent("Lead", "done", tools=[MCPTools("S", server, middleware=[in_pages])])
    await orc.execute(lead, "go")
    assert [name for name in "ab" if f"S.{name}" in lead.model.requests[0].instructions] == names


async def test_a_server_that_is_slow_to_connect_is_given_its_connect_timeout(orc):
    @asynccontextmanager
    async def never():
        yield await anyio.sleep_forever()

    with pytest.raises(ConfigError, match=r"connect_timeout of 0\.05 s"):
        await orc.eval(agent(tools=[MCPTools("S", never(), connect_timeout=0.05)]), "1")
    with pytest.raises(ConfigError, match="connect_timeout must be"):
        MCPTools("S", never(), connect_timeout="60")
