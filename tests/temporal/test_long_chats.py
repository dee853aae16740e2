import pytest

from orchestrator import Config, ConfigError, Orchestrator, delegate_to
from tests.agents import agent
from tests.temporal.team import Puppet


async def test_the_window_and_the_last_request_cross_a_queue(orc):
    run = await orc.submit(Puppet, f"--{'x' * 9000}", queue="east", context_window=2000)
    assert (await run.result()).reason.limit == "context_window"
    settings = {"max_iterations": 1, "answer_at_max_iterations": True}
    run = await orc.submit(Puppet, "n = 1", queue="east", **settings)
    assert (await run.result()).usage.requests == 2


async def test_a_history_processor_is_refused_where_a_worker_would_go_without_it(orc, fleet):
    with pytest.raises(ConfigError, match="history_processor cannot go to the worker"):
        await orc.submit(Puppet, "finish(1)", queue="east", history_processor=list)
    lead = agent(agents=[delegate_to(Puppet, queue="east")])
    async with Orchestrator(Config(history_processor=list), **fleet.servers) as other:
        with pytest.raises(ConfigError, match="history_processor cannot go to the worker"):
            await other.execute(lead, "go")
