"""What the store holds, and what a model is told, after the host is killed with SIGKILL."""

import itertools
import random
import re
import time
from collections import Counter
from contextlib import suppress

import anyio
import pytest

from orchestrator import Agent, Orchestrator, delegation
from orchestrator.testing import code, tool_call
from tests.agents import REPLACED, Echo, Held, agent
from tests.store.helpers import child, command, kill, runs, said, walk

LASTING = {"binding_scope": "conversation"}
SNIPPET = (
    "steps = steps + 1; effect('{0}a'); AgentTool.call(id, '{0}b'); effect('{0}c'); return steps"
)


def busy_agent(tell):
    """An agent that calls `tell` at each effect and at each request to its model.

    Either one shows that the store has acknowledged every step before it.
    """

    def effect(label: str):
        tell(("effect", label))
        return f"did {label}"

    class Helper(Agent):
        """Has an effect."""

        def handle(self, task):
            return effect(task)

    def reply(request):
        tell(("asked", said(request.messages)))
        return "Done." if request.last.startswith("Value") else code(SNIPPET.format(request.task))

    members = {"tools": [effect], "agents": [Helper], "tokens": (3, 1)}
    return agent("Busy", reply, repeat=True, **members, **LASTING)


async def keep_busy(pipe, store, id, life):
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(busy_agent(pipe.send), id)
        for turn in itertools.count():
            (await chat.call(f"{life}.{turn}")).unwrap()
            pipe.send(("answered", said(chat.messages)))


def heard_until_killed(process, chance):
    heard = [process.pipe.recv() for _ in range(chance.randint(1, 9))]
    # The random delay makes some of the kills land inside a transaction.
    time.sleep(chance.uniform(0, 0.015))
    kill(process)
    with suppress(EOFError, OSError):
        while True:
            heard.append(process.pipe.recv())
    return heard


@pytest.mark.timeout(300)
async def test_sigkill_at_fifty_moments_loses_no_acknowledged_step(store):
    busy, effects, interrupted = busy_agent(print), [], 0
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(busy)
        await chat.eval("steps = 0; id = AgentTool.start_link(Helper).value")
        for life in range(50):
            known = len(said(chat.messages))
            await chat.stop()
            with child(keep_busy, store, chat.id, life) as process:
                heard = heard_until_killed(process, random.Random(life))
            chat = await orc.resume(busy, chat.id)
            parts = said(chat.messages)

            for kind, acknowledged in heard:
                if kind != "effect":
                    assert parts[: len(acknowledged)] == acknowledged

            # The variables and the usage were saved at the same step as the messages.
            steps = [part for part in parts if str(part).startswith("Value: ")]
            assert steps == [f"Value: {n + 1}" for n in range(len(steps))]
            assert (await chat.eval("steps")).value == len(steps)
            responses = sum(message.kind == "response" for message in chat.messages)
            assert (chat.usage.requests, chat.usage.tokens) == (responses, 4 * responses)

            # The model hears of every effect of a snippet that was cut short.
            labels = [label for kind, label in heard if kind == "effect"]
            effects += labels
            for report in (p for p in parts[known:] if str(p).startswith("Error (interrupted)")):
                interrupted += 1
                [*_, snippet] = (part["code"] for part in parts if isinstance(part, dict))
                begun = [label for label in labels if f"'{label}'" in snippet]
                assert all(label in report for label in begun)
                assert all(f"-> did {label}" in report for label in begun[:-1])

    assert max(Counter(effects).values()) == 1
    trace = (await runs(store, "show", chat.id))["trace"]
    inputs = " ".join(n["input"] for n in walk(trace) if n["name"] in ("effect", "Helper"))
    assert set(effects) <= set(re.findall(r"\d+\.\d+[abc]", inputs))
    assert 5 <= interrupted <= 48, "the kills did not fall both in and between snippets"


def stuck_agent(pipe, how, **settings):
    def charge(amount: int):
        pipe.send(("charge", amount))
        return "receipt 17"

    async def ship(item: str):
        pipe.send("stuck")
        await anyio.sleep_forever()

    class Clerk(Agent):
        """Does paperwork."""

        @delegation
        def file(self, form: str):
            """File a form."""
            return form

        async def handle(self, task):
            return await ship(task) if task == "slow" else f"filed {task}"

    async def think(request):
        await ship("")

    reply = {
        "snippet": code("total = 2; charge(5); ship('lamp')"),
        "contracts": [tool_call("Clerk_file", form="quick"), tool_call("Clerk_file", form="slow")],
        "request": think,
    }[how]
    return agent("Shop", reply, tools=[charge, ship], agents=[Clerk], **LASTING, **settings)


async def get_stuck(pipe, store, how, settings):
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(stuck_agent(pipe, how, **settings))
        pipe.send(chat.id)
        await chat.eval("total = 1")
        await chat.call("Sell the lamp.")


class Silent:
    def send(self, what):
        raise AssertionError(f"{what} was run again")


