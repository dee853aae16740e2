"""A tree whose agents are in three processes behaves as it does in one."""

import os
import time

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider

from orchestrator import (
    Agent,
    Budget,
    BudgetExceeded,
    Config,
    ConfigError,
    InvalidResult,
    Orchestrator,
    RateLimit,
    delegate_to,
)
from tests.agents import Shout, agent
from tests.processes import SPIN, both_backends, until
from tests.store.helpers import runs, sql, walk
from tests.temporal import team
from tests.temporal.fleet import call
from tests.temporal.team import Puppet


def lead_of(*agents, **site):
    return agent(agents=[delegate_to(each, **{"queue": "east"} | site) for each in agents])


@both_backends
async def test_a_tree_spans_both_workers(orc, fleet, new_guests):
    inner = "finish{pid(), AgentTool.call(Here).value}"
    outcome = await orc.eval(Puppet, f"return {{pid(), AgentTool.call(East, '{inner}').value}}")
    assert outcome.value == [os.getpid(), [fleet.east.pid, fleet.west.pid]]
    await until(lambda: not new_guests())


async def test_its_trace_events_and_usage_are_those_of_a_local_tree(fleet):
    def shape(nodes):
        return [(node.kind, node.status, node.result, node.output, node.usage) for node in nodes]

    script = "print('hi'); return AgentTool.call(%s, 'finish(whoami())').value"
    seen = {"Local": [], "East": []}
    traces = {}
    for name, below in (("Local", "Local"), ("East", "West")):
        async with Orchestrator(**fleet.servers, on_event=seen[name].append) as orc:
            outcome = await orc.eval(Puppet, call(name, script % below), context={"user": 7})
        traces[name] = trace = outcome.trace
        assert {node.trace_id for node in trace.walk()} == {trace.trace_id}
        assert all(child.parent is node for node in trace.walk() for child in node.children)
    local, remote = (list(traces[name].walk()) for name in seen)
    # A model's reply quotes the script, which names a different sub-agent in each tree.
    for node in (*local, *remote):
        node.result = node.result.replace("West", "Local")
    assert shape(remote) == shape(local)
    assert outcome.usage.tokens == 30
    assert list(map(type, seen["East"])) == list(map(type, seen["Local"]))
    assert [
        node.details["worker"].split(":")[-1] for node in remote if "queue" in node.details
    ] == [
        str(fleet.east.pid),
        str(fleet.west.pid),
    ]
    stored = await runs(fleet.servers["store"], "show", trace.details["conversation"])
    assert [(n["name"], n["usage"]["requests"]) for n in walk(stored["trace"])] == [
        (node.name, node.usage.requests) for node in remote
    ]


async def test_opentelemetrys_trace_crosses(fleet):
    async with Orchestrator(**fleet.servers, tracer_provider=TracerProvider()) as orc:
        trace = (await orc.eval(Puppet, call("East", "finish(1)"))).trace
    [east] = trace.children[0].children
    assert {node.details["span"] for node in east.walk()} == {east.details["span"]}
    assert {node.trace_id for node in trace.walk()} == {trace.trace_id}


async def test_the_timeout_kills_the_tree_on_both_workers_within_a_second(
    orc, fleet, notes, new_guests
):
    script = call("East", call("West", "note('spinning'); " + SPIN["lua"]))
    outcome = await orc.eval(Puppet, script, sandbox_timeout=3, context=notes.context)
    await until(lambda: not new_guests())
    assert time.time() - outcome.trace.children[0].started < 3 + 1
    assert (outcome.reason.error, notes.all()) == ("timeout", [(fleet.west.pid, "spinning")])
    snippets = [node.status for node in outcome.trace.walk() if node.kind == "snippet"]
    assert snippets == ["error", "cancelled", "cancelled"]
    assert outcome.usage.requests == 2


