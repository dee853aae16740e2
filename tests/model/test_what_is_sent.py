"""What a model is sent is readable, and true of its own agent."""

import re

import anyio
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent as PydanticAIAgent
from pydantic_ai.messages import BinaryContent, ImageUrl, ModelRequest, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from orchestrator import Agent, Config, ConfigError, Orchestrator
from orchestrator.testing import ScriptedModel, code
from sandbox import Image
from tests.agents import agent
from tests.windows import Helper, text_in

CUT = "local s = ('東京都庁'):sub(2, 10)\n"


@pytest.fixture
def language():
    return "lua"


@pytest.mark.parametrize(
    ("task", "read"),
    [
        ("'Read ' .. s .. '.'", "Read \ufffd\ufffd京都\ufffd."),
        ("{passage = s}", '{"passage": "\ufffd\ufffd京都\ufffd"}'),
    ],
)
@pytest.mark.parametrize("is_ours", [True, False])
async def test_text_that_was_cut_in_a_character_reaches_a_model_as_text(orc, task, read, is_ours):
    model = ScriptedModel(lambda request: request.task)
    leaf = type("Leaf", (Agent,), {"__doc__": "Reads.", "config": Config(model=model)})
    lead = agent(agents=[leaf if is_ours else PydanticAIAgent(model, name="Leaf")])
    outcome = await orc.eval(lead, f"{CUT}return AgentTool.call(Leaf, {task}):unwrap()")
    assert outcome.unwrap() == read


async def test_a_task_that_a_model_cannot_read_is_an_error(orc):
    leaf = agent("Leaf", "read")
    outcome = await orc.eval(agent(agents=[leaf]), r"AgentTool.call(Leaf, {'\0\255\1'}):unwrap()")
    assert "3 bytes that are not text" in outcome.reason.message
    assert "not text" in (await orc.execute(leaf, b"PK\x03\x04")).reason.message
    assert not leaf.model.requests


@pytest.mark.parametrize("limit", [None, 200])
async def test_a_snippets_value_is_never_shown_in_base64(orc, limit):
    snippets = [f"{CUT}return s", f"{CUT}return s:rep(500)", r"return {('\0\255'):rep(900)}"]
    lead = agent("Lead", *map(code, snippets), "done", max_message_length=limit)
    await orc.execute(lead, "go")
    short, long, binary = (request.last for request in lead.model.requests[1:])
    assert short == 'Value: "\ufffd\ufffd京都\ufffd"' and "京都" in long
    assert "1,800 bytes that are not text" in binary


async def test_the_words_that_were_read_before_a_stop_are_in_the_history(store):
    async def write(messages, info):
        yield "First, Lyon."
        await anyio.sleep_forever()

    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Helper, model=FunctionModel(stream_function=write))
        async with chat.stream("List some cities.") as stream:
            await anext(stream.text())
        await chat.stop()
        later = ScriptedModel("It is large.")
        outcome = await (await orc.resume(Helper, chat.id, model=later)).call("Why that one?")
    sent = later.requests[0].messages
    assert outcome.unwrap() == "It is large."
    assert sent[1].text == "First, Lyon." and "ancelled" in text_in(sent[2:])


def hide_in_place(messages):
    for part in (part for each in messages for part in each.parts):
        if isinstance(getattr(part, "content", None), str):
            part.content = re.sub(r"key-\d{60}", "(hidden)", part.content)
    return messages


def hide_in_new_messages(messages):
    def rebuilt(part):
        return UserPromptPart(part.content) if isinstance(part, UserPromptPart) else part

    return [
        ModelRequest([*map(rebuilt, each.parts)]) if isinstance(each, ModelRequest) else each
        for each in hide_in_place(messages)
    ]


@pytest.mark.parametrize("protocol", ["tools", "text"])
@pytest.mark.parametrize("processor", [hide_in_place, hide_in_new_messages])
async def test_a_history_processor_sees_an_output_before_it_is_shortened(orc, protocol, processor):
    dump = code("print(('a'):rep(60) .. ' key-' .. ('7'):rep(60) .. (' b'):rep(2500))")
    model = ScriptedModel(lambda r: dump if r.last == "dump" else "done", repeat=True)
    options = {"protocol": protocol, "history_processor": processor, "context_window": 4000}
    chat = await orc.start(Helper, model=model, **options)
    assert all([await chat.call("dump") for _ in range(14)])
    sent = [text_in(request.messages) for request in model.requests + model.summary_requests]
    assert model.summary_requests and any("Shortened" in each for each in sent)
    assert not any("key-7" in each for each in sent) and max(map(len, sent)) < 4 * 4000


async def prompt_of(orc, **options):
    lead = agent("Lead", "done", **options)
    await orc.execute(lead, "go")
    return lead.model.requests[0].instructions


async def test_inputs_are_offered_only_for_the_sub_agents_that_take_them(orc):
    reader, coder = agent("Reader", language=None), agent("Coder")
    assert "inputs" not in await prompt_of(orc, agents=[reader])
    assert "Only Coder can take these" in await prompt_of(orc, agents=[reader, coder])
    for_all = await prompt_of(orc, agents=[coder])
    assert "task, inputs, files" in for_all and "Only Coder" not in for_all


async def test_the_prompt_gives_the_width_and_the_cap_that_hold_for_gather(orc):
    middle = agent("Middle", "done", agents=[agent("Leaf")], max_sub_agents=3)
    await orc.eval(agent(agents=[middle]), "AgentTool.call(Middle, 'go')", max_tree_agents=25)
    prompt = middle.model.requests[0].instructions
    assert "side by side, 3 at a time" in prompt and "At most 25 sub-agents" in prompt


async def test_a_media_type_is_one_word(orc):
    own = type("ImageUrl", (BaseModel,), {"__annotations__": {"href": str}})

    def scan(page: ImageUrl, link: own) -> list[BinaryContent]: ...

    def plot() -> Image: ...

    prompt = await prompt_of(orc, tools=[scan, plot])
    assert "scan(page: image, link: {href: string}) -> list[media]\nplot() -> media" in prompt


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", "openai:gpt-5.4"),
        ("model", ScriptedModel()),
        ("language", "python"),
        ("language", None),
        ("sandbox_timeout", 5),
        ("history_processor", lambda self, messages: messages),
    ],
)
async def test_a_setting_on_the_class_is_refused_with_the_right_form(orc, name, value):
    base = type("Base", (Helper,), {"config": Config(model=ScriptedModel("hello"))})
    clerk = type("Clerk", (base,), {name: value})
    with pytest.raises(ConfigError, match=rf"Clerk.{name} has no effect.*config = Config\({name}="):
        await orc.execute(agent(agents=[clerk]), "go")


async def test_an_attribute_that_only_shares_a_settings_name_is_left_alone(orc):
    class Translator(Agent):
        """You translate."""

        language = "French"
        model = ScriptedModel("Bonjour.")
        config = Config(model=model)

        def setup(self): ...

    assert (await orc.execute(Translator, "Hello.")).unwrap() == "Bonjour."


@pytest.mark.parametrize("returns", [str, {"type": "string"}])
async def test_an_answer_that_was_cut_in_a_character_is_text(orc, returns):
    lead = agent("Lead", code(f"{CUT}finish(s)"), returns=returns)
    assert (await orc.execute(lead, "go")).unwrap() == "\ufffd\ufffd京都\ufffd"