async def after_a_crash(store, how, **settings):
    """Kill a host whose agent is stuck, and resume the conversation.

    Return the messages of the model's next request, and the value of the variable `total`.
    """
    with child(get_stuck, store, how, settings) as process:
        id = process.pipe.recv()
        while process.pipe.recv() != "stuck":
            pass
    model = agent("Shop", "Sorry.").model
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(stuck_agent(Silent(), how, **settings), id, model=model)
        assert (await chat.call("What happened?")).value == "Sorry."
        return said(model.requests[0].messages), (await chat.eval("total")).value


@pytest.mark.parametrize("protocol", ["tools", "text"])
async def test_the_model_is_told_what_an_interrupted_snippet_had_done(store, protocol):
    (task, _, report, note, notice, question), total = await after_a_crash(
        store, "snippet", protocol=protocol
    )
    assert (task, question, total) == ("Sell the lamp.", "What happened?", 1)
    assert report.splitlines() == [
        "Error (interrupted): the host crashed while this was running. It was not run again, since "
        "its calls may have had effects.",
        "Finished first:",
        "- charge [5] -> receipt 17",
        "Begun, and may or may not have had effect:",
        '- ship ["lamp"]',
        "Do not repeat the calls that finished. In your next snippet, `last_calls()` gives them "
        "all, each with its `name`, its `arguments`, and its whole `result` or `error`.",
        "Variables, functions and imports are as they were before this snippet.",
    ]
    assert "Do not go on with it unless asked" in note
    assert notice == f"({REPLACED})"


async def test_every_interrupted_native_call_gets_an_answer(store):
    parts, _ = await after_a_crash(store, "contracts", max_sub_agents=1)
    assert '- Clerk.file {"form": "quick"} -> filed quick\nBegun' in parts[3]
    assert parts[4].startswith("Interrupted too")


async def test_a_task_that_the_model_had_not_answered_is_kept_and_not_redone(store):
    parts, _ = await after_a_crash(store, "request")
    assert parts[0] == "Sell the lamp."
    assert parts[1].startswith("(A crash interrupted that task")
    states = [turn["error"] for turn in (await latest_trace(store))["children"]]
    assert states == [None, "interrupted", None, None]


async def latest_trace(store):
    [run] = await runs(store, "list")
    return (await runs(store, "show", run["id"]))["trace"]


def stuck_later(pipe, script, **settings):
    """An agent that runs `script` in its first step, and hangs in its second."""

    async def hang():
        pipe.send("stuck")
        await anyio.sleep_forever()

    return agent("Lead", code(script), code("hang()"), tools=[hang], agents=[Held], **settings)


async def get_stuck_later(pipe, store, script, settings):
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(stuck_later(pipe, script, **settings))
        await chat.cast("Go.")
        await chat.call("And then.")


async def resumed_after(orc, store, script, **settings):
    with child(get_stuck_later, store, script, settings) as process:
        process.pipe.recv()
    [run] = await runs(store, "list")
    return await orc.resume(stuck_later(Silent(), script, **settings), run["id"])


async def test_casts_that_a_crash_lost_are_named_once_and_stay_in_the_trace(store):
    script = "id = AgentTool.start_link(Held, 'done').value; AgentTool.call(id, 'done too')\n"
    script += "AgentTool.cast(id, 'wait'); AgentTool.cast(id, 'queued')"
    async with Orchestrator(store=store) as orc:
        chat = await resumed_after(orc, store, script, **LASTING)
        assert said(chat.messages)[-1].endswith("not sent again:\n- Held wait\n- Held queued")
        await chat.stop()
        again = await orc.resume(stuck_later(Silent(), script, **LASTING), chat.id)
        assert again.messages == chat.messages
    turns = [node for node in walk(await latest_trace(store)) if node["kind"] == "agent"]
    assert {turn["input"]: turn["error"] for turn in turns} == {
        **dict.fromkeys(["done", "done too"]),
        **dict.fromkeys(["Go.", "wait", "queued", "And then."], "interrupted"),
    }
    assert len(turns) == 6
    assert "hang()" in (await command("runs", "show", chat.id, "--store", store)).stdout


async def test_what_lasts_a_turn_ends_with_one_that_crashed(store):
    async with Orchestrator(store=store) as orc:
        chat = await resumed_after(orc, store, "id = AgentTool.start_link(Held).value")
        assert "Variables" not in said(chat.messages)[-2]
        assert (await chat.eval("rawget(_G, 'id') == nil")).value is True


def lead_of(sub_agent):
    return agent(agents=[sub_agent, Echo], **LASTING)


async def get_a_sub_agent_stuck(pipe, store):
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead_of(stuck_agent(pipe, "snippet")))
        await chat.eval("id = AgentTool.start_link(Shop).value")
        pipe.send(chat.id)
        await chat.eval("AgentTool.call(id, 'Sell the lamp.')")


async def test_an_interrupted_sub_agent_is_told_too(store):
    with child(get_a_sub_agent_stuck, store) as process:
        id, _, _ = (process.pipe.recv() for _ in range(3))
    shop = agent("Shop", lambda request: said(request.messages)[2])
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead_of(shop), id)
        told = (await chat.eval("AgentTool.call(id, 'Well?').value")).value
    assert "- charge [5] -> receipt 17" in told
