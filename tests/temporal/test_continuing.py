"""A queued agent's snippet goes on after its worker, or its caller, has stopped in the middle."""

import os
import random
import signal
from collections import Counter

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator.events import AgentEnded
from tests.processes import until
from tests.store.helpers import child, sql
from tests.temporal.fleet import QUICK_TO_MISS, call, long_lived, workers_on
from tests.temporal.team import Puppet

SUM = """
    local total, numbers = 0, {}
    for n = 1, 20 do total = total + add(n + math.random(0, 0)) end
    for n = 21, 50 do numbers[#numbers + 1] = n end
    for _, n in ipairs(parallel_map(add, numbers, 4)) do total = total + n end
    finish(total)
"""
WAIT = "note('before'); finish(wait_again('go'))"
PATHS = {
    "fresh": (call("East", WAIT), 2),
    "long-lived": (long_lived("East", WAIT), 2),
    "two queues": (call("East", long_lived("West", WAIT)), 3),
}


@pytest.mark.timeout(300)
async def test_fifty_calls_come_to_the_right_sum_through_killed_workers(temporal, store, notes):
    chance, outcomes = random.Random(store.partition(":")[0]), []
    kills = [chance.randint(2, 16), chance.randint(24, 36)]

    async def add_up():
        options = {"context": notes.context, "sandbox_timeout": None}
        outcomes.append(await orc.execute(Puppet, call("Pool", SUM), **options))

    def worker_at(n):
        return next((pid for pid, text in notes.all() if text.startswith(f"add {n} ")), None)

    for n in kills:
        notes.release(f"stall at {n + 4}")  # so that the snippet cannot end before a late kill
    with workers_on(temporal, store, *["pool"] * 3, options=QUICK_TO_MISS) as workers:
        async with (
            Orchestrator(temporal=temporal, store=store) as orc,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(add_up)
            for n in kills:
                pid = await until(lambda n=n: worker_at(n))
                await anyio.sleep(chance.uniform(0, 0.004))  # so that it may land in a transaction
                [victim] = [worker for worker in workers if worker.pid == pid]
                victim.kill()
                victim.wait()
                notes.withdraw(f"stall at {n + 4}")
    [outcome] = outcomes
    assert (outcome.value, outcome.usage.requests) == (1275, 2)
    assert len({pid for pid, _ in notes.all()}) == 3
    # A call is made again only if it was in flight at a kill, and it then has the same key.
    attempts = Counter(notes.texts())
    assert sorted(int(text.split()[1]) for text in attempts) == list(range(1, 51))
    assert attempts.total() - 50 <= 1 + 4


async def chat_until_killed(pipe, servers, script, context, dies_at_the_reply=False):
    def on_event(event):
        if dies_at_the_reply and isinstance(event, AgentEnded) and "queue" in event.node.details:
            os.kill(os.getpid(), signal.SIGKILL)

    async with Orchestrator(**servers, on_event=on_event) as orc:
        chat = await orc.start(Puppet, context=context)
        pipe.send(chat.id)
        await chat.call(script)


async def cut_short(how, fleet, notes, script):
    """Stop a caller while a worker waits in a tool, and return the id of its chat."""
    if how == "shutdown":
        async with anyio.create_task_group() as tasks, Orchestrator(**fleet.servers) as orc:
            chat = await orc.start(Puppet, context=notes.context)
            tasks.start_soon(chat.call, script)
            await notes.until("waiting for go")
        id = chat.id
    else:
        with child(chat_until_killed, fleet.servers, script, notes.context) as caller:
            id = caller.pipe.recv()
            await notes.until("waiting for go")
    if how != "crash":
        await notes.until("gave up on go")
    return id


def has_reply(fleet, id):
    query = f"SELECT id FROM orchestrator_calls WHERE run = '{id}' AND reply IS NOT NULL"
    return sql(fleet.servers["store"], query)


async def goes_on(orc, id, notes):
    """Resume a turn, and let its wait end once that has begun again."""

    async def release():
        await until(lambda: notes.texts().count("waiting for go") == 2)
        notes.release("go")

    chat = await orc.resume(Puppet, id, context=notes.context)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(release)
        outcome = await chat.continue_turn()
        tasks.cancel_scope.cancel()
    return outcome.value, chat.usage.requests, notes.texts().count("before")


@pytest.mark.parametrize("how", ["crash", "shutdown"])
@pytest.mark.parametrize("path", PATHS)
async def test_a_running_call_resumes_with_its_caller(orc, fleet, notes, path, how):
    script, agents = PATHS[path]
    id = await cut_short(how, fleet, notes, script)
    assert await goes_on(orc, id, notes) == ("go", agents, 1)


async def test_a_call_resumes_after_the_workers_have_given_up_on_its_caller(orc, fleet, notes):
    script, agents = PATHS["two queues"]
    id = await cut_short("crash long ago", fleet, notes, script)
    assert await goes_on(orc, id, notes) == ("go", agents, 1)


async def test_a_tool_that_is_not_idempotent_is_not_run_again(orc, fleet, notes):
    script = call("East", "finish(select(2, pcall(wait_for, 'go')))")
    id = await cut_short("shutdown", fleet, notes, script)
    outcome = await (await orc.resume(Puppet, id, context=notes.context)).continue_turn()
    assert "may or may not have had effect" in outcome.value
    assert notes.texts().count("waiting for go") == 1


@pytest.mark.parametrize("reach", [call, long_lived])
async def test_a_reply_that_came_after_the_caller_died_is_used(orc, fleet, notes, reach):
    with child(chat_until_killed, fleet.servers, reach("East", WAIT), notes.context) as caller:
        id = caller.pipe.recv()
        await notes.until("waiting for go")
    chat = await orc.resume(Puppet, id, context=notes.context)
    notes.release("go")
    await until(lambda: has_reply(fleet, id))
    assert (await chat.continue_turn()).value == "go"
    assert (notes.texts(), has_reply(fleet, id)) == (["before", "waiting for go"], [])


@pytest.mark.parametrize("reach", [call, long_lived])
async def test_a_reply_that_the_caller_had_only_just_read_is_used(orc, fleet, notes, reach):
    script = reach("East", "finish(note('once'))")
    with child(chat_until_killed, fleet.servers, script, notes.context, True) as caller:
        id = caller.pipe.recv()
        caller.wait()
    chat = await orc.resume(Puppet, id, context=notes.context)
    assert ((await chat.continue_turn()).value, notes.texts()) == ("noted once", ["once"])
