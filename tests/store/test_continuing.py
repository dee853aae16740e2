"""`continue_turn` takes up a turn in the middle of its snippets, after a crash or a shutdown."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import anyio
import pytest

from orchestrator import (
    Agent,
    Config,
    Context,
    Orchestrator,
    OrchestratorError,
    idempotent,
    needs_approval,
)
from orchestrator.testing import code
from tests.agents import agent
from tests.store.helpers import child, kill, said

SUMS = {
    "lua": """
        local total = 0
        for n = 1, 20 do total = total + add(n + math.random(0, 0)) end
        for _, n in ipairs(parallel_map(function(n) return add(20 + n) end, numbers, 4)) do
          total = total + n
        end
        finish(total)
    """,
    "python": "total = sum(add(n) for n in range(1, 21))\n"
    "finish(total + sum(parallel_map(lambda n: add(20 + n), numbers, 4)))",
}


def adding(tell, language):
    def add(n: int, context: Context):
        tell(("effect", (n, context.call_id)))
        return n

    def asked(name, snippet):
        return lambda request: tell(("asked", name)) or code(snippet)

    adder = agent("Adder", asked("Adder", SUMS[language]), tools=[idempotent(add)])
    inputs = "{numbers = numbers}" if language == "lua" else "{'numbers': numbers}"
    script = f"finish(AgentTool.call(Adder, 'add', {inputs}).value)"
    return agent("Lead", asked("Lead", script), agents=[adder])


async def add_up(pipe, store, id, language, is_first):
    async with Orchestrator(Config(language=language), store=store) as orc:
        chat = await orc.resume(adding(pipe.send, language), id)
        numbers = list(range(1, 31))
        turn = chat.call("go", inputs={"numbers": numbers}) if is_first else chat.continue_turn()
        pipe.send(("done", (await turn).unwrap()))


def heard_until_killed(process, chance, last_life):
    heard = []
    while not heard or heard[-1][0] != "done":
        heard.append(process.pipe.recv())
        effects = sum(kind == "effect" for kind, _ in heard)
        if not last_life and effects >= chance.randint(2, 8):
            time.sleep(chance.uniform(0, 0.004))  # so that some kills land inside a transaction
            break
    kill(process)
    with suppress(EOFError, OSError):
        while True:
            heard.append(process.pipe.recv())
    return heard


@pytest.mark.timeout(300)
async def test_fifty_calls_come_to_the_right_sum_through_many_kills(store, language):
    async with Orchestrator(store=store) as orc:
        id = (await orc.start(adding(print, language), language=language)).id
    heard, lives = [], 0
    while not heard or heard[-1][0] != "done":
        nearly_done = len({value for kind, value in heard if kind == "effect"}) > 30
        with child(add_up, store, id, language, lives == 0) as process:
            heard += heard_until_killed(process, random.Random(lives), nearly_done)
        lives += 1
    assert heard[-1] == ("done", 1275) and lives > 3
    assert [name for kind, name in heard if kind == "asked"] == ["Lead", "Adder"]
    # A call is made again only if it was in flight at a kill, and it then has the same key.
    attempts = Counter(value for kind, value in heard if kind == "effect")
    assert sorted(n for n, _ in attempts) == list(range(1, 51))
    assert attempts.total() - 50 <= 4 * (lives - 1)


def shipping(tell, language, how="hang"):
    def charge():
        tell("charge")
        return "receipt"

    async def ship():
        tell("ship")
        if how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        await anyio.sleep_forever()

    script = {
        "lua": "local receipt = charge() finish{receipt, select(2, pcall(ship))}",
        "python": "receipt = charge()\ntry: ship()\n"
        "except RuntimeError as error: finish([receipt, str(error)])",
    }
    clerk = agent("Clerk", code(script[language]), tools=[charge, ship], language=language)
    return agent("Lead", code("finish(AgentTool.call(Clerk, 1).value)"), agents=[clerk])


async def crash_while_shipping(pipe, store, language):
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(shipping(lambda _: None, language, "crash"))
        pipe.send(chat.id)
        await chat.call("go")


async def shut_down_while_shipping(store, language):
    shipping_began = anyio.Event()
    lead = shipping(lambda effect: effect == "ship" and shipping_began.set(), language)
    async with anyio.create_task_group() as tasks, Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        tasks.start_soon(chat.call, "go")
        await shipping_began.wait()
    return chat.id


@pytest.mark.parametrize("how", ["crash", "shutdown"])
async def test_a_call_that_had_begun_is_not_made_again(store, language, how):
    if how == "crash":
        with child(crash_while_shipping, store, language) as process:
            id = process.pipe.recv()
            process.wait()
    else:
        id = await shut_down_while_shipping(store, language)
    effects = []
    lead = shipping(effects.append, language)
    async with Orchestrator(store=store) as orc:
        await (await orc.resume(lead, id)).stop()  # only resuming it gives nothing up
        chat = await orc.resume(lead, id)
        assert "Do not go on with it" in said(chat.messages)[-1]
        receipt, error = (await chat.continue_turn()).value
        assert (receipt, "may or may not have had effect" in error) == ("receipt", True)
        assert (effects, lead.model.requests) == ([], [])
        assert not any("Do not go on" in str(part) for part in said(chat.messages))
        with pytest.raises(OrchestratorError, match="no turn to continue"):
            await chat.continue_turn()


def reading(read, *replies):
    class Reader(Agent):
        """Reads one part."""

        async def handle(self, task):
            return read(task)

    return agent("Lead", *replies, agents=[Reader], language="python", max_sub_agents=1)


async def crash_in_a_gather(pipe, store):
    def read(task):
        return os.kill(os.getpid(), signal.SIGKILL) if task == 40 else f"part {task}"

    script = (
        "outcomes = AgentTool.gather([(Reader, n) for n in range(50)])\n"
        "finish([r.value or r.reason['error'] for r in outcomes])"
    )
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(reading(read, code(script)))
        pipe.send(chat.id)
        await chat.call("go")


@pytest.fixture
def crashed_gather(store):
    with child(crash_in_a_gather, store) as process:
        id = process.pipe.recv()
        process.wait()
    return id


async def test_a_gather_resumes_with_the_parts_that_had_not_begun(store, crashed_gather):
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(reading(lambda task: f"new {task}"), crashed_gather)
        assert (await chat.continue_turn()).value == [
            *(f"part {n}" for n in range(40)),
            "interrupted",
            *(f"new {n}" for n in range(41, 50)),
        ]


async def test_a_new_task_can_still_reach_the_paid_results(store, crashed_gather):
    lead = reading(print, code("finish([call['result'] for call in last_calls()])"))
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, crashed_gather)
        assert (await chat.call("Carry on.")).value == [f"part {n}" for n in range(40)]
    assert "`last_calls()`" in str(said(lead.model.requests[0].messages))


def wiring(tell):
    def wire():
        tell("wired")

    return agent("Clerk", code("wire() finish('paid')"), tools=[needs_approval(wire)])


async def approve(pipe, store, request):
    async with Orchestrator(store=store) as orc:
        pipe.send("ready")
        pipe.recv()
        try:
            chat = await orc.resume(wiring(pipe.send), request.conversation)
            pipe.send((await chat.approve(request.id)).value)
        except OrchestratorError:
            pipe.send("refused")


async def test_of_two_processes_that_approve_one_request_only_one_succeeds(store):
    async with Orchestrator(store=store) as orc:
        [request] = (await orc.execute(wiring(print), "go")).pending
    with child(approve, store, request) as first, child(approve, store, request) as second:
        heard = [process.pipe.recv() for process in (first, second)]
        for process in (first, second):
            process.pipe.send("go")
        for process in (first, second):
            with suppress(EOFError):
                while True:
                    heard.append(process.pipe.recv())
    assert sorted(heard) == ["paid", "ready", "ready", "refused", "wired"]
