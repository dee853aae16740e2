"""Picking, renaming, bounding and hooking a server's tools."""

import gc
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.types import CallToolResult, TextContent

from orchestrator import Agent, ConfigError, Orchestrator, needs_approval, tool
from orchestrator._mcp.repl import Repl
from orchestrator.mcp import MCPTools
from tests.agents import agent


def shop(**options):
    server = MCPServer("shop", log_level="CRITICAL", **options)
    server.add_tool(lambda item: 40, name="get-stock", description="How many are left.")
    server.add_tool(lambda: "gone", name="drop-all")
    server.add_tool(anyio.sleep_forever, name="hang")
    return server


@pytest.mark.parametrize(
    "options",
    [
        {"only": ["get-stock"]},
        {"only": "get_stock"},
        {"exclude": ["drop_all", "hang"]},
        {"only": ["get_stock", "drop_all"], "exclude": ["drop-all"]},
    ],
)
async def test_only_the_picked_tools_are_described_and_can_be_called(orc, options):
    tools = [MCPTools("Shop", shop(), **options)]
    lead = agent("Lead", lambda request: request.instructions, tools=tools)
    prompt = (await orc.execute(lead, "go")).value
    assert "Shop.get_stock" in prompt and "drop_all" not in prompt and "hang" not in prompt
    assert (await orc.eval(lead, "Shop.get_stock('bolt')")).value == "40"
    assert not await orc.eval(lead, "Shop.drop_all()")


@pytest.mark.parametrize("option", ["only", "exclude"])
async def test_a_name_that_the_server_does_not_have_is_refused(orc, option):
    lead = agent(tools=[MCPTools("Shop", shop(), **{option: ["drop_al"]})])
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"^MCPTools.*'drop_al'.*Did you mean 'drop_all'"):
            await orc.eval(lead, "1")
    with pytest.raises(ConfigError, match=f"{option} must be a list"):
        MCPTools("Shop", shop(), **{option: [1]})


async def test_tool_renames_and_bounds_a_servers_functions(orc):
    server = MCPTools("Shop", shop())
    quick = tool(needs_approval(server, only=["drop_all"]), name="Quick", timeout=0.05)
    lead = agent(tools=[server, quick])
    assert "Quick.hang did not finish" in (await orc.eval(lead, "Quick.hang()")).reason.message
    assert (await orc.eval(lead, "Shop.drop_all()")).value == "gone"
    assert (await orc.eval(lead, "Quick.drop_all()")).pending[0].tool == "Quick.drop_all"


async def test_the_hook_sees_a_call_and_the_content_beside_its_value():
    server, calls = shop(), []

    @server.tool()
    def cards(user: str) -> CallToolResult:
        content = [TextContent(type="text", text="One is 4111.")]
        return CallToolResult(content=content, structured_content=[1, 2])

    async def redact(call, proceed):
        calls.append((call.tool, call.arguments))
        return await proceed() | {"_content": "One is ****."}

    async with Orchestrator(around_tool_call=redact) as orc:
        outcome = await orc.eval(agent(tools=[MCPTools("Shop", server)]), "Shop.cards('Ada')")
    assert calls == [("Shop.cards", {"user": "Ada"})]
    assert (outcome.value, outcome.output) == ([1, 2], "Shop.cards also said: One is ****.\n")


async def test_a_server_that_was_listed_for_one_request_is_disconnected():
    closed = anyio.Event()

    @asynccontextmanager
    async def lifespan(server):
        try:
            yield
        finally:
            closed.set()

    async def serve(server):
        desk = Agent.define("Desk", "You help.", tools=[MCPTools("Shop", server)])
        assert (await orc.eval(desk, "Shop.drop_all()")).value == "gone"

    async with Orchestrator() as orc:
        await serve(shop(lifespan=lifespan))
        await serve(shop())
        gc.collect()
        await serve(shop())
        with anyio.fail_after(10):
            await closed.wait()


async def test_a_served_agents_help_searches_and_its_description_has_its_instructions():
    class Desk(Agent):
        instructions = "You check the stock."
        tools = [MCPTools("Shop", shop())]

    async with Orchestrator() as orc, Client(await Repl(orc, Desk, None).server()) as client:
        found = await client.call_tool("help", {"name": "how many bolts are left"})
        assert found.content[0].text.startswith("Shop.get_stock{item")
        assert (await client.list_tools()).tools[0].description.startswith("You check the stock.")
