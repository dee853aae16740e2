"""No call is left on a queue, wherever asyncio's own cancellation interrupts its caller."""

from functools import partial

import anyio
import pytest
from temporalio.client import Client

from orchestrator import Budget, Orchestrator, RateLimit, delegate_to
from tests.agents import Echo, agent
from tests.store.helpers import sql
from tests.temporal.team import Here


@pytest.fixture
def store(tmp_path):
    """Only SQLite, because tests/api covers what differs between the two databases."""
    return f"sqlite:///{tmp_path}/agents.db"


@pytest.fixture
def queue(tmp_path):
    """A queue that nobody serves, and that no other test uses."""
    return tmp_path.name


async def running_workflows(temporal, queue):
    client = await Client.connect(temporal)
    query = f"TaskQueue = '{queue}' AND ExecutionStatus = 'Running'"
    return [workflow.id async for workflow in client.list_workflows(query)]


async def until_only(temporal, queue, ids):
    with anyio.move_on_after(10):  # Temporal's list of workflows lags behind them
        while await running_workflows(temporal, queue) != ids:
            await anyio.sleep(0.1)
    assert await running_workflows(temporal, queue) == ids


async def test_a_cancelled_submit_leaves_no_run(cancel, temporal, store, queue):
    async with Orchestrator(temporal=temporal, store=store) as orc:
        submission = await cancel.at_each_await(partial(orc.submit, Here, queue=queue))
    for table in ("orchestrator_calls", "orchestrator_conversations"):
        assert sql(store, f"SELECT id FROM {table}") == [(submission.id,)]
    await until_only(temporal, queue, [submission.id])


async def test_a_cancelled_caller_withdraws_its_call(cancel, temporal, store, queue):
    unserved = delegate_to(Here, queue=queue, budget=Budget(timeout=0.05))
    Lead, limit = agent(agents=[unserved]), RateLimit(max_running_agents=2)
    async with Orchestrator(temporal=temporal, store=store) as orc:
        call = partial(orc.eval, Lead, "AgentTool.call(Here).reason.error", rate_limit=limit)
        assert (await cancel.at_each_await(call)).value == "timeout"
    assert not sql(store, "SELECT * FROM orchestrator_calls")
    assert not sql(store, "SELECT * FROM orchestrator_running_agents")
    await until_only(temporal, queue, [])


async def test_a_trees_stored_count_has_only_the_agents_that_started(cancel, temporal, store):
    class Counted(Echo):
        def __init__(self):
            started.append(self)

    started = []
    async with Orchestrator(temporal=temporal, store=store) as orc:
        script = "AgentTool.call(Counted, 1)"
        await cancel.at_each_await(partial(orc.eval, agent(agents=[Counted]), script))
    assert sql(store, "SELECT sum(started) FROM orchestrator_headcounts") == [(len(started),)]
