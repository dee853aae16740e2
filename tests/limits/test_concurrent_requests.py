"""`max_concurrent_requests` bounds the requests that an orchestrator has in flight."""

from functools import partial

import anyio
import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.fallback import FallbackModel

import orchestrator
from orchestrator import Agent, Budget, ConfigError, Orchestrator, RateLimit
from orchestrator._limits.fair_semaphore import FairSemaphore
from orchestrator.testing import ScriptedModel, code
from tests.agents import agent
from tests.processes import both_backends, until
from tests.provider import Failure, in_order


class Clerk(Agent):
    """You answer."""


class HeldModel(ScriptedModel):
    """Keeps its requests in flight until it is released, and notes the most that it had at once."""

    def __init__(self, **options):
        super().__init__(self._reply, **options)
        self.released = anyio.Event()
        self.in_flight = self.most = 0

    async def _reply(self, request):
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        try:
            await self.released.wait()
        finally:
            self.in_flight -= 1
        return "Done."


def start(tasks, orc, model, count=1, task="go", **options):
    """Start a run of `count` agents. The list that is returned gets its outcome."""
    outcomes = []

    async def run():
        outcomes.append(await orc.parallel([(Clerk, task)] * count, model=model, **options))

    tasks.start_soon(run)
    return outcomes


async def until_waiting(orc, count, key="*"):
    places = orc._runtime.request_slots._slots[key]
    await until(lambda: sum(map(len, places._waiting.values())) == count)


@both_backends
async def test_the_bound_holds_over_all_runs_and_the_trace_shows_who_waited():
    model = HeldModel()
    async with Orchestrator(max_concurrent_requests=3) as orc, anyio.create_task_group() as tasks:
        runs = [start(tasks, orc, model, 4) for _ in range(2)]
        await until_waiting(orc, 5)
        model.released.set()
    assert (model.most, len(model.requests)) == (3, 8)
    waited = [node for [outcome] in runs for node in outcome.trace.walk() if node.waited]
    assert [(node.kind, node.details["waits"][0]["limit"]) for node in waited] == [
        ("model", "max_concurrent_requests")
    ] * 5


def test_a_deep_tree_finishes_with_one_place():
    below = agent("Child", code("finish(1)"))
    for name in ("Child", "Child", "Lead"):
        script = "local r = AgentTool.parallel{{Child, 1}, {Child, 2}}.value; finish(r[1] + r[2])"
        below = agent(name, code(script), agents=[below])
    assert orchestrator.run(below, "go", max_concurrent_requests=1).unwrap() == 8


async def test_a_large_run_does_not_starve_a_small_one():
    model = HeldModel()
    async with Orchestrator(max_concurrent_requests=1) as orc, anyio.create_task_group() as tasks:
        start(tasks, orc, model, 8, "L")
        await until_waiting(orc, 7)
        start(tasks, orc, model, 2, "s")
        await until_waiting(orc, 9)
        model.released.set()
    assert "".join(request.task for request in model.requests) == "LLsLsLLLLL"


async def test_the_pause_before_a_retry_holds_no_place(provider):
    provider.reply = in_order(Failure(429, {"retry-after": "50"}))
    async with Orchestrator(max_concurrent_requests=1) as orc, anyio.create_task_group() as tasks:
        tasks.start_soon(orc.execute, Clerk, "go")
        await until(lambda: provider.requests)
        with anyio.fail_after(20):
            assert await orc.execute(Clerk, "go", model=ScriptedModel("Done."))
        assert len(provider.requests) == 1
        tasks.cancel_scope.cancel()


async def test_the_wait_for_a_rate_limit_holds_no_place():
    model, limit = ScriptedModel("Done."), RateLimit(max_requests=1, window=600, on_exceeded="wait")
    async with Orchestrator(max_concurrent_requests=1) as orc, anyio.create_task_group() as tasks:
        start(tasks, orc, model, 2, rate_limit=limit)
        await until(lambda: orc._runtime.rate_queues._queues)
        with anyio.fail_after(20):
            assert await orc.execute(Clerk, "other", model=model)
        tasks.cancel_scope.cancel()
    assert [request.task for request in model.requests] == ["go", "other"]


async def test_a_budget_is_checked_after_the_wait():
    model = HeldModel(tokens=(90, 10))
    async with Orchestrator(max_concurrent_requests=1) as orc, anyio.create_task_group() as tasks:
        outcomes = start(tasks, orc, model, 5, budget=Budget(max_tokens=200))
        await until_waiting(orc, 4)
        model.released.set()
    assert (outcomes[0].reason.limit, len(model.requests)) == ("max_tokens", 2)


