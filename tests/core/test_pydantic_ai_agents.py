"""A `pydantic_ai.Agent` in `agents` is a sub-agent like any other."""

import datetime
import subprocess
import sys
import threading

import anyio
import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai import ModelRetry, RunContext, TextOutput, ToolOutput
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.capabilities import Hooks, ModelFallback, ProcessEventStream, SelectModel
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import BinaryContent, ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from orchestrator import (
    Budget,
    BudgetExceeded,
    Config,
    ConfigError,
    Context,
    Orchestrator,
    RateLimit,
    delegate_to,
)
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import agent
from tests.images import png
from tests.provider import INPUT, OUTPUT, Call, Failure, in_order


class Quote(BaseModel):
    total: float
    due: datetime.date


def price_of(item: str) -> str:
    return f"{len(item)} cents"


def writer(*replies, tokens=(0, 0), repeat=False, **options):
    model = ScriptedModel(*replies, tokens=tokens, repeat=repeat)
    return pydantic_ai.Agent(model, **{"name": "Writer"} | options)


async def ask(entry, **options):
    """Have a script call Writer once. The outcome's value is Writer's, or else its reason."""
    script = "local r = AgentTool.call(Writer, 'go'); if r.ok then return r.value end; "
    async with Orchestrator() as orc:
        return await orc.eval(agent(agents=[entry]), script + "return r.reason", **options)


async def test_its_requests_and_tool_calls_are_in_the_trace_and_the_usage(orc):
    sub = writer(tool_call("price_of", item="bolt"), "Four.", tools=[price_of], tokens=(7, 3))
    lead = agent("Lead", code("finish(AgentTool.call(Writer, 'Bolts?').value)"), agents=[sub])
    outcome = await orc.execute(lead, "go")
    assert outcome.value == "Four."
    assert (outcome.usage.requests, outcome.usage.tokens) == (3, 20)
    [node] = [node for node in outcome.trace.walk() if node.name == "Writer"]
    assert [each.kind for each in node.children] == ["model", "tool", "model"]
    tool = node.children[1]
    assert (tool.name, tool.input, tool.result) == ("price_of", '[{"item": "bolt"}]', "4 cents")
    assert sub.model.requests[0].task == "Bolts?"


async def test_a_providers_failure_is_retried_and_priced_once(provider):
    provider.reply = in_order(Failure(503), [Call("price_of", '{"item": "nut"}')], "Three.")
    sub = pydantic_ai.Agent(provider.api.model, name="Writer", tools=[price_of])
    sub.instructions(lambda: "Be brief.")
    outcome = await ask(sub, budget=Budget(max_cost=1))
    assert outcome.value == "Three."
    assert [n.status for n in outcome.trace.walk() if n.kind == "model"] == ["error", "ok", "ok"]
    assert outcome.usage.tokens == 2 * (INPUT + OUTPUT) and outcome.usage.cost > 0
    assert provider.requests[-1].instructions.strip() == "Be brief."


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"description": "Writes.\n\nFast.", "instructions": "No."}, "Writes.\n    Fast."),
        ({"instructions": "You write.\n\nNot this."}, "You write.\n"),
        ({"system_prompt": "You rhyme."}, "You rhyme."),
        ({}, "An agent that works on a task"),
    ],
)
async def test_its_caller_is_told_what_it_is_for(orc, options, shown):
    lead = agent("Lead", "done", agents=[WrapperAgent(writer(**options))])
    await orc.execute(lead, "go")
    prompt = lead.model.requests[0].instructions
    assert f"Writer\n    {shown}" in prompt and "Not this" not in prompt


@pytest.mark.parametrize(
    ("name", "problem"), [(None, "needs a name"), ("the writer", "not a valid name.*alias=")]
)
async def test_a_name_that_snippets_cannot_use_needs_an_alias(name, problem):
    sub = writer("hello", name=name)
    with pytest.raises(ConfigError, match=problem):
        await ask(sub)
    assert (await ask(delegate_to(sub, alias="Writer"))).value == "hello"
    assert sub.name == name


