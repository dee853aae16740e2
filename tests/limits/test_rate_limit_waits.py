"""A rate limit can bound requests, and can make work wait for its turn."""

import time
from functools import partial

import anyio
import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.fallback import FallbackModel

from orchestrator import Budget, ConfigError, Orchestrator, OrchestratorError, RateLimit
from orchestrator._cli.progress import row
from orchestrator._display.html import page
from orchestrator.testing import ScriptedModel, code
from tests.agents import Held, Shout, agent
from tests.processes import until
from tests.store.helpers import command, connected, runs, sql

WINDOW = 0.3
waiting = partial(RateLimit, on_exceeded="wait")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
async def orc(request, tmp_path):
    store = None if request.param == "memory" else f"sqlite:///{tmp_path}/agents.db"
    if request.param == "postgres":
        store = request.getfixturevalue("database")
    async with Orchestrator(store=store) as orc:
        yield orc


async def until_in_line(orc, count):
    lines = orc._runtime.rate_queues._queues
    await until(lambda: sum(line.length for line in lines.values()) == count)


def waits_in(outcome):
    return [(n.kind, w["limit"]) for n in outcome.trace.walk() for w in n.details.get("waits", ())]


async def test_max_requests_is_exact_under_fan_out(orc):
    Clerk = agent("Clerk", "Done.")
    outcome = await orc.parallel([(Clerk, "go")] * 9, rate_limit=RateLimit(max_requests=4))
    assert (outcome.reason.violations, len(Clerk.model.requests)) == (["max_requests"], 4)


async def test_each_attempt_is_a_request_even_if_it_fails(orc):
    first, second = ScriptedModel(ModelHTTPError(500, "a")), ScriptedModel("Done.")
    options = {"model": FallbackModel(first, second), "rate_limit": RateLimit(max_requests=1)}
    outcome = await orc.execute(agent("Clerk"), "go", **options)
    assert (outcome.reason.error, len(first.requests), second.requests) == ("rate_limited", 1, [])


@pytest.mark.parametrize(("limit", "allowed"), [("max_requests", 2), ("max_tokens", 150)])
async def test_a_request_waits_for_room_in_the_window(orc, limit, allowed):
    Lead = agent("Lead", *[code("1")] * 4, "Done.", tokens=(90, 10))
    started = time.time()
    outcome = await orc.execute(Lead, "go", rate_limit=waiting(window=WINDOW, **{limit: allowed}))
    sent = [node.started for node in outcome.trace.children if node.kind == "model"]
    assert outcome.value == "Done." and set(waits_in(outcome)) == {("model", limit)}
    assert sent[2] - started >= WINDOW and sent[4] - started >= 2 * WINDOW


async def test_a_snippet_waits_for_room_in_the_window(orc):
    limit, started = waiting(window=WINDOW, max_evals=1), time.monotonic()
    outcome = await orc.execute(agent("Lead", code("1"), code("finish(2)")), 1, rate_limit=limit)
    assert outcome.value == 2 and time.monotonic() - started >= WINDOW
    assert waits_in(outcome) == [("snippet", "max_evals")]


async def test_agents_wait_to_start_and_each_shows_its_whole_wait(orc):
    limit, started = waiting(window=WINDOW, max_agents=2), time.monotonic()
    outcome = await orc.parallel([(Shout, "a")] * 4, rate_limit=limit)
    assert outcome.value == ["A"] * 4 and time.monotonic() - started >= WINDOW
    assert all(node.waited > 0 for node in outcome.trace.children[2:])
    assert set(waits_in(outcome)) == {("agent", "max_agents")}


async def test_sub_agents_wait_for_a_running_agent_to_stop(orc):
    held, limit = Held(), waiting(max_running_agents=3)
    script = "t = {}; for i = 1, 6 do t[i] = {Held, 'wait'} end; return AgentTool.parallel(t).ok"
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(orc.eval, agent(agents=[held]), script, rate_limit=limit))
        await until_in_line(orc, 1)
        await until(lambda: len(held.started) == 2)
        await held.release()
    assert len(held.finished) == 6


async def test_a_sub_agent_does_not_wait_for_the_agents_above_it(orc):
    script, limit = "AgentTool.call(Shout, 'a').reason", waiting(max_running_agents=1)
    reason = (await orc.eval(agent(agents=[Shout]), script, rate_limit=limit)).value
    assert reason["violations"] == ["max_running_agents"]
    assert "every running agent is waiting" in reason["message"]


async def test_two_trees_that_wait_for_each_other_do_not_deadlock(orc):
    limit, results = waiting(max_running_agents=2), []
    chats = [await orc.start(agent(agents=[Shout]), rate_limit=limit) for _ in range(2)]

    async def delegate(chat):
        results.append((await chat.eval("AgentTool.call(Shout, 'a').ok")).value)
        await chat.stop()

    async with anyio.create_task_group() as tasks:
        for chat in chats:
            tasks.start_soon(delegate, chat)
    assert results == [False, True]


@pytest.mark.parametrize("field", ["max_requests", "max_agents"])
@pytest.mark.parametrize(("more", "timeout"), [({}, 60), ({"max_wait": 60}, None)])
async def test_a_turn_that_would_come_too_late_is_refused_at_once(orc, field, more, timeout):
    Clerk, limit = agent("Clerk", "Done."), waiting(window=600, **{field: 1}, **more)
    assert await orc.execute(Clerk, "go", rate_limit=limit)
    late = await orc.execute(Clerk, "go", rate_limit=limit, budget=Budget(timeout=timeout))
    assert (late.reason.violations, len(Clerk.model.requests)) == ([field], 1)
    assert "too late" in late.reason.message


