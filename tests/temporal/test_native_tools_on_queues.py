import pytest
from pydantic_ai.native_tools import WebSearchTool

from orchestrator import Config, ConfigError, Orchestrator, delegate_to
from tests.agents import agent
from tests.temporal.team import Puppet


async def test_native_tools_are_refused_where_a_worker_would_go_without_them(orc, fleet):
    tools = [WebSearchTool()]
    with pytest.raises(ConfigError, match="native_tools cannot go to the worker"):
        await orc.submit(Puppet, "finish(1)", queue="east", native_tools=tools)
    async with Orchestrator(Config(native_tools=tools), **fleet.servers) as other:
        with pytest.raises(ConfigError, match="native_tools cannot go to the worker"):
            await other.execute(agent(agents=[delegate_to(Puppet, queue="east")]), "go")
        run = await other.submit(Puppet, "finish(1)", queue="east", native_tools=[])
        assert (await run.result()).value == 1
