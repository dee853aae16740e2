"""The providers' real SDKs, against a loopback server that rejects a malformed history."""

import base64
import json
import sqlite3
from contextlib import closing

import anyio
import pytest
from pydantic import BaseModel
from pydantic_ai import BinaryContent

import orchestrator
from orchestrator import Agent, Config, Orchestrator, delegation
from orchestrator._store.tables import messages
from tests.agents import Held
from tests.processes import until
from tests.provider import INPUT, MESSAGES, OUTPUT, Call, Reply, in_order, on, run_code


class Sum(BaseModel):
    total: int


class Adder(Agent):
    """You add."""

    returns = Sum
    config = Config(language="python")


class Lead(Agent):
    """You lead."""

    agents = [Adder]


def test_a_whole_delegation_survives_what_providers_and_models_get_wrong(provider):
    lead = in_order(
        429,
        "",
        [Call("run_code", '{"code": "retur')],
        [run_code("r = AgentTool.call(Adder, {20, 22})"), run_code("return r.value.total")],
        500,
        "It is 42.",
    )

    def reply(request):
        if request.instructions.startswith("You lead."):
            return lead(request)
        if not request.results:
            return [run_code(f"sum({request.texts[0]})")]
        return [Call("final_result", f'{{"total": {request.results[0].split()[-1]}}}')]

    provider.reply = reply
    outcome = orchestrator.run(Lead, "add them")
    assert outcome.unwrap() == "It is 42."
    last = provider.requests[-1]
    assert "reply was empty" in last.texts[1]
    assert "run_code" in last.results[0] and last.results[2] == "Value: 42"
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (6 * INPUT, 6 * OUTPUT)


def test_the_text_protocol_sends_no_tools(provider):
    provider.reply = in_order("```lua\nreturn 6 * 7\n```", "42")
    assert orchestrator.run(Lead, "go", protocol="text").value == "42"
    assert provider.requests[1].texts == ["go", "Value: 42"]
    assert not provider.requests[0].body.get("tools")


async def test_cancelled_turns_leave_a_history_that_the_provider_accepts(provider):
    held = Held()

    class Waiter(Agent):
        """You wait."""

        agents = [held]

    stuck = [run_code("1"), run_code("AgentTool.call(Held, 'wait')"), run_code("2")]
    provider.reply = in_order(stuck, None, [run_code("n = 2"), run_code("finish(1)")], "fine")
    async with Orchestrator() as orc:
        chat = await orc.start(Waiter)
        for is_stuck in (lambda: held.started, lambda: provider.hanging):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(chat.call, "go")
                await until(is_stuck)
                tasks.cancel_scope.cancel()
        assert (await chat.call("finish early")).unwrap() == 1
        assert (await chat.call("again")).unwrap() == "fine"


def test_an_image_in_a_task_reaches_the_model_and_stays_out_of_the_trace(provider):
    pixels = b"\x89PNG\r\n\x1a\n" + bytes(range(99))
    provider.reply = lambda request: "a gradient"
    outcome = orchestrator.run(
        Lead, ["What is this?", BinaryContent(pixels, media_type="image/png")]
    )
    body = json.dumps(provider.requests[0].body)
    assert any(
        form(pixels).decode() in body for form in (base64.b64encode, base64.urlsafe_b64encode)
    )
    assert (outcome.value, outcome.trace.input) == (
        "a gradient",
        '["What is this?", "<BinaryContent>"]',
    )


async def test_blank_tasks_blank_text_and_repeated_ids_leave_a_history_that_is_accepted(provider):
    class Silent(Agent):
        """Says nothing."""

        @delegation
        def nothing(self):
            """Say nothing."""
            return "go"

        async def handle(self, task):
            return ""

    class Asker(Agent):
        """You ask."""

        agents = [Silent]

    provider.reply = in_order(
        Reply("\n\n", [run_code("return 1"), run_code("return 2")], call_id="call_0"),
        Reply(calls=[Call("Silent_nothing", "{}")], call_id="call_0"),
        *("first", "second", "third"),
    )
    image = BinaryContent(b"\x89PNG\r\n\x1a\n", media_type="image/png")
    async with Orchestrator() as orc:
        chat = await orc.start(Asker)
        answers = [(await chat.call(task)).unwrap() for task in ("", " \n", ["", image])]
    assert answers == ["first", "second", "third"]
    assert provider.requests[-1].results == ["Value: 1", "Value: 2", "(empty)"]


async def test_a_lone_surrogate_in_a_reply_is_replaced_and_the_chat_goes_on(provider):
    provider.reply = in_order(
        "half \ud83d, whole \U0001f600", [run_code("finish('\ud83d \U0001f600')")], "fine"
    )
    async with Orchestrator() as orc:
        chat = await orc.start(Lead)
        answers = [(await chat.call("go")).unwrap() for _ in range(3)]
    assert answers == ["half \ufffd, whole \U0001f600", "\ufffd \U0001f600", "fine"]


@pytest.mark.parametrize(
    "answer",
    [
        "They end their thoughts with </think> and then answer.",
        "Open with <think> and write your notes.",
        "Put notes between `<think>` and `</think>`, as in <think>notes</think>.",
        "Like this:\n```\n<think>\nnotes\n</think>\n```",
    ],
)
def test_an_answer_that_mentions_think_tags_arrives_whole(provider, answer):
    provider.reply = in_order(answer, f"<think>\nhm\n</think>\n{answer}")
    assert [orchestrator.run(Lead, "go").value for _ in range(2)] == [answer, answer]


@on(MESSAGES)
async def test_a_stored_history_that_providers_refuse_is_repaired_on_resume(provider, tmp_path):
    calls = [Reply("TEXT", [run_code("return 1")], call_id=id) for id in ("FIRST", "SECOND")]
    provider.reply = in_order(*calls, "done", "fine")
    async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
        chat = await orc.start(Lead)
        await chat.call("TASK")
        await chat.stop()
        with closing(sqlite3.connect(tmp_path / "agents.db")) as database, database:
            for change in [("TASK", ""), ("TEXT", " "), ("SECOND", "FIRST")]:
                update = f"UPDATE {messages.name} SET message = replace(message, ?, ?)"
                assert database.execute(update, change).rowcount
        chat = await orc.resume(Lead, chat.id)
        assert (await chat.call("again")).unwrap() == "fine"
    assert provider.requests[-1].texts == ["(empty)", "again"]