@pytest.mark.parametrize("field", ["max_requests", "max_tokens", "max_running_agents"])
async def test_nothing_waits_for_a_limit_of_zero(orc, field):
    outcome = await orc.execute(agent("Clerk", "Done."), "go", rate_limit=waiting(**{field: 0}))
    assert outcome.reason.violations == [field]


async def test_max_wait_ends_a_wait_of_unknown_length(orc):
    limit = waiting(max_running_agents=1, max_wait=0.1)
    await orc.start(Shout, rate_limit=limit)
    outcome = await orc.execute(Shout, "a", rate_limit=limit)
    assert outcome.reason.error == "rate_limited" and outcome.trace.waited > 0.05


async def test_runs_take_turns_and_a_cancelled_waiter_takes_nothing(orc):
    held, limit = Held(), waiting(max_running_agents=1)
    chat = await orc.start(Shout, rate_limit=limit)
    async with anyio.create_task_group() as tasks:
        async with anyio.create_task_group() as cancelled:
            for count, (group, task) in enumerate([(cancelled, "x"), (tasks, "a"), (tasks, "b")]):
                group.start_soon(partial(orc.execute, held, task, rate_limit=limit))
                await until_in_line(orc, count + 1)
            cancelled.cancel_scope.cancel()
        await chat.stop()
    assert held.started == ["a", "b"] and not orc._runtime.rate_queues._queues


async def test_a_budget_is_checked_after_the_wait(orc):
    Clerk = agent("Clerk", "Done.", tokens=(90, 10))
    limits = {
        "rate_limit": waiting(max_requests=1, window=WINDOW),
        "budget": Budget(max_tokens=200),
    }
    outcome = await orc.parallel([(Clerk, "go")] * 4, **limits)
    assert (outcome.reason.limit, len(Clerk.model.requests)) == ("max_tokens", 2)


async def test_closing_ends_the_wait_of_a_conversation_to_start():
    async def start():
        with pytest.raises(OrchestratorError, match="closed"):
            await orc.start(Shout, rate_limit=limit)

    limit = waiting(max_agents=1, window=15)
    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks, Orchestrator() as orc:
            await orc.execute(Shout, "a", rate_limit=limit)
            tasks.start_soon(start)
            await until_in_line(orc, 1)


async def test_orchestrators_that_share_a_store_never_pass_the_limit_in_any_window(store):
    Clerk, limit = agent("Clerk", "Done."), waiting(max_requests=3, window=WINDOW)
    async with Orchestrator(store=store) as one, Orchestrator(store=store) as other:
        # The longer window keeps the key's events in the store.
        await one.execute(Shout, "a", rate_limit=RateLimit(window=600))
        async with anyio.create_task_group() as tasks:
            for orc in (one, other):
                tasks.start_soon(partial(orc.parallel, [(Clerk, "go")] * 5, rate_limit=limit))
    query = "SELECT at FROM orchestrator_rate_events WHERE counter = 'max_requests' ORDER BY at"
    times = [at for (at,) in sql(store, query)]
    assert len(times) == len(Clerk.model.requests) == 10
    assert all(later - at >= WINDOW - 1e-6 for at, later in zip(times, times[3:], strict=False))


async def test_an_agent_that_stops_in_another_orchestrator_makes_room(store):
    limit, held = waiting(max_running_agents=1), Held()
    async with Orchestrator(store=store) as one, Orchestrator(store=store) as other:
        chat = await one.start(Shout, rate_limit=limit)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(other.execute, held, "a", rate_limit=limit))
            await until_in_line(other, 1)
            await chat.stop()
    assert held.finished == ["a"]


async def test_a_request_that_is_cancelled_while_the_store_counts_it_is_taken_back(postgres):
    async def hold_up_the_next_request():
        other.exec_driver_sql("SELECT * FROM orchestrator_rate_keys FOR UPDATE")

    store, limit = postgres.new_database(), RateLimit(max_requests=2)
    Lead = agent("Lead", code("hold_up_the_next_request()"), tools=[hold_up_the_next_request])
    async with Orchestrator(store=store) as orc:
        with connected(store) as other:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(partial(orc.execute, Lead, "go", rate_limit=limit))
                await until(lambda: sql(store, "SELECT pid FROM pg_locks WHERE NOT granted"))
                tasks.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    await anyio.wait_all_tasks_blocked()
                other.rollback()
        assert await orc.execute(agent("Clerk", "Done."), "go", rate_limit=limit)
    assert len(Lead.model.requests) == 1


async def test_a_wait_is_stored_and_displayed(store):
    Clerk, limit = agent("Clerk", "Done."), waiting(max_requests=1, window=0.6)
    async with Orchestrator(store=store) as orc:
        outcomes = [await orc.execute(Clerk, "go", rate_limit=limit) for _ in range(2)]
    [at_once], [request] = (outcome.trace.children for outcome in outcomes)
    shown = f"waited {1000 * request.waited:.0f} ms"
    assert shown in row(request, 0).plain and "waited" not in row(at_once, 0).plain
    html = page(outcomes[1].trace)
    assert shown in html and "ms for max_requests" in html and "waits for limits add up" in html
    latest = (await runs(store, "list"))[0]["id"]
    assert shown in (await command("runs", "show", latest, "--store", store)).stdout


def test_max_wait_needs_waiting():
    with pytest.raises(ConfigError, match='also pass on_exceeded="wait"'):
        RateLimit(max_wait=1)
