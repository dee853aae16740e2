"""The providers' real SDKs, against a loopback server that rejects a malformed history."""

import base64
import json

import anyio
import pytest
from pydantic import BaseModel
from pydantic_ai import BinaryContent

import orchestrator
from orchestrator import Agent, Config, Orchestrator
from tests.agents import Held
from tests.processes import until
from tests.provider import INPUT, OUTPUT, Call, run_code


class Sum(BaseModel):
    total: int


class Adder(Agent):
    """You add."""

    returns = Sum
    config = Config(language="python")


class Lead(Agent):
    """You lead."""

    agents = [Adder]


def in_order(*replies):
    replies = iter(replies)
    return lambda request: next(replies)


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


@pytest.mark.parametrize("status", [429, 500])
def test_a_lasting_failure_is_a_model_error_after_the_sdks_own_retries(provider, status):
    provider.reply = lambda request: status
    outcome = orchestrator.run(Lead, "go")
    assert (outcome.reason.error, outcome.reason.cause.status_code) == ("model_error", status)
    assert "try later" in outcome.reason.message
    assert (len(provider.requests), outcome.usage.requests) == (3, 0)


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
    provider.reply = in_order(stuck, None, [run_code("finish(1)"), run_code("2")], "fine")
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
    assert base64.b64encode(pixels).decode() in json.dumps(provider.requests[0].body)
    assert (outcome.value, outcome.trace.input) == (
        "a gradient",
        '["What is this?", "<BinaryContent>"]',
    )
