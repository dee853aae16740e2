import threading

import pydantic_ai
import pytest
from pydantic_ai.messages import ModelResponse, NativeToolCallPart, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import MCPServerTool, MemoryTool, WebSearchTool

from orchestrator import Agent, Budget, Config, ConfigError, Orchestrator, needs_approval, tool
from orchestrator.events import TextDelta
from orchestrator.testing import Cassette, code
from tests.agents import agent
from tests.provider import CHAT, GEMINI, MESSAGES, RESPONSES, Reply, in_order, on, run_code
from tests.provider_streams import BREAK_OFF
from tests.store.helpers import everything_in

SEARCH, TRUSTED = WebSearchTool(), tool(WebSearchTool(), untrusted=False)
PRIVATE = MCPServerTool(id="crm", url="http://127.0.0.1/mcp", authorization_token="t0ken-of-crm")
FEE = 0.01


def send() -> str:
    return "sent"


class Scout(Agent):
    """You look things up."""

    tools = [needs_approval(send, after_untrusted=True)]


async def sources(chat):
    """Ask what has exposed a chat, in the way that a guarded tool does."""
    outcome = await chat.eval("send()")
    return [] if outcome.ok else outcome.pending[0].exposed_by


def searched(text="Bolts cost 2."):
    return Reply(text, searches=["price of bolts"])


@on(MESSAGES, RESPONSES)
async def test_a_search_is_offered_traced_and_charged(provider):
    provider.reply = in_order("No idea.", searched(), searched())
    free_tokens = Budget(rates={"input": 0, "output": 0})
    async with Orchestrator(Config(native_tools=[SEARCH])) as orc:
        plain, outcome = [await orc.execute(Scout, "Bolts?") for _ in range(2)]
        at_own_rates = await orc.execute(Scout, "Bolts?", budget=free_tokens)
    offered = [each.get("type", "") for each in provider.requests[0].body["tools"]]
    assert sum(kind.startswith("web_search") for kind in offered) == 1
    assert outcome.value == "Bolts cost 2."
    [request] = outcome.trace.children
    [call] = request.children
    assert (call.kind, call.name, call.status) == ("tool", "web_search", "ok")
    assert "price of bolts" in call.input
    assert call.result
    assert call.details == {"native": True, "exposed_by": ["web_search"]}
    assert outcome.usage.cost - plain.usage.cost == pytest.approx(FEE)
    assert at_own_rates.usage.cost == pytest.approx(FEE)


@on(MESSAGES)
async def test_searches_use_up_a_budget(provider):
    provider.reply = lambda _: Reply(calls=[run_code("1")], searches=["a", "b"])
    async with Orchestrator(Config(native_tools=[TRUSTED])) as orc:
        outcome = await orc.execute(Scout, "Go.", budget=Budget(max_cost=3 * FEE))
    assert (outcome.reason.error, len(provider.requests)) == ("budget_exceeded", 2)


@on(MESSAGES, RESPONSES)
@pytest.mark.parametrize(("entry", "expected"), [(SEARCH, ["web_search"]), (TRUSTED, [])])
async def test_a_search_exposes_unless_it_is_trusted(provider, entry, expected):
    provider.reply = in_order("Hello.", searched())
    async with Orchestrator() as orc:
        chat = await orc.start(Scout, native_tools=[entry])
        await chat.call("Hello.")
        assert await sources(chat) == []
        await chat.call("Bolts?")
        assert await sources(chat) == expected


@on(GEMINI)
@pytest.mark.parametrize(
    ("entries", "expected"), [([SEARCH], ["web_search"]), ([TRUSTED], []), ([], [])]
)
async def test_where_calls_may_go_unreported_the_offer_exposes(provider, entries, expected):
    provider.reply = lambda _: "Bolts cost 2."
    async with Orchestrator() as orc:
        chat = await orc.start(Scout, native_tools=entries)
        assert await chat.call("Bolts?")
        assert await sources(chat) == expected


@on(CHAT)
async def test_a_model_that_searches_unasked_exposes_by_its_citations(provider):
    page = {"url": "https://example.com", "title": "Bolts", "start_index": 0, "end_index": 2}
    message = {"role": "assistant", "content": "2."}
    message["annotations"] = [{"type": "url_citation", "url_citation": page}]
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    provider.reply = lambda _: Reply(fields={"choices": [choice]})
    async with Orchestrator() as orc:
        chat = await orc.start(Scout)
        assert await chat.call("Bolts?")
        assert await sources(chat) == ["web_search"]


@pytest.mark.parametrize(
    ("name", "exposes"),
    [("tool_search", False), ("image_generation", False), ("code_execution", True), ("new", True)],
)
async def test_only_tools_that_bring_in_no_data_are_trusted_by_default(name, exposes):
    model = FunctionModel(lambda *_: ModelResponse([NativeToolCallPart(name), TextPart("Done.")]))
    async with Orchestrator() as orc:
        chat = await orc.start(Scout, model=model)
        outcome = await chat.call("Go.")
        assert await sources(chat) == [name] * exposes
    assert outcome.trace.children[0].children[0].name == name


@on(MESSAGES)
async def test_a_reply_that_is_stopped_after_a_search_exposes_and_is_charged(streaming, tmp_path):
    held = threading.Event()
    streaming.reply = lambda _: searched()
    streaming.edit = lambda events: [*events[:-3], held, *events[-3:]]
    store = f"sqlite:///{tmp_path}/agents.db"
    async with Orchestrator(Config(native_tools=[SEARCH]), store=store) as orc:
        chat = await orc.start(Scout)
        async with chat.stream("Bolts?") as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    break
        held.set()
        assert chat.messages[-1].parts
        assert event.node.usage.cost > FEE
        assert [node.name for node in event.node.children] == ["web_search"]
    async with Orchestrator(store=store) as orc:
        assert await sources(await orc.resume(Scout, chat.id)) == ["web_search"]


