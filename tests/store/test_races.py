"""Two processes that want the same thing at the same moment."""

from contextlib import ExitStack, contextmanager

import anyio
import pytest

from orchestrator import Budget, Orchestrator, OutcomeError, RateLimit, StoreError
from tests.agents import Echo, Shout, agent
from tests.processes import until
from tests.store.helpers import child, everything_in, kill, sql


@pytest.fixture
def database(new_database):
    return new_database


async def obey(pipe, store):
    async with Orchestrator(store=store) as orc:
        pipe.send("ready")
        while True:
            function, *args = pipe.recv()
            pipe.send(await function(orc, *args))


@contextmanager
def racers(store):
    """Start two processes on one store. They start together, so they race to create its tables."""
    with ExitStack() as stack:
        both = [stack.enter_context(child(obey, store)) for _ in range(2)]
        assert [process.pipe.recv() for process in both] == ["ready", "ready"]
        yield both


def race(both, *order):
    for process in both:
        process.pipe.send(order)
    return [process.pipe.recv() for process in both]


async def take(orc, id):
    try:
        await orc.resume(Echo, id)
    except StoreError as error:
        return str(error).split(":")[0].removeprefix(id)
    return "mine"


async def test_one_of_two_gets_an_id(store):
    with racers(store) as both:
        async with Orchestrator(store=store) as orc:
            ids = [(await orc.start(Echo)).id for _ in range(10)]
        for id in ids:
            assert sorted(race(both, take, id)) == [" is in use", "mine"]


async def test_an_id_is_free_as_soon_as_its_owner_is_killed(store):
    async with Orchestrator(store=store) as orc:
        id = (await orc.start(Echo)).id
    with racers(store) as (first, second):
        assert race([first], take, id) == ["mine"]
        assert race([second], take, id) == [" is in use"]
        kill(first)
        assert race([second], take, id) == ["mine"]


async def try_twenty(orc, how, limit):
    allowed = []

    async def attempt():
        try:
            if how == "start":
                await orc.start(Echo, rate_limit=limit)
            else:
                (await orc.eval(Echo, "1", rate_limit=limit)).unwrap()
            allowed.append(1)
        except OutcomeError as error:
            assert error.reason.error == "rate_limited"

    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(attempt)
    return len(allowed)


@pytest.mark.parametrize(
    ("how", "counter"),
    [("eval", "max_agents"), ("eval", "max_evals"), ("start", "max_running_agents")],
)
def test_two_processes_get_exactly_what_a_rate_limit_allows(store, how, counter):
    with racers(store) as both:
        for key in range(3):
            limit = RateLimit(key=key, window=600, **{counter: 23})
            assert sum(race(both, try_twenty, how, limit)) == 23


def test_a_dead_process_has_no_running_agents(store):
    limit = RateLimit(max_running_agents=20)
    with racers(store) as (first, second):
        assert race([first], try_twenty, "start", limit) == [20]
        assert race([second], try_twenty, "start", limit) == [0]
        kill(first)
        started = 0
        # A database server takes a moment to notice that its client has died.
        while not started:
            [started] = race([second], try_twenty, "start", limit)
        assert started + race([second], try_twenty, "start", limit)[0] == 20


async def test_tokens_count_across_orchestrators_until_the_window_has_passed(store):
    lead = agent("Lead", "Done.", tokens=(80, 20))
    limit = RateLimit(key="a secret", max_tokens=100, window=600)
    async with Orchestrator(store=store) as one, Orchestrator(store=store) as other:
        assert await one.execute(lead, "Go.", rate_limit=limit)
        assert (await other.execute(lead, "Go.", rate_limit=limit)).reason.violations == [
            "max_tokens"
        ]
        assert await other.execute(lead, "Go.", rate_limit=RateLimit(key="another", max_tokens=100))
        sql(store, "UPDATE orchestrator_rate_events SET at = at - 601")
        assert await other.execute(lead, "Go.", rate_limit=limit)
    assert len(everything_in(store)["orchestrator_rate_events"]) == 3


async def test_a_stopped_agent_makes_room_in_another_orchestrator(store):
    limit = RateLimit(max_running_agents=1)
    async with Orchestrator(store=store) as one, Orchestrator(store=store) as other:
        chat = await one.start(Echo, rate_limit=limit)
        assert not await other.execute(Echo, 1, rate_limit=limit)
        await chat.stop()
        assert await other.execute(Echo, 1, rate_limit=limit)
        await until(lambda: not sql(store, "SELECT * FROM orchestrator_running_agents"))


async def test_a_call_that_a_rate_limit_refuses_does_not_use_up_max_calls(store):
    lead = agent(agents=[Shout], budget=Budget(max_calls=2, on_exceeded="raise"))
    script = "AgentTool.gather{{Shout, 'a'}, {Shout, 'b'}, {Shout, 'c'}}"
    async with Orchestrator(store=store) as orc:
        first, *rest = (await orc.eval(lead, script, rate_limit=RateLimit(max_agents=2))).value
    assert (first[1], [reason["error"] for _, reason in rest]) == ("A", ["rate_limited"] * 2)
