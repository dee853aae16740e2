"""Work on a worker waits for a rate limit, and for the worker's own bound on requests."""

import pytest

from orchestrator import Orchestrator, RateLimit, delegate_to
from tests.agents import agent
from tests.processes import until
from tests.store.helpers import command, sql
from tests.temporal import team
from tests.temporal.fleet import QUICK_TO_MISS, TEAM, call, workers_on
from tests.temporal.team import Puppet


def waits_in(outcome):
    return [(n.kind, w["limit"]) for n in outcome.trace.walk() for w in n.details.get("waits", ())]


async def until_taken(store, run, times=1):
    query = f"SELECT takes FROM orchestrator_calls WHERE id = '{run.id}'"
    await until(lambda: sql(store, query)[0][0] == times)


async def test_max_requests_counts_the_requests_of_every_worker(orc):
    script = call("East", "finish(AgentTool.call(West, 'finish(1)').reason.violations)")
    outcome = await orc.eval(Puppet, script, rate_limit=RateLimit(key="two", max_requests=1))
    assert (outcome.value, outcome.usage.requests) == (["max_requests"], 1)


async def test_a_request_waits_on_a_worker_and_the_callers_trace_shows_it(orc):
    limit = RateLimit(key="slow", max_requests=1, window=1.5, on_exceeded="wait")
    outcome = await orc.eval(Puppet, call("East", call("West", "finish(1)")), rate_limit=limit)
    assert (outcome.value, waits_in(outcome)) == (1, [("model", "max_requests")])


async def test_a_submitted_run_waits_to_start_and_can_be_cancelled_meanwhile(orc, fleet, notes):
    limit = RateLimit(key="one", max_running_agents=1, on_exceeded="wait")
    options = {"queue": "east", "rate_limit": limit, "context": notes.context}
    chat = await orc.start(team.Mirror, rate_limit=limit)
    dropped, kept = [await orc.submit(Puppet, f"finish(note('{n}'))", **options) for n in "ab"]
    for run in (dropped, kept):
        await until_taken(fleet.servers["store"], run)
    await dropped.cancel()
    assert (await dropped.result()).reason.error == "stopped"
    await chat.stop()
    assert waits_in(await kept.result()) == [("agent", "max_running_agents")]
    assert notes.texts() == ["b"]


async def test_a_run_that_moves_while_it_waits_is_still_held_to_its_limit(temporal, tmp_path):
    store = f"sqlite:///{tmp_path}/agents.db"
    limit = RateLimit(max_running_agents=1, on_exceeded="wait")
    async with Orchestrator(temporal=temporal, store=store) as orc:
        chat = await orc.start(team.Mirror, rate_limit=limit)
        with workers_on(temporal, store, "moving", options=QUICK_TO_MISS):
            run = await orc.submit(team.Mirror, 1, queue="moving", rate_limit=limit)
            await until_taken(store, run)
        with workers_on(temporal, store, "moving", options=["--slots", "1"]):
            await until_taken(store, run, times=2)
            # This needs the worker's only slot, which the waiting run has lent.
            assert await (await orc.submit(team.Mirror, 2, queue="moving")).result()
            await chat.stop()
            assert waits_in(await run.result()) == [("agent", "max_running_agents")]


async def test_a_worker_has_its_own_bound_on_requests(temporal, tmp_path):
    store = f"sqlite:///{tmp_path}/agents.db"
    lead = agent(agents=[delegate_to(team.Ponderer, queue="bounded")])
    script = "AgentTool.parallel{{Ponderer, 1}, {Ponderer, 2}, {Ponderer, 3}}.ok"
    options = ["--max-concurrent-requests", "9", "--max-concurrent-requests", "scripted:slow=1"]
    with workers_on(temporal, store, "bounded", options=options):
        async with Orchestrator(temporal=temporal, store=store) as orc:
            outcome = await orc.eval(lead, script)
    spans = sorted((n.started, n.ended) for n in outcome.trace.walk() if n.kind == "model")
    assert spans[0][1] <= spans[1][0] and spans[1][1] <= spans[2][0]
    assert set(waits_in(outcome)) == {("model", "max_concurrent_requests")}


@pytest.mark.parametrize("value", ["0", "many", "=2", "openai:gpt-5.4"])
async def test_a_workers_bound_that_is_not_valid_is_refused(value, tmp_path):
    servers = ["--temporal", "unused", "--store", f"sqlite:///{tmp_path}/agents.db"]
    bound = ["--max-concurrent-requests", value]
    result = await command("worker", str(TEAM), "--queue", "east", *servers, *bound)
    assert result.exit_code == 2 and "takes a number from 1 up" in result.stderr