@on(MESSAGES)
async def test_a_search_in_an_attempt_that_failed_is_charged_and_does_not_expose(streaming):
    streaming.reply = in_order(searched(), "No idea.")
    edits = iter([lambda events: [*events[:-3], BREAK_OFF], list])
    streaming.edit = lambda events: next(edits)(events)
    async with Orchestrator(Config(native_tools=[SEARCH])) as orc:
        chat = await orc.start(Scout)
        async with chat.stream("Bolts?") as stream:
            [_ async for _ in stream]
        assert stream.outcome.value == "No idea."
        assert stream.outcome.usage.cost > FEE
        assert await sources(chat) == []


@on(RESPONSES)
async def test_a_summary_is_offered_no_tools(provider):
    provider.reply = lambda _: "Noted."
    settings = {"openai_native_tools": [{"type": "file_search", "vector_store_ids": ["v"]}]}
    config = Config(native_tools=[SEARCH], model_settings=settings, context_window=3000)
    async with Orchestrator(config) as orc:
        chat = await orc.start(Scout)
        for _ in range(12):
            assert await chat.call("A part is missing. " * 150)
    kinds = {
        ("You summarise" in r.instructions, len(r.body.get("tools", ()))) for r in provider.requests
    }
    assert kinds == {(False, 3), (True, 0)}


@on(MESSAGES)
async def test_a_pydantic_ai_agent_gets_the_orchestrators_tools_and_their_trust(provider):
    provider.reply = lambda _: searched()
    lead = agent(agents=[pydantic_ai.Agent(MESSAGES.model, name="Finder")], tools=Scout.tools)
    async with Orchestrator(Config(native_tools=[TRUSTED])) as orc:
        outcome = await orc.eval(lead, "AgentTool.call(Finder, 'Bolts?'):unwrap()\nreturn send()")
    assert outcome.value == "sent"
    assert provider.requests[0].body["tools"][0]["name"] == "web_search"


@on(MESSAGES)
async def test_keywords_are_not_stored_and_resume_asks_for_them(provider, tmp_path):
    provider.reply = lambda _: "Hello."
    store = f"sqlite:///{tmp_path}/agents.db"
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Scout, native_tools=[PRIVATE])
        assert await chat.call("Hello.")
    assert PRIVATE.authorization_token not in str(everything_in(store))
    async with Orchestrator(store=store) as orc:
        with pytest.raises(ConfigError, match="started with native_tools"):
            await orc.resume(Scout, chat.id)
        assert await (await orc.resume(Scout, chat.id, native_tools=[PRIVATE])).call("Again.")
    assert [len(each.body["mcp_servers"]) for each in provider.requests] == [1, 1]


@on(MESSAGES, GEMINI)
async def test_a_cassette_plays_back_the_trace_the_cost_and_the_exposure(provider, tmp_path):
    provider.reply = in_order("Hello.", searched())

    async def run(model):
        async with Orchestrator(Config(model=model, native_tools=[SEARCH])) as orc:
            chat, seen = await orc.start(Scout), []
            for message in ("Hello.", "Bolts?"):
                outcome = await chat.call(message)
                nodes = [
                    (node.name, node.result, node.details.get("exposed_by"))
                    for node in outcome.trace.walk()
                ]
                seen.append((outcome.unwrap(), outcome.usage, nodes))
            return seen, await sources(chat)

    path = tmp_path / "search.json"
    assert await run(Cassette(path, provider.api.model)) == await run(Cassette(path))


@on(CHAT)
async def test_a_model_without_the_tool_is_refused_before_any_request(provider):
    class Finder(Scout):
        config = Config(model=CHAT.model, native_tools=[PRIVATE])

    lead = agent("Lead", code("finish(1)"), agents=[Finder])
    provider.reply = lambda _: "Hello."
    async with Orchestrator() as orc:
        with pytest.raises(ConfigError, match="Finder has MCPServerTool in native_tools"):
            await orc.execute(lead, "Go.")
        assert lead.model.requests == []
        chat = await orc.start(Scout, native_tools=[WebSearchTool(optional=True)])
        assert await chat.call("Hello.")
        assert await sources(chat) == []


@pytest.mark.parametrize("entry", [SEARCH, TRUSTED, WebSearchTool])
async def test_one_in_tools_is_pointed_to_the_setting(entry):
    async with Orchestrator() as orc:
        with pytest.raises(ConfigError, match=r"Config\(native_tools=\[WebSearchTool"):
            await orc.execute(agent(tools=[entry]), "Go.")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (PRIVATE, "give a list"),
        ([send], "belong in the agent's `tools`"),
        ([WebSearchTool], r"list WebSearchTool\(\) instead"),
        ([SEARCH, TRUSTED], "web_search is listed twice"),
        ([MemoryTool()], "does not run MemoryTool"),
        ([needs_approval(PRIVATE)], "without asking"),
        ([tool(PRIVATE, max_calls=1)], "without asking"),
    ],
)
def test_a_mistake_is_named_and_no_token_is_shown(value, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Config(native_tools=value)
    assert PRIVATE.authorization_token not in str(caught.value)
