import gc
import sys
import time

import anyio
import pytest

from orchestrator import Agent, Budget, Context, Orchestrator, OutcomeError, RateLimit
from orchestrator._limits.rate_limiter import MemoryRateCounters
from orchestrator.testing import code
from tests.agents import Held, Shout, agent
from tests.processes import until
from tests.store.helpers import connected, sql


async def test_max_agents_is_shared_by_key_within_one_orchestrator(orc):
    async def ok(orc, key):
        return (await orc.execute(Shout, "a", rate_limit=RateLimit(key=key, max_agents=2))).ok

    assert [await ok(orc, key) for key in "aaba"] == [True, True, True, False]
    async with Orchestrator() as other:
        assert await ok(other, "a")


async def test_the_window_rolls(orc):
    limit = RateLimit(key="k", window=0.2, max_agents=1)
    started, refusals = time.monotonic(), 0
    assert await orc.execute(Shout, "a", rate_limit=limit)
    while not await orc.execute(Shout, "a", rate_limit=limit):
        refusals += 1
        await anyio.sleep(0.01)
    assert time.monotonic() - started >= 0.2 and refusals > 0


async def test_descendants_inherit_it_and_it_is_exact_under_fan_out(orc, pick):
    held = Held()
    tasks = pick("t = {}; for i = 1, 9 do t[i] = {Held, 'a'} end", "t = [(Held, 'a')] * 9")
    Child = agent("Child", code(f"{tasks}\nfinish(AgentTool.parallel(t).reason)"), agents=[held])
    outcome = await orc.eval(
        agent(agents=[Child]), "AgentTool.call(Child, 1).value", rate_limit=RateLimit(max_agents=5)
    )
    assert (outcome.value["error"], outcome.value["violations"]) == ("rate_limited", ["max_agents"])
    assert len(held.started) == 3


async def test_a_long_lived_agent_runs_from_its_start_and_a_denied_one_leaves_nothing(orc):
    limit = RateLimit(max_running_agents=2)
    chat = await orc.start(agent(agents=[Shout]), rate_limit=limit, binding_scope="conversation")
    await chat.eval("id = AgentTool.start_link(Shout).value")
    denied = await chat.eval("AgentTool.start_link(Shout).reason")
    assert denied.value["violations"] == ["max_running_agents"]
    with pytest.raises(OutcomeError, match="rate_limited"):
        await orc.start(Shout, rate_limit=limit)
    await chat.eval("AgentTool.stop(id)")
    assert (await chat.eval("AgentTool.call(Shout, 'a').ok")).value
    await chat.stop()
    assert await orc.parallel([(Shout, "a")] * 2, rate_limit=limit)


async def test_a_cancelled_agent_frees_its_slot(orc):
    held, limit = Held(), RateLimit(max_running_agents=1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: orc.execute(held, "wait", rate_limit=limit))
        await until(lambda: held.started)
        assert not await orc.execute(Shout, "a", rate_limit=limit)
        tasks.cancel_scope.cancel()
    assert await orc.execute(Shout, "a", rate_limit=limit)


@pytest.mark.parametrize(("limit", "requests"), [({"max_tokens": 300}, 3), ({"max_evals": 3}, 4)])
async def test_tokens_and_snippets_are_limited_within_a_turn(orc, limit, requests):
    Lead = agent("Lead", code("print(1)"), repeat=True, tokens=(90, 10))
    outcome = await orc.execute(Lead, "go", rate_limit=RateLimit(**limit))
    assert (outcome.reason.violations, len(Lead.model.requests)) == (list(limit), requests)
    assert outcome.output == "1\n" * 3


async def test_a_store_forgets_the_keys_that_have_gone_idle(store):
    def rows(table):
        return sql(store, f"SELECT count(DISTINCT key) FROM orchestrator_{table}")[0][0]

    daily = RateLimit(key="daily", window=86_400, max_agents=1)
    one = RateLimit(key="chat", window=600, max_running_agents=1)
    async with Orchestrator(store=store) as orc:
        assert await orc.execute(Shout, "a", rate_limit=daily)
        for key in range(40):
            await orc.execute(Shout, "a", rate_limit=RateLimit(key=key, window=600))
        chat = await orc.start(Shout, rate_limit=one)
        assert rows("rate_keys") == 42
        sql(store, "UPDATE orchestrator_rate_events SET at = at - 601")
        for _ in range(7):
            await orc.execute(Shout, "a", rate_limit=RateLimit(key="busy"))
        assert (rows("rate_keys"), rows("rate_events")) == (2, 2)
        assert not await orc.execute(Shout, "a", rate_limit=daily)
        # An agent that has run for longer than the window still has its place.
        assert not await orc.execute(Shout, "a", rate_limit=one)
        await chat.stop()
        assert await orc.execute(Shout, "a", rate_limit=one)


async def test_an_idle_key_that_another_process_has_locked_is_not_waited_for(postgres):
    store = postgres.new_database()
    async with Orchestrator(store=store) as orc:
        await orc.execute(Shout, "a", rate_limit=RateLimit(key="idle"))
        sql(store, "UPDATE orchestrator_rate_events SET at = at - 61")
        with connected(store) as other, anyio.fail_after(10):
            other.exec_driver_sql("SELECT * FROM orchestrator_rate_keys FOR UPDATE")
            assert await orc.execute(Shout, "a", rate_limit=RateLimit(key="busy"))
        assert len(sql(store, "SELECT * FROM orchestrator_rate_keys")) == 2


@pytest.mark.parametrize("max_agents", [0, 1])
async def test_an_orchestrator_forgets_the_keys_that_have_gone_idle(monkeypatch, max_agents):
    monkeypatch.setattr(MemoryRateCounters, "_PRUNE_EVERY", 0)
    key = "".join(["a", " tenant"])  # not a constant, to which this function would refer
    references = sys.getrefcount(key)
    async with Orchestrator() as orc:
        for each in (key, "another"):
            limit = RateLimit(key=each, window=1e-9, max_agents=max_agents)
            await orc.execute(Shout, "a", rate_limit=limit)
        gc.collect()
        assert sys.getrefcount(key) == references


async def test_a_budget_that_is_spent_while_the_store_checks_a_request_stops_it(postgres):
    store = postgres.new_database()

    async def hold_up_the_next_request():
        other.exec_driver_sql("SELECT * FROM orchestrator_rate_keys FOR UPDATE")

    class Spender(Agent):
        """Spends the whole budget while a request waits for the rate limit."""

        async def handle(self, task, context: Context):
            await until(lambda: sql(store, "SELECT pid FROM pg_locks WHERE NOT granted"))
            context.add_usage(input_tokens=100)
            other.rollback()

    Lead = agent("Lead", code("hold_up_the_next_request()"), tools=[hold_up_the_next_request])
    limits = {"budget": Budget(max_tokens=100), "rate_limit": RateLimit()}
    async with Orchestrator(store=store) as orc:
        with connected(store) as other:
            outcome = await orc.parallel([(Spender, "go"), (Lead, "go")], **limits)
    assert (outcome.reason.limit, len(Lead.model.requests)) == ("max_tokens", 1)