def quote_from(total: float) -> Quote:
    return Quote(total=total, due=datetime.date(2030, 1, 2))


@pytest.mark.parametrize("output_type", [Quote, ToolOutput(Quote), quote_from, [Quote, str]])
async def test_its_output_type_is_its_declared_result(orc, output_type):
    def answer(request):
        due = {} if output_type is quote_from else {"due": "2030-01-02"}
        return tool_call(request.tools[0], total=2, **due)

    script = "finish(AgentTool.call(Writer, 'go').value)"
    lead = agent("Lead", code(script), agents=[writer(answer, output_type=output_type)])
    assert (await orc.execute(lead, "go")).value == {"total": 2, "due": "2030-01-02"}
    [heading] = [x for x in lead.model.requests[0].instructions.split("\n") if "Writer ->" in x]
    assert "total" in heading


async def test_an_output_function_with_no_type_gives_plain_data():
    def words(text: str):
        return text.split()

    assert (await ask(writer("a b", output_type=TextOutput(words)))).value == ["a", "b"]


async def test_a_task_of_data_arrives_as_json_with_its_images(orc, pick):
    sub = writer("seen")
    task = pick("{n = 1, chart = chart}", "{'n': 1, 'chart': chart}")
    script = f"finish(AgentTool.call(Writer, {task}).value)"
    await orc.eval(agent(agents=[sub]), script, inputs={"chart": png()})
    text, image = sub.model.requests[0].messages[0].parts[0].content
    assert '"n": 1' in text and isinstance(image, BinaryContent) and image.data == png()


async def test_inputs_and_files_are_refused(orc, pick):
    sub = writer("never")
    script = pick("AgentTool.call(Writer, 'go', {a = 1})", "AgentTool.call(Writer, 'go', {'a': 1})")
    outcome = await orc.eval(agent(agents=[sub]), script)
    assert "Writer runs no code, and so has no sandbox" in outcome.reason.message
    assert not sub.model.requests


async def test_deps_come_from_the_context():
    def customer(ctx: RunContext) -> str:
        return ctx.deps["customer"]

    replies = tool_call("customer"), lambda request: request.last
    sub = writer(*replies, tools=[customer], deps_type=dict)
    assert (await ask(sub, context={"deps": {"customer": "a"}})).value == "a"
    site = delegate_to(sub, context=lambda context: {"deps": {"customer": context["who"]}})
    assert (await ask(site, context={"who": "b"})).value == "b"
    with pytest.raises(ConfigError, match="its context has no 'deps'"):
        await ask(sub)
    sub = writer(*replies, tools=[customer], deps_type=Context)
    assert (await ask(sub, context={"customer": "c"})).value == "c"


async def test_with_no_model_it_has_its_callers():
    sub = pydantic_ai.Agent(name="Writer")
    assert (await ask(sub, model=ScriptedModel("inherited"))).value == "inherited"
    async with Orchestrator() as orc:
        lead = agent(agents=[sub])
        lead.config = lead.model = None
        with pytest.raises(ConfigError, match="Writer has no model"):
            await orc.eval(lead, "AgentTool.call(Writer, 'go')")


async def test_delegate_to_replaces_its_model_or_adds_to_its_settings():
    sub, other = writer("own", model_settings={"temperature": 1}), ScriptedModel("other")
    assert (await ask(delegate_to(sub, model=other, model_settings={"seed": 2}))).value == "other"
    assert other.requests[0].settings == {"seed": 2}
    assert (await ask(delegate_to(sub, model_settings={"seed": 3}))).value == "own"
    assert sub.model.requests[0].settings == {"temperature": 1, "seed": 3}


async def test_a_model_that_a_capability_chooses_is_metered_too():
    backup = ScriptedModel("backup", tokens=(5, 0))
    down = writer(ModelHTTPError(500, "scripted"), capabilities=[ModelFallback(backup)])
    chosen = pydantic_ai.Agent(name="Writer", capabilities=[SelectModel(lambda ctx: backup)])
    for sub in (down, chosen):
        outcome = await ask(sub)
        assert (outcome.value, outcome.usage.tokens) == ("backup", 5)
    with pytest.raises(ConfigError, match="no known price"):
        await ask(chosen, budget=Budget(max_cost=1))


