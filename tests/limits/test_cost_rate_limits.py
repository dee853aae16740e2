"""A rate limit caps what a key spends, and the command's options set a budget."""

import json

import pytest

from orchestrator import Agent, Budget, ConfigError, Context, Orchestrator, RateLimit
from orchestrator._store.counters import _Key
from orchestrator._store.database import Database
from orchestrator.testing import code
from tests.agents import Shout, agent
from tests.store.helpers import child, command, sql

DAY = 86_400
A_DIME = Budget(rates={"input": 1000, "output": 1000})  # for a request of 100 tokens


def monthly(dollars, **more):
    return RateLimit(key="acme", window=30 * DAY, max_cost=dollars, **more)


class Spender(Agent):
    """Spends as many dollars as its task says."""

    async def handle(self, task, context: Context):
        context.add_usage(cost=task)


async def spend(pipe, store, dollars):
    async with Orchestrator(store=store) as orc:
        await orc.execute(Spender, dollars, rate_limit=monthly(1))
    pipe.send("spent")


async def test_a_sub_agent_stops_when_the_cost_is_reached_exactly(orc):
    Child = agent("Child", code("print(1)"), repeat=True, tokens=(90, 10), max_iterations=20)
    outcome = await orc.eval(
        agent(agents=[Child]),
        "AgentTool.call(Child, 1).reason",
        budget=A_DIME,
        rate_limit=monthly(1),
    )
    assert (outcome.value["violations"], len(Child.model.requests)) == (["max_cost"], 10)
    assert "max_cost is 1.0, over 2,592,000 s" in outcome.value["message"]


async def test_cost_counts_across_processes_until_it_has_left_the_window(store):
    def pass_days(days):
        sql(store, f"UPDATE orchestrator_rate_events SET at = at - {days * DAY}")

    async def has_room(dollars):
        return (await orc.execute(Shout, "a", rate_limit=monthly(dollars))).ok

    with child(spend, store, 0.75) as process:
        process.pipe.recv()
    async with Orchestrator(store=store) as orc:
        pass_days(20)
        assert await orc.execute(Spender, 0.25, rate_limit=monthly(1))
        assert (await has_room(1), await has_room(1.000001)) == (False, True)
        pass_days(9)
        waited = await orc.execute(
            Shout, "a", rate_limit=monthly(1, on_exceeded="wait", max_wait=1)
        )
        assert "is at least 86" in waited.reason.message  # a day, less a moment
        pass_days(2)
        assert (await has_room(0.25), await has_room(0.250001)) == (False, True)
        assert (await has_room(0), await has_room(float("inf"))) == (False, True)


async def test_a_model_with_no_price_is_an_error_before_any_request(orc):
    lead = agent("Lead", "Done.", agents=[agent("Child", "Done.")])
    with pytest.raises(ConfigError, match=r"max_cost cannot hold over Lead.*no known price"):
        await orc.execute(lead, "Go.", rate_limit=monthly(1))
    with pytest.raises(ConfigError, match="max_cost cannot hold over Child"):
        await orc.eval(lead, "1", rate_limit=monthly(1))
    assert lead.model.requests == []


async def test_reported_usage_with_no_price_is_an_error(orc):
    def search(context: Context):
        context.add_usage(input_tokens=5)

    outcome = await orc.eval(agent(tools=[search]), "search()", rate_limit=monthly(1))
    assert "max_cost cannot hold over usage with no price" in outcome.reason.message


async def test_totals_stay_right_when_an_amount_is_taken_back_or_the_clock_goes_back(store):
    def count(transaction):
        key = _Key(transaction, RateLimit(window=100))
        for key.now in (1000, 1010, 1020, 1015):
            key.add("max_requests", 1)
        key.take_back({"max_requests": 1}, 1010)
        return [key.count("max_requests") for key.now in (1020, 1105, 1117, 1120)]

    database = Database(store, create=True)
    try:
        assert await database.write(count) == [3, 2, 2, 0]
    finally:
        await database.close()


@pytest.mark.parametrize(("flag", "limit"), [("--max-cost", "0.25"), ("--max-tokens", "250")])
async def test_the_command_takes_a_budget(tmp_path, flag, limit):
    (file := tmp_path / "spending.py").write_text(
        "from orchestrator import Agent, Context\n"
        "def buy(context: Context):\n"
        "    context.add_usage(input_tokens=100, cost=0.1)\n"
        "class Buyer(Agent):\n"
        "    'Buys.'\n"
        "    tools = [buy]\n"
    )
    (script := tmp_path / "a.lua").write_text("for i = 1, 9 do buy() end")
    result = await command("eval", script, "--agent", f"{file}:Buyer", flag, limit, "--json")
    outcome = json.loads(result.stdout)
    assert (result.exit_code, outcome["usage"]["requests"]) == (1, 3)
    assert flag[2:].replace("-", "_") in outcome["reason"]["message"]
