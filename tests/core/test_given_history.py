"""`start(messages=...)` begins from another chat's history, or from any agent's."""

import pydantic_ai
import pytest
from pydantic_ai.messages import (
    BinaryContent,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import FunctionModel

from orchestrator import ConfigError, Orchestrator, OutcomeError
from orchestrator.testing import ScriptedModel, code
from tests.agents import Echo, agent
from tests.provider import in_order
from tests.store.helpers import everything_in
from tests.windows import Helper, text_in


def user(*parts):
    return ModelRequest([UserPromptPart(p) if isinstance(p, str) else p for p in parts])


def calls(*ids):
    return ModelResponse([ToolCallPart("look", {"for": id}, id) for id in ids])


def result(id, content):
    return ToolReturnPart("look", content, id)


async def a_pydantic_ai_run():
    replies = iter(
        [
            [ToolCallPart("weather", {"city": 5})],
            [ToolCallPart("weather", {"city": "Oslo"})],
            [TextPart("Warm.")],
            [TextPart("Cold.")],
        ]
    )
    model = FunctionModel(lambda messages, info: ModelResponse(next(replies)))
    other = pydantic_ai.Agent(model, system_prompt="Be a pirate.", instructions="Say arr.")

    @other.tool_plain
    def weather(city: str) -> dict:
        return {"degrees": -3}

    @other.output_validator
    def check(text: str) -> str:
        if text == "Warm.":
            raise pydantic_ai.ModelRetry("Look again.")
        return text

    return (await other.run("How is Oslo?")).all_messages()


async def test_a_chat_begins_from_another_chats_messages_and_shares_nothing(orc):
    first = await orc.start(agent("First", code("print(42)"), "It is 42."))
    await first.call("What is it?")
    given = first.messages
    second = await orc.start(lead := agent("Second", "Still 42."), messages=given)
    assert second.messages == given
    given[0].parts[0].content = "changed"
    assert (await second.call("And now?")).value == "Still 42."
    [request] = lead.model.requests
    assert request.messages[0].parts[0].content == "What is it?" and len(request.messages) == 5
    assert request.instructions.startswith("You are Second.")


@pytest.mark.parametrize("options", [{}, {"protocol": "text"}, {"language": None}], ids=str)
async def test_a_provider_accepts_the_history_of_a_pydantic_ai_agent(provider, options):
    provider.reply = in_order("fine")
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, messages=await a_pydantic_ai_run(), **options)
        assert (await chat.call("And now?")).unwrap() == "fine"
    [request] = provider.requests
    body = str(request.body)
    assert all(each in body for each in ("How is Oslo?", "-3", "valid string", "Look again."))
    assert "pirate" not in body and "Say arr" not in body
    assert len(request.results) == (0 if options else 2)


async def test_a_provider_accepts_a_history_in_any_disorder(provider):
    provider.reply = in_order("fine")
    given = [
        ModelRequest([SystemPromptPart("Be a pirate.")]),
        ModelResponse([TextPart("Welcome.")]),
        calls("a", "b", "c"),
        user("hurry", result("c", "C"), result("nobody", "stray")),
        user(result("a", ["A", 1])),
        ModelResponse([]),
        user(" ", "lone \ud800"),
        calls("a"),
        user(result("a", "")),
        calls("d"),
    ]
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, messages=given)
        assert (await chat.call("And now?")).unwrap() == "fine"
    [request] = provider.requests
    a, b, c, again, d = request.results
    assert (a.replace(" ", ""), c, again) == ('["A",1]', "C", "(empty)")
    assert b == d and b.startswith("No result") and "stray" in str(request.texts)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("hello", "not str"),
        (user("hello"), "not ModelRequest"),
        ([{"role": "user", "content": "hello"}], "item 0 is dict"),
        ([ModelRequest("hello")], "item 0 does not"),
        ([user("hello"), ModelResponse([TextPart(5)])], "item 1 of messages is not a valid"),
        ([user(TextPart("hello"))], "belongs in a ModelResponse"),
        ([ModelResponse([UserPromptPart("hello")])], "item 0 of messages is not a valid"),
        ([calls("a"), user(result("a", object()))], "item 1 of messages is not a valid"),
    ],
)
async def test_bad_messages_are_refused_and_nothing_is_stored(given, problem, tmp_path):
    async with Orchestrator(store=(store := f"sqlite:///{tmp_path}/agents.db")) as orc:
        with pytest.raises(ConfigError, match=problem):
            await orc.start(agent(), messages=given)
    assert not everything_in(store)["orchestrator_conversations"]


async def test_an_agent_without_a_model_takes_no_messages():
    async with Orchestrator() as orc:
        with pytest.raises(ConfigError, match="Echo has `handle`"):
            await orc.start(Echo, messages=[user("hello")])


async def test_no_messages_make_a_new_chat():
    async with Orchestrator() as orc:
        chat = await orc.start(agent("Lead", "fine"), messages=[])
        assert (await chat.call("go")).ok and len(chat.messages) == 2


@pytest.mark.parametrize(
    "content",
    ["x" * 2**21, [BinaryContent(bytes(2**21), media_type="image/png")]],
    ids=["text", "image"],
)
async def test_the_messages_count_towards_the_trees_memory(content):
    async with Orchestrator() as orc:
        with pytest.raises(OutcomeError, match="max_tree_memory"):
            await orc.start(
                agent(), messages=[user(UserPromptPart(content))], max_tree_memory=2**20
            )


async def test_the_messages_are_stored_before_the_first_turn(store):
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Helper, model=ScriptedModel(), messages=await a_pydantic_ai_run())
    async with Orchestrator(store=store) as orc:
        resumed = await orc.resume(Helper, chat.id, model=(model := ScriptedModel("fine")))
        assert resumed.messages == chat.messages and (await resumed.call("And now?")).ok
    assert "Cold." in text_in(model.requests[0].messages)