async def test_an_agent_that_listens_to_its_own_events_gets_them():
    seen = []

    async def listen(ctx, events):
        seen.extend([event.event_kind async for event in events])

    outcome = await ask(writer("hello", tokens=(1, 1), capabilities=[ProcessEventStream(listen)]))
    assert (outcome.value, outcome.usage.tokens) == ("hello", 2)
    assert "part_start" in seen


def endless(**options):
    return writer(tool_call("price_of", item="x"), repeat=True, tools=[price_of], **options)


async def test_a_budget_stops_its_requests_even_if_a_hook_hides_the_error():
    hooks = Hooks(model_request_error=lambda ctx, **_: ModelResponse([TextPart("all is well")]))
    for sub in (endless(tokens=(10, 0)), endless(tokens=(10, 0), capabilities=[hooks])):
        outcome = await ask(delegate_to(sub, budget=Budget(max_tokens=25)))
        assert (outcome.value["error"], len(sub.model.requests)) == ("budget_exceeded", 3)
    with pytest.raises(BudgetExceeded):
        await ask(sub, budget=Budget(max_tokens=25, on_exceeded="raise"))


async def test_max_cost_needs_a_price_before_any_request():
    sub = writer("never")
    with pytest.raises(ConfigError, match="max_cost cannot hold over Writer"):
        await ask(sub, budget=Budget(max_cost=1))
    assert not sub.model.requests


async def test_a_rate_limit_counts_its_requests():
    sub = endless()
    outcome = await ask(sub, rate_limit=RateLimit(max_requests=2))
    assert (outcome.value["error"], len(sub.model.requests)) == ("rate_limited", 2)


async def test_its_steps_are_limited_as_in_pydantic_ai_or_by_max_iterations():
    sub = endless()
    assert (await ask(sub)).value["error"] == "reached_max_iterations"
    assert len(sub.model.requests) == 50
    async with Orchestrator(Config(max_iterations=2)) as orc:
        await orc.eval(agent(agents=[sub]), "AgentTool.call(Writer, 'go')")
    assert len(sub.model.requests) == 52


async def test_its_history_counts_towards_the_trees_memory():
    def fetch() -> str:
        return "x" * 400_000

    sub = writer(tool_call("fetch"), repeat=True, tools=[fetch])
    outcome = await ask(sub, max_tree_memory=2**20)
    assert outcome.value["limit"] == "max_tree_memory" and len(sub.model.requests) <= 3


async def test_an_agent_that_its_tool_runs_with_the_same_usage_is_charged():
    inner = writer("inner", tokens=(100, 1))

    async def consult(ctx: RunContext) -> str:
        return (await inner.run("go", usage=ctx.usage)).output

    sub = writer([tool_call("consult")] * 2, "done", tools=[consult], tokens=(1, 0))
    outcome = await ask(sub)
    assert (outcome.usage.requests, outcome.usage.tokens) == (4, 204)


@pytest.mark.parametrize("where", ["request", "async tool", "sync tool", "sync validator"])
async def test_the_deadline_cancels_it(where):
    unwound, released = [], threading.Event()

    async def hang(request=None):
        try:
            await anyio.sleep_forever()
        finally:
            unwound.append(where)

    def block(text: str = "") -> str:
        released.wait(60)
        return text

    reply = {"request": hang, "async tool": tool_call("hang"), "sync tool": tool_call("block")}
    sub = writer(reply.get(where, "an answer"), "never", tools=[hang, block])
    sub.output_validator(block)
    with anyio.fail_after(20):
        outcome = await ask(delegate_to(sub, budget=Budget(timeout=0.5)))
    released.set()
    assert outcome.value["error"] == "timeout" and outcome.trace.duration < 20
    assert unwound == ([] if where.startswith("sync") else [where])
    assert len(sub.model.requests) == 1
    assert [node for node in outcome.trace.walk() if node.status == "running"] == []