async def test_a_request_that_times_out_while_it_waits_is_not_charged_or_counted(store):
    model, limit = HeldModel(tokens=(9, 1)), RateLimit(max_requests=1)
    async with Orchestrator(store=store, max_concurrent_requests=1) as orc:
        execute = partial(orc.execute, Clerk, "go", model=model, rate_limit=limit)
        async with anyio.create_task_group() as tasks:
            start(tasks, orc, model)
            await until(lambda: model.in_flight)
            late = await execute(budget=Budget(timeout=2))  # time enough to begin waiting
            model.released.set()
        assert (late.reason.error, late.usage.requests, late.usage.tokens) == ("timeout", 0, 0)
        assert late.trace.waited > 0 and not late.trace.children
        assert await execute()
    assert len(model.requests) == 2


async def test_a_request_that_fails_or_is_cancelled_frees_its_slot():
    model = HeldModel()
    async with Orchestrator(max_concurrent_requests=1) as orc:
        async with anyio.create_task_group() as tasks:
            start(tasks, orc, model, 3)
            await until_waiting(orc, 2)
            tasks.cancel_scope.cancel()
        with anyio.fail_after(20):
            assert not await orc.execute(Clerk, "go", model=ScriptedModel(ValueError("no")))
            assert await orc.execute(Clerk, "go", model=ScriptedModel("Done."))
    assert len(model.requests) == 1


async def test_a_slot_that_comes_together_with_a_cancellation_is_passed_on():
    places = FairSemaphore(1)
    await places.acquire("first")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(places.acquire, "second")
        await anyio.wait_all_tasks_blocked()
        tasks.cancel_scope.cancel()
        places.release()
    assert [places.try_acquire(), places.try_acquire()] == [True, False]


@pytest.mark.parametrize("key", ["scripted:small", "small", "scripted", "*"])
async def test_a_map_gives_each_model_its_own_bound(key):
    small, large = HeldModel(name="small"), HeldModel(name="large")
    orc = Orchestrator(max_concurrent_requests={key: 1, "scripted:large": 3})
    async with orc, anyio.create_task_group() as tasks:
        for model in (small, large):
            start(tasks, orc, model, 4)
        await until_waiting(orc, 3, key)
        await until_waiting(orc, 1, "scripted:large")
        small.released.set()
        large.released.set()
    assert (small.most, large.most) == (1, 3)


async def test_a_key_matches_the_name_that_a_model_was_given_by(provider):
    provider.reply = lambda request: "done"
    async with Orchestrator(max_concurrent_requests={provider.api.model: 1}) as orc:
        outcome = await orc.parallel([(Clerk, "go")] * 3)
    spans = sorted((n.started, n.ended) for n in outcome.trace.walk() if n.kind == "model")
    assert spans[0][1] <= spans[1][0] and spans[1][1] <= spans[2][0]


async def test_each_member_of_a_fallback_model_has_its_own_bound():
    first, second = ScriptedModel(ModelHTTPError(500, "a"), name="a"), HeldModel(name="b")
    orc = Orchestrator(max_concurrent_requests={"a": 1, "b": 2})
    async with orc, anyio.create_task_group() as tasks:
        outcomes = start(tasks, orc, FallbackModel(first, second), 5)
        await until_waiting(orc, 3, "b")
        assert len(first.requests) == 5
        second.released.set()
    assert outcomes[0].ok and second.most == 2


@pytest.mark.parametrize(("more", "warnings"), [({}, 1), ({"scripted": None}, 0)])
async def test_a_key_that_matches_nothing_is_reported_once(caplog, more, warnings):
    async with Orchestrator(max_concurrent_requests={"scripted:smal": 1, **more}) as orc:
        assert await orc.parallel([(Clerk, "go")] * 2, model=ScriptedModel("Done.", name="small"))
    assert len(caplog.messages) == warnings
    assert all("'scripted:small'" in m and "'scripted:smal'" in m for m in caplog.messages)


@pytest.mark.parametrize(
    ("bound", "message"),
    [
        *[(bad, "a whole number from 1 up, or a map") for bad in (0, -1, 1.5, True, "4", [1])],
        ({"a": 0}, r"\['a'\] must be a whole number"),
        ({1: 1}, "use its model_id"),
        ({"openai:*": 1}, "takes no patterns"),
    ],
)
def test_a_bound_that_is_not_valid_is_refused(bound, message):
    with pytest.raises(ConfigError, match=message):
        Orchestrator(max_concurrent_requests=bound)