async def test_a_cancellation_reaches_the_bottom_of_the_tree(orc, fleet, notes, new_guests):
    script = call("East", call("West", "wait_for('ever')"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: orc.eval(Puppet, script, context=notes.context))
        await notes.until("waiting for ever")
        tasks.cancel_scope.cancel()
    # This is far shorter than the snippet's deadline, which would also end the tree.
    with anyio.fail_after(5):
        await notes.until("gave up on ever")
        await until(lambda: not new_guests())


async def test_max_calls_is_exact_under_fan_out(orc):
    fan_out = """
        local tasks, ok = {}, 0
        for i = 1, 10 do tasks[i] = {Rationed} end
        for _, r in ipairs(AgentTool.gather(tasks)) do ok = ok + (r.ok and 1 or 0) end
        finish(ok)
    """
    assert (await orc.eval(Puppet, fan_out)).value == 3
    assert (await orc.eval(Puppet, call("East", fan_out))).value == 3


async def test_a_grandparents_max_tokens_stops_its_grandchild(orc):
    lead = lead_of(Puppet, budget=Budget(max_tokens=250))
    inner = "finish{AgentTool.call(Spender, 1).reason, AgentTool.budget().tokens}"
    script = (
        f"return {{AgentTool.call(Puppet, '{inner}').value, AgentTool.call(Puppet, '1').reason}}"
    )
    outcome = await orc.eval(lead, script)
    (at_the_bottom, left), at_the_top = outcome.value
    for reason in (at_the_bottom, at_the_top):
        assert (reason["limit"], reason["allowed"], reason["used"]) == ("max_tokens", 250, 310)
    assert (left, outcome.usage.tokens) == (0, 310)


async def test_what_the_caller_has_spent_counts_on_the_worker(orc):
    budget = Budget(max_cost=0.205, rates={"input": 1000, "output": 1000})
    outcome = await orc.execute(Puppet, "finish(AgentTool.call(Spender, 1).reason)", budget=budget)
    assert outcome.value["used"] == outcome.usage.cost == pytest.approx(0.21)


async def test_a_budget_that_raises_does_so_in_the_host(orc):
    with pytest.raises(BudgetExceeded) as caught:
        budget = Budget(max_tokens=150, on_exceeded="raise")
        await orc.eval(Puppet, call("East", "pcall(AgentTool.call, Spender, 1)"), budget=budget)
    assert caught.value.reason.used == 210


async def test_a_calls_own_timeout_leaves_the_snippet_running(orc, notes):
    lead = lead_of(team.Slow, budget=Budget(timeout=1))
    outcome = await orc.eval(lead, "AgentTool.call(Slow, 'ever').reason", context=notes.context)
    assert (outcome.value["error"], outcome.value["allowed"]) == ("timeout", 1)
    await notes.until("gave up on ever")


@pytest.mark.parametrize(
    ("limits", "error"),
    [
        ({"max_depth": 2}, "depth_exceeded"),
        ({"max_tree_agents": 2}, "budget_exceeded"),
        ({"rate_limit": RateLimit(key="agents", max_agents=3)}, "rate_limited"),
        ({"rate_limit": RateLimit(key="running", max_running_agents=3)}, "rate_limited"),
    ],
    ids=["depth", "tree", "agents", "running"],
)
async def test_limits_on_agents_cross(orc, limits, error):
    third = "finish(AgentTool.call(Local, 'finish(1)').reason.error)"
    assert (await orc.eval(Puppet, call("East", call("West", third)), **limits)).value == error


async def test_context_crosses_if_it_is_plain(orc):
    script = call("East", call("West", "finish(whoami())"))
    context = {"user": {"roles": ["admin"]}, "n": 1.5}
    assert (await orc.eval(Puppet, script, context=context)).value == context
    with pytest.raises(ConfigError, match=r"context\['client'\] cannot go to the worker"):
        await orc.eval(Puppet, script, context={"client": Budget()})
    lead = lead_of(Puppet, context={"client": "none"})
    replaced = await orc.eval(lead, call("Puppet", "finish(whoami())"), context={"client": orc})
    assert replaced.value == {"client": "none"}


async def test_values_beyond_temporals_cap_cross_whole(orc, fleet):
    value = {"text": "x" * 5_000_000, "odd": [b"\xff", 2**80, "\ud800", None, 1.0, {1: 2}]}
    script, lead = "AgentTool.call(Mirror, value).value", lead_of(team.Mirror)
    assert (await orc.eval(lead, script, inputs={"value": value}, language="python")).value == value
    leftover = "SELECT id FROM orchestrator_calls WHERE id != run"
    await until(lambda: not sql(fleet.servers["store"], leftover))


async def test_contracts_cross(orc):
    lead = lead_of(team.Accountant)
    assert (await orc.eval(lead, "Accountant.bill({1, 2}, 4).value")).value == {"grandTotal": 7}
    assert "amounts" in (await orc.eval(lead, "Accountant.bill('x')")).reason.message
    with pytest.raises(InvalidResult) as caught:
        await orc.eval(lead, "Accountant.bill{amounts = {}}")
    assert caught.value.reason.content == {"grandTotal": "nothing"}


@pytest.mark.parametrize("task", ["object", "fail"])
async def test_failures_read_as_they_do_locally(orc, task):
    script = f"AgentTool.call(Odd, '{task}').reason"
    local = await orc.eval(agent(agents=[team.Odd]), script)
    assert (await orc.eval(lead_of(team.Odd), script)).value == local.value


async def test_an_instance_is_the_one_in_the_workers_file(orc):
    outcome = await orc.eval(
        lead_of(team.Greeter("Unused")), "AgentTool.call(Greeter, 'you').value"
    )
    assert outcome.value == "Hello, you"


async def test_a_worker_serves_only_what_its_file_defines(orc):
    with pytest.raises(ConfigError, match=r"on a worker, Shout is not served\. Its file has: Acc"):
        await orc.eval(lead_of(Shout), "AgentTool.call(Shout, 'x')")


async def test_the_callers_model_crosses_by_name(fleet):
    script = "AgentTool.call(Modelless, 'x')"
    async with Orchestrator(**fleet.servers) as orc:
        with pytest.raises(ConfigError, match="on a worker, Modelless has no model"):
            await orc.eval(lead_of(team.Modelless), script)
        with pytest.raises(ConfigError, match="'nobody:site' cannot be used"):
            await orc.eval(lead_of(team.Modelless, model="nobody:site"), script)
    async with Orchestrator(Config(model="nobody:base"), **fleet.servers) as orc:
        with pytest.raises(ConfigError, match="'nobody:base' cannot be used"):
            await orc.eval(lead_of(team.Modelless), script)


async def test_a_queue_that_nobody_serves_is_named(orc, caplog):
    lead = lead_of(team.Here, queue="nowhere")
    outcome = await orc.eval(lead, "AgentTool.call(Here)", sandbox_timeout=1)
    assert outcome.reason.error == "timeout"
    assert "no worker took Here from the queue 'nowhere'" in caplog.text


async def test_a_worker_with_another_store_is_found_out(fleet, tmp_path):
    async with Orchestrator(**fleet.servers | {"store": f"sqlite:///{tmp_path}/other.db"}) as orc:
        with pytest.raises(ConfigError, match=r"give it the same store, .*other\.db"):
            await orc.eval(Puppet, "AgentTool.call(Here)")


async def test_a_long_lived_agent_keeps_its_state_and_the_order_of_its_messages(
    orc, fleet, new_guests
):
    script = """
        id = AgentTool.start_link(East, 'seen = {}; function add(n) seen[#seen + 1] = n end').value
        for n = 1, 3 do AgentTool.cast(id, 'add(' .. n .. ')') end
    """
    chat = await orc.start(Puppet)
    await chat.eval(script)
    assert (await chat.eval("AgentTool.call(id, 'finish(seen)').value")).value == [1, 2, 3]
    assert chat.usage.requests == 9
    assert len(new_guests()) == 1
    await chat.eval("AgentTool.stop(id)")
    await until(lambda: not new_guests())


async def test_a_long_lived_agent_on_a_worker_comes_back_with_its_root(fleet):
    async with Orchestrator(**fleet.servers) as orc:
        chat = await orc.start(Puppet)
        await chat.eval("id = AgentTool.start_link(East).value; AgentTool.call(id, 'n = 41')")
    async with Orchestrator(**fleet.servers) as orc:
        chat = await orc.resume(Puppet, chat.id)
        assert (await chat.eval("AgentTool.call(id, 'finish(n + 1)').value")).value == 42


LEAVE_A_CAST = "AgentTool.call(id, [=[AgentTool.start_link(West, [[wait_for('go')]])]=])"


async def test_a_timeout_ends_what_a_finished_call_left_running(orc, notes):
    chat = await orc.start(Puppet, sandbox_timeout=3, context=notes.context)
    await chat.eval("id = AgentTool.start_link(East).value; AgentTool.call(id, 'n = 1')")
    assert (await chat.eval(f"{LEAVE_A_CAST}; wait_for('ever')")).reason.error == "timeout"
    with anyio.fail_after(1):
        await notes.until("gave up on go")
    assert (await chat.eval("AgentTool.call(id, 'finish(n)').value")).value == 1


async def test_what_a_cast_spends_after_its_call_is_counted(orc, notes):
    chat = await orc.start(Puppet, context=notes.context)
    await chat.eval(f"id = AgentTool.start_link(East).value; {LEAVE_A_CAST}")
    await notes.until("waiting for go")
    await chat.stop()
    assert chat.usage.requests == 3


async def test_a_cast_that_is_still_queued_when_its_call_ends_is_counted_too(orc, notes):
    async def requests(where):
        busy = f"""AgentTool.start_link(Local, "wait_for('{where}')")"""
        chat = await orc.start(Puppet, context=notes.context)
        for script in [
            f"id = AgentTool.start_link({where}).value",
            f"AgentTool.call(id, [[s = {busy}.value]])",
            """AgentTool.call(id, [[AgentTool.cast(s, "note('queued')")]])""",
        ]:
            (await chat.eval(script)).unwrap()
        notes.release(where)
        await chat.eval("AgentTool.call(id, [[AgentTool.call(s, 'finish(1)')]])")
        await chat.stop()
        return chat.usage.requests

    assert await requests("East") == await requests("Local") == 11


async def test_usage_that_host_code_reports_counts_before_it_returns(orc, notes):
    script = "AgentTool.start_link(Payer, 'ever'); repeat until AgentTool.budget().tokens == 0"
    limits = {"budget": Budget(max_tokens=100), "sandbox_timeout": 20}
    assert await orc.eval(Puppet, script, context=notes.context, **limits)


class Unplaced(Agent):
    """Has a sub-agent that runs on a queue."""

    agents = [delegate_to(Shout, queue="east")]


async def test_a_queue_needs_temporal_before_anything_runs():
    async with Orchestrator() as orc:
        for attempt in (orc.eval(Unplaced, "1"), orc.submit(Shout, "x", queue="east")):
            with pytest.raises(ConfigError, match=r"Shout is to run on a queue, which needs Orch"):
                await attempt
