"""A pydantic-ai sub-agent's history, pauses and turns outlast the orchestrator that began them."""

import anyio
import pydantic_ai
from pydantic_ai import BinaryContent, ToolReturn
from pydantic_ai.capabilities import ProcessHistory

from orchestrator import Orchestrator
from orchestrator.testing import ScriptedModel, tool_call
from tests.agents import agent
from tests.core.test_pydantic_ai_approvals import CALL, WIRE, clerk
from tests.images import png

START = "id = AgentTool.start_link(Writer).value"


def contents(request):
    return " ".join(part.content for message in request.messages for part in message.parts)


async def test_a_long_lived_one_comes_back_with_its_history(store):
    sub = pydantic_ai.Agent(ScriptedModel("first", contents), name="Writer")
    lead = agent(agents=[sub], binding_scope="conversation")
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        await chat.eval(f"{START}; AgentTool.call(id, 'one')")
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        assert (await chat.eval("return AgentTool.call(id, 'two').value")).value == "one first two"
        assert chat.usage.requests == 2


async def test_a_history_that_the_agent_has_shortened_is_stored_as_it_is(store):
    forget = ProcessHistory(lambda messages: messages[-1:] if len(messages) == 5 else messages)
    model = ScriptedModel("a", "b", "c", contents)
    sub = pydantic_ai.Agent(model, name="Writer", capabilities=[forget])
    lead = agent(agents=[sub], binding_scope="conversation")
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        (await chat.eval(f"{START}; for n = 1, 3 do AgentTool.call(id, n):unwrap() end")).unwrap()
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        assert (await chat.eval("return AgentTool.call(id, 4).value")).value == "3 c 4"


async def test_a_result_that_cannot_be_stored_fails_only_that_agent(store):
    sub = clerk([], tool_call("connect"))
    sub.tool_plain(name="connect")(lambda: object())
    async with Orchestrator(store=store) as orc:
        outcome = await orc.eval(agent(agents=[sub]), "finish(AgentTool.call(Clerk, 1).reason)")
    assert outcome.value["error"] == "failed" and "serialize" in outcome.value["message"]


async def test_a_result_with_bytes_and_media_is_stored(store):
    sub = clerk([], tool_call("draw"))
    image = BinaryContent(png(), media_type="image/png")
    sub.tool_plain(name="draw")(lambda: ToolReturn([b"\xff", image], content=["a chart", image]))
    async with Orchestrator(store=store) as orc:
        assert "a chart" in (await orc.eval(agent(agents=[sub]), CALL)).value


async def test_each_decision_can_come_to_another_orchestrator(store):
    sub = clerk(effects := [], WIRE, tool_call("look_up"), tool_call("wire", amount=6))
    lead = agent(agents=[sub])
    async with Orchestrator(store=store) as orc:
        id = (await orc.eval(lead, CALL)).conversation
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, id)
        await chat.deny(chat.pending[0].id, "no")
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, id)
        outcome = await chat.approve(chat.pending[0].id)
    assert outcome.value == "A person denied the call to wire: no | found | sent 6"
    assert effects == ["looked up", 6] and len(sub.model.requests) == 2


async def cut_short_and_continued(store, sub, reached):
    lead = agent(agents=[sub])
    async with anyio.create_task_group() as tasks, Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        tasks.start_soon(chat.eval, CALL)
        await reached.wait()
    async with Orchestrator(store=store) as orc:
        return await (await orc.resume(lead, chat.id)).continue_turn()


async def test_a_tool_call_that_was_cut_short_is_not_made_again(store):
    reached, sub = anyio.Event(), clerk(effects := [], tool_call("slow"))

    @sub.tool_plain
    async def slow():
        effects.append("begun")
        reached.set()
        await anyio.sleep_forever()

    outcome = await cut_short_and_continued(store, sub, reached)
    assert "may or may not have had effect" in outcome.value and effects == ["begun"]


async def test_a_request_that_was_cut_short_is_sent_again(store):
    reached, sub = anyio.Event(), clerk(effects := [])

    async def hang(request):
        reached.set()
        await anyio.sleep_forever()

    sub.model = ScriptedModel(tool_call("look_up"), hang, lambda request: request.last)
    outcome = await cut_short_and_continued(store, sub, reached)
    assert outcome.value == "found" and effects == ["looked up"]
