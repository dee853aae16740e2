"""An agent can list an MCP server among its tools."""

import socket
import subprocess
import sys

import psutil
import pytest
from mcp import StdioServerParameters
from mcp.server import MCPServer

import orchestrator
from orchestrator import ConfigError, Orchestrator
from orchestrator.mcp import MCPTools
from orchestrator.testing import code
from tests.agents import agent
from tests.mcp import mcp_fixtures

STDIO = mcp_fixtures.python_over_stdio(mcp_fixtures.__file__)


@pytest.fixture(params=["in process", "stdio", "http"])
def server(request):
    if request.param != "http":
        yield STDIO if request.param == "stdio" else mcp_fixtures.shop
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, mcp_fixtures.__file__, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            process.kill()


async def test_its_tools_are_a_namespace_in_both_languages(server):
    Lead = agent(tools=[MCPTools("Shop", server)])
    lua = "Shop.add(1), Shop.add{a = 1, b = 5}, Shop.get_item('a', {}), Shop.end_('')"
    python = "Shop.add(1), Shop.add(a=1, b=5), Shop.get_item('a', {}), Shop.end_('')"
    async with Orchestrator() as orc:
        for language, script in (("lua", lua), ("python", python)):
            outcome = await orc.eval(Lead, script, language=language)
            assert outcome.unwrap() == [2, 6, {"name": "a", "tags": {}}, "ended"]
        assert "sold out" in (await orc.eval(Lead, "Shop.end_('sold out')")).reason.message
        assert "It takes a, b." in (await orc.eval(Lead, "Shop.add('x')")).reason.message


async def test_arguments_follow_the_same_rules_as_for_the_hosts_own_functions():
    Lead = agent(tools=[MCPTools("Shop", mcp_fixtures.shop)])
    async with Orchestrator() as orc:
        outcome = await orc.eval(Lead, "Shop.add(1, nil), Shop.count{a = 1}, Shop.count{}")
        assert outcome.value == [2, {"result": 1}, {"result": 0}]
        assert "a: Field required" in (await orc.eval(Lead, "Shop.add{aa = 1}")).reason.message


async def test_after_a_server_dies_the_next_call_reconnects():
    async with Orchestrator() as orc:
        chat = await orc.start(agent(tools=[MCPTools("Shop", STDIO)]))
        assert "Connection closed" in (await chat.eval("Shop.crash()")).reason.message
        assert (await chat.eval("Shop.add(1)")).value == 2


async def test_an_orchestrator_connects_once_and_hangs_up_when_it_closes():
    def servers():
        return [p for p in psutil.Process().children() if mcp_fixtures.__file__ in p.cmdline()]

    Child = agent("Child", code("finish(Shop.add(1))"), tools=[MCPTools("Shop", STDIO)])
    async with Orchestrator() as orc:
        assert (await orc.parallel([(Child, "go")] * 5)).value == [2] * 5
        assert len(servers()) == 1
    assert servers() == []


def test_with_on_demand_docs_200_tools_take_a_line_each_and_help_gives_the_rest():
    server = MCPServer("many", log_level="CRITICAL")
    for n in range(200):
        server.add_tool(mcp_fixtures.add, name=f"tool_{n}")
    replies = code("help('Many.tool_7')"), code("help(Many.tool_8)"), code("help('tol')"), "done"
    Lead = agent("Lead", *replies, tools=[MCPTools("Many", server)], tool_docs="on_demand")
    orchestrator.run(Lead, "go")
    first, second, third, fourth = Lead.model.requests
    assert first.instructions.count(": Add two numbers.\n") == 200
    assert "Both are whole" not in first.instructions
    assert "Many.tool_7{a: integer, b: integer = 1} -> integer" in second.last
    assert "Both are whole" in third.last and "no function 'tol'" in fourth.last


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (mcp_fixtures.shop, "list MCPTools"),
        (
            MCPTools("Shop", StdioServerParameters(command="/no/such/program")),
            "cannot connect.*Shop",
        ),
    ],
)
def test_a_server_that_cannot_be_used_is_named_before_any_model_call(tool, message):
    Lead = agent("Lead", "never", tools=[tool])
    with pytest.raises(ConfigError, match=message):
        orchestrator.run(Lead, "go")
    assert Lead.model.requests == []