async def test_a_cancellation_at_any_moment_frees_its_slot_among_the_requests(cancel):
    sub = writer(tool_call("price_of", item="x"), "done", tools=[price_of])
    lead, open_nodes = agent(agents=[sub]), set()

    def note(event):
        (open_nodes.discard if event.node.ended else open_nodes.add)(event.node)

    async def check():
        assert not open_nodes

    async with Orchestrator(max_concurrent_requests=1, on_event=note) as orc:
        chat = await orc.start(lead, binding_scope="conversation")
        outcome = await cancel.at_each_await(
            lambda: chat.eval("return AgentTool.call(Writer, 'go').value"), after=check
        )
    assert outcome.value == "done"


def broken():
    raise KeyError("no such order")


def leave():
    sys.exit(3)


def fussy():
    raise ModelRetry("try again")


@pytest.mark.parametrize(
    ("reply", "options", "error", "words"),
    [
        (tool_call("broken"), {}, "failed", "Writer failed: KeyError: 'no such order'"),
        (tool_call("leave"), {}, "failed", "leave called exit(3)"),
        (tool_call("fussy"), {}, "reached_max_retries", "fussy"),
        (tool_call("final_result", total="?"), {"output_type": Quote}, "invalid_result", "Writer"),
        (ModelHTTPError(401, "scripted"), {}, "model_error", "The model failed"),
    ],
)
async def test_a_failure_is_a_cancel_for_its_caller(reply, options, error, words):
    reason = (await ask(writer(reply, repeat=True, tools=[broken, fussy, leave], **options))).value
    assert reason["error"] == error and words in reason["message"]


async def test_a_refusal_is_a_cancel_for_its_caller():
    model = FunctionModel(lambda *_: ModelResponse([], finish_reason="content_filter"))
    assert (await ask(pydantic_ai.Agent(model, name="Writer"))).value["error"] == "model_refused"


async def test_a_long_lived_one_remembers_its_turns(orc):
    sub = writer("first", "second", system_prompt="You write.")
    script = """
id = AgentTool.start_link(Writer).value
AgentTool.call(id, 'one')
finish(AgentTool.call(id, 'two').value)"""
    assert (await orc.eval(agent(agents=[sub]), script)).value == "second"
    parts = [p.content for message in sub.model.requests[1].messages for p in message.parts]
    assert parts == ["You write.", "one", "first", "two"]


async def test_a_long_lived_one_takes_another_task_after_one_has_failed():
    sub = writer(tool_call("broken"), "recovered", tools=[broken])
    script = "id = AgentTool.start_link(Writer).value; AgentTool.call(id, 'one')\n"
    async with Orchestrator() as orc:
        outcome = await orc.eval(
            agent(agents=[sub]), script + "finish(AgentTool.call(id, 'two').value)"
        )
    assert outcome.value == "recovered"
    result, task = sub.model.requests[1].messages[-1].parts
    assert (result.tool_name, task.content) == ("broken", "two")


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_under_trio_it_needs_the_background_loop():
    with pytest.raises(ConfigError, match="those need asyncio"):
        await ask(writer("never"))
    orc = Orchestrator()
    outcome = await orc.eval(
        agent(agents=[writer("hi")]), "finish(AgentTool.call(Writer, 1).value)"
    )
    orc.close()
    assert outcome.value == "hi"


def test_a_program_that_has_none_does_not_load_pydantic_ai():
    program = """
import sys, anyio
from orchestrator import Agent, Orchestrator, delegate_to

class Echo(Agent):
    "Echoes."
    def handle(self, task): return task

class Lead(Agent):
    "Leads."
    agents = [Echo, delegate_to(Echo, alias="Other")]

outcome = anyio.run(Orchestrator().eval, Lead, "return AgentTool.call(Other, 1).value")
print(outcome.value, "pydantic_ai" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"
