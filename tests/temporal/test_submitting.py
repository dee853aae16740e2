import anyio
import pytest
from pydantic_ai.messages import BinaryContent, ImageUrl

from orchestrator import (
    Budget,
    BudgetExceeded,
    ConfigError,
    Orchestrator,
    RateLimit,
    StoreError,
)
from tests.store.helpers import child, runs
from tests.temporal import team
from tests.temporal.fleet import call
from tests.temporal.team import Puppet


async def test_a_submitted_run_gives_its_outcome(orc, fleet):
    handle = await orc.submit(Puppet, "print('hi'); " + call("West", "finish(pid())"), queue="east")
    outcome = await handle.result()
    assert (outcome.value, outcome.output, outcome.usage.tokens) == (fleet.west.pid, "hi\n", 20)
    assert [node.name for node in outcome.trace.walk() if node.kind == "agent"] == [
        "Puppet",
        "West",
    ]
    await handle.cancel()
    assert await handle.result() == outcome


async def submit_and_wait(pipe, servers, context):
    async with Orchestrator(**servers) as orc:
        handle = await orc.submit(Puppet, "wait_for('go'); n = 5", queue="east", context=context)
        pipe.send(handle.id)
        await handle.result()


async def test_it_outlives_its_client_and_can_then_be_resumed(orc, fleet, notes):
    with child(submit_and_wait, fleet.servers, notes.context) as client:
        id = client.pipe.recv()
        await notes.until("waiting for go")
    with pytest.raises(StoreError, match="`attach` to it instead"):
        await orc.resume(Puppet, id)
    notes.release("go")
    assert "It set n" in (await (await orc.attach(Puppet, id)).result()).value
    assert (await (await orc.resume(Puppet, id)).eval("n")).value == 5


async def test_cancel_stops_the_whole_tree_but_giving_up_the_wait_does_not(orc, notes):
    script = call("West", "wait_for('ever')")
    handle = await orc.submit(Puppet, script, queue="east", context=notes.context)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(handle.result)
        await notes.until("waiting for ever")
        tasks.cancel_scope.cancel()
    assert notes.texts() == ["waiting for ever"]
    await handle.cancel()
    await notes.until("gave up on ever")
    outcome = await handle.result()
    assert (outcome.reason.error, outcome.usage.requests) == ("stopped", 2)


async def test_a_run_waits_for_a_worker_until_it_is_cancelled(orc, fleet):
    handle = await orc.submit(team.Here, queue="nowhere")
    assert (await runs(fleet.servers["store"], "show", handle.id))["state"] == "queued"
    outcomes = []

    async def wait():
        outcomes.append(await handle.result())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
        await handle.cancel()
    assert [outcome.reason.error for outcome in outcomes] == ["stopped"]


async def test_a_contracts_result_has_its_type(orc):
    handle = await orc.submit(team.Accountant.bill, {"amounts": [1, 2]}, queue="east")
    assert (await handle.result()).value == team.Invoice(grandTotal=3)


async def test_media_cross(orc):
    media = [
        BinaryContent(b"\xff\x00", media_type="image/png"),
        ImageUrl("https://x.invalid/a.png"),
    ]
    handle = await orc.submit(team.Viewer, ["See.", *media], queue="east")
    assert (await handle.result()).value == ["See.", b"\xff\x00", "https://x.invalid/a.png"]


async def test_its_keywords_hold(orc):
    async def result(subject, task, **keywords):
        return await (await orc.submit(subject, task, queue="east", **keywords)).result()

    assert (await result(team.Spender, 1, max_iterations=2)).usage.requests == 2
    assert (await result(team.Spender, 1, budget=Budget(max_tokens=101))).reason.used == 200
    assert (await result(team.Here, 1, rate_limit=RateLimit(max_agents=0))).reason.violations
    twice = "AgentTool.call(Here); finish(AgentTool.call(Here).reason.limit)"
    assert (await result(Puppet, twice, budget=Budget(max_calls=1))).value == "max_calls"
    assert "only sub-agent is Local" in (await result(Puppet, twice, delegations=["Local"])).value
    with pytest.raises(BudgetExceeded):
        await result(team.Spender, 1, budget=Budget(max_tokens=1, on_exceeded="raise"))


async def test_mistakes_are_refused_before_anything_is_queued(orc, fleet):
    before = await runs(fleet.servers["store"], "list")
    for task, keywords, message in [
        (object(), {}, "cannot go to a worker: a value of type object"),
        (1, {"queue": " "}, "must be a name"),
        (1, {"model": Puppet.config.model}, "a Model object cannot go to the worker"),
        (1, {"context": {"when": (1, 2)}}, r"context\['when'\]"),
        (1, {"max_iteration": 1}, "Did you mean 'max_iterations'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await orc.submit(team.Mirror, task, **{"queue": "east"} | keywords)
    assert [r["id"] for r in await runs(fleet.servers["store"], "list")] == [
        r["id"] for r in before
    ]


async def test_attach_checks_the_id_and_the_class(orc):
    handle, chat = await orc.submit(team.Here, queue="east"), await orc.start(team.Here)
    for subject, id, message in [
        (team.Mirror, handle.id, "with Here, not with Mirror"),
        (team.Here, chat.id, "was not submitted"),
        (team.Here, "agent_0", "has no conversation"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await orc.attach(subject, id)


async def test_the_list_of_runs_shows_those_that_never_had_a_turn(orc, fleet):
    waiting, cancelled = [await orc.submit(team.Mirror, n, queue="unserved") for n in "ab"]
    await cancelled.cancel()
    refused = await orc.submit(team.Shout, "c", queue="east")
    with pytest.raises(ConfigError, match="not served"):
        await refused.result()
    listed = {r["id"]: (r["task"], r["state"]) for r in await runs(fleet.servers["store"], "list")}
    assert [listed[run.id] for run in (waiting, cancelled, refused)] == [
        ("a", "queued"),
        ("b", "stopped"),
        ("c", "failed"),
    ]
    assert "a call to Shout is refused" in fleet.east.output()
