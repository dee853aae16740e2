"""`as_toolset` lends an agent's sandbox, tools and sub-agents to a pydantic-ai agent."""

import json

import anyio
import pydantic_ai
import pytest
from pydantic_ai import ToolApproved, ToolDenied, UsageLimits
from pydantic_ai.capabilities import HandleDeferredToolCalls, PrepareTools
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.messages import ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from orchestrator import (
    Budget,
    BudgetExceeded,
    ConfigError,
    Context,
    Orchestrator,
    OrchestratorError,
    delegate_to,
    needs_approval,
)
from orchestrator._api.front_ends import runtime_of
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import REPLACED, Echo, Held, agent
from tests.images import png
from tests.processes import SPIN, assert_guests_killed, guests, no_guests
from tests.provider import in_order, run_code


def price_of(item: str) -> int:
    """The price of one item, in cents."""
    return len(item)


Shop = agent("Shop", tools=[price_of], agents=[Echo])


def assistant(toolset, *snippets, **options):
    model = ScriptedModel(*(code(s) if isinstance(s, str) else s for s in snippets), "done")
    return pydantic_ai.Agent(model, toolsets=[toolset], **options)


def returns_in(result):
    parts = [part for message in result.all_messages() for part in message.parts]
    return [part for part in parts if isinstance(part, ToolReturnPart)]


async def told(toolset, *snippets, **options):
    """Run the snippets in one run, and list what its model is told about each."""
    result = await assistant(toolset, *snippets, **options).run("go")
    return [part.content for part in returns_in(result)]


async def description_of(toolset):
    seen = []
    await told(toolset, capabilities=[PrepareTools(lambda ctx, tools: seen.extend(tools) or tools)])
    assert [tool.name for tool in seen] == ["run_code"]
    return seen[0].description


async def test_snippets_call_tools_and_sub_agents_and_keep_variables(orc):
    snippets = "x = price_of('bolt')", "print('hi')\nfinish(AgentTool.call(Echo, x).value)", "y = x"
    assert await told(orc.as_toolset(Shop), *snippets) == [
        "The snippet returned and printed nothing. It set x.",
        "Value: 4\nOutput:\nhi\n",
        "The snippet returned and printed nothing. It set y.",
    ]
    await no_guests()


async def test_the_model_reads_the_documentation_and_not_the_agents_role(orc, language):
    toolset = orc.as_toolset(Shop, inputs={"orders": [1, 2]}, protocol="text")
    text = await description_of(toolset)
    for words in (language.title(), "in cents", "Gives its task back", "`run_code`", "orders"):
        assert words in text
    assert "You are Shop" not in text and "finish(" not in text
    assert await told(toolset, "finish(orders)") == ["Value: [1, 2]"]


async def test_documentation_on_demand_comes_from_help(orc):
    toolset = orc.as_toolset(Shop, tool_docs="on_demand")
    assert "price_of(" not in await description_of(toolset)
    assert "price_of(item" in (await told(toolset, "print(help('price_of'))"))[0]


async def test_it_works_through_a_providers_sdk(provider):
    provider.reply = in_order([run_code("return nope()")], [run_code("show(chart)")], "done")
    async with Orchestrator() as orc:
        toolset = orc.as_toolset(Shop, inputs={"chart": png()})
        await pydantic_ai.Agent(provider.api.model, instructions="Help.", toolsets=[toolset]).run(
            "go"
        )
    assert "in cents" in json.dumps(provider.requests[0].body)
    assert "Error (runtime)" in provider.requests[1].results[0]
    assert provider.requests[2].images == [("image/png", png())]


async def test_runs_at_the_same_time_have_sandboxes_and_deps_of_their_own(orc):
    both, arrived, results = anyio.Event(), [], {}

    async def meet(context: Context) -> str:
        arrived.append(context["deps"])
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return context["deps"] + context["suffix"]

    toolset = orc.as_toolset(agent(tools=[meet]), context={"suffix": "!"})
    shared = assistant(toolset, "x = meet()", "finish(x)")

    async def run(name):
        results[name] = returns_in(await shared.run("go", deps=name))[-1].content

    async with shared, anyio.create_task_group() as tasks:
        tasks.start_soon(run, "a")
        tasks.start_soon(run, "b")
    assert results == {"a": 'Value: "a!"', "b": 'Value: "b!"'}


async def test_errors_and_timeouts_are_worded_as_for_our_own_models(orc, language):
    snippets = "x = 1", "nope()", f"price_of('a')\n{SPIN[language]}", "finish(x)"
    lead = agent("Lead", *map(code, snippets), tools=[price_of], sandbox_timeout=0.5)
    await orc.execute(lead, "go")
    returns = returns_in(await assistant(orc.as_toolset(lead), *snippets).run("go"))
    ours = [request.last for request in lead.model.requests[1:]]
    assert [part.content for part in returns] == [*ours, "Value: 1"]
    assert [part.outcome for part in returns] == ["success", "failed", "failed", "success"]


async def test_the_files_that_a_snippet_makes_are_in_its_results_metadata():
    async with Orchestrator() as orc:
        toolset = orc.as_toolset(Shop, files={"in.txt": b"\xff"}, language="python")
        snippet = "open('out.bin', 'wb').write(open('in.txt', 'rb').read())"
        result = await assistant(toolset, snippet).run("go")
    assert returns_in(result)[0].metadata["files"]["out.bin"].data == b"\xff"
    assert b"out.bin" in result.all_messages_json()


async def test_sub_agents_usage_is_added_to_the_runs(orc):
    lead = agent(agents=[agent("Sub", "ok", tokens=(1000, 10))])
    toolset = orc.as_toolset(lead, budget=Budget(rates={"input": 1, "output": 0}))
    outer = assistant(toolset, "AgentTool.call(Sub, 'a')", "AgentTool.call(Sub, 'b')")
    usage = (await outer.run("go")).usage
    assert (usage.requests, usage.total_tokens, float(usage.cost)) == (5, 2020, 0.002)
    with pytest.raises(UsageLimitExceeded):
        await outer.run("go", usage_limits=UsageLimits(total_tokens_limit=500))
    await no_guests()


@pytest.mark.parametrize(
    ("definition", "options"),
    [
        ({"agents": [Echo]}, {"budget": Budget(max_calls=2)}),
        ({"agents": [Echo]}, {"max_tree_agents": 2}),
        ({"agents": [Echo], "budget": Budget(max_calls=2)}, {}),
        ({"agents": [delegate_to(Echo, budget=Budget(max_calls=2))]}, {}),
    ],
)
async def test_limits_cover_a_whole_run_and_no_more(orc, definition, options):
    toolset = orc.as_toolset(agent(**definition), **options)
    for _ in range(2):
        said = await told(toolset, *["finish(AgentTool.call(Echo, 1).ok)"] * 3)
        assert said == ["Value: true", "Value: true", "Value: false"]


async def test_a_budget_that_is_used_up_is_told_to_the_model_or_raised(orc):
    lead = agent(agents=[agent("Sub", "ok", tokens=(10, 0))])
    snippets = ["AgentTool.call(Sub, 'a')"] * 2
    said = await told(orc.as_toolset(lead, budget=Budget(max_tokens=5)), *snippets)
    assert said[1].startswith("Error (budget_exceeded): The budget for this run is used up")
    with pytest.raises(BudgetExceeded):
        await told(
            orc.as_toolset(lead, budget=Budget(max_tokens=5, on_exceeded="raise")), *snippets
        )
    await no_guests()


def bank(sent):
    def wire(amount: int) -> int:
        sent.append(amount)
        return amount

    return agent(tools=[needs_approval(wire)])


async def test_a_call_that_nobody_can_approve_is_not_made(orc):
    said = await told(orc.as_toolset(bank(sent := [])), "x = 1", "x = wire(5)", "finish(x)")
    assert said[1].startswith("Error (needs_approval): A person must approve the call to wire")
    assert said[2] == f"{REPLACED}\nValue: 1" and not sent


async def test_on_approval_decides():
    async with Orchestrator(on_approval=lambda request: request.arguments["amount"] < 9) as orc:
        said = await told(orc.as_toolset(bank(sent := [])), "wire(5); wire(50)")
    assert "The host denied the call to wire" in said[0] and sent == [5]


async def test_the_runs_own_handler_of_deferred_calls_decides(orc):
    decisions = {1: True, 2: ToolDenied("no"), 3: ToolApproved(override_args={"amount": 0})}

    def handle(ctx, requests):
        [call] = requests.approvals
        assert call.tool_name == "wire"
        return requests.build_results(approvals={call.tool_call_id: decisions[call.args["amount"]]})

    snippets = [code("print('a')\nprint(wire(1))\nfinish(wire(1))"), code("wire(2)")], "wire(3)"
    said = await told(
        orc.as_toolset(bank(sent := [])), *snippets, capabilities=[HandleDeferredToolCalls(handle)]
    )
    assert said[0] == "Value: 1\nOutput:\na\n1\n" and sent == [1, 1]
    assert "denied the call to wire: no" in said[1] and "cannot be changed" in said[2]


async def test_a_run_that_fails_or_is_left_early_leaves_no_process(orc):
    outer = assistant(orc.as_toolset(Shop), "x = 1", RuntimeError("down"))
    with pytest.raises(RuntimeError, match="down"):
        await outer.run("go")
    assert_guests_killed()
    async with outer.iter("go") as run:
        async for _ in run:
            if guests():
                break
    assert_guests_killed()
    assert run.result is None


async def test_a_cancelled_run_stops_its_snippet_and_its_sub_agents(orc):
    await no_guests()
    held = Held()
    outer = assistant(orc.as_toolset(agent(agents=[held])), "AgentTool.call(Held, 'wait')")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(outer.run, "go")
        await held.until_waiting()
        tasks.cancel_scope.cancel()
    assert held.cancelled == ["wait"] and not guests()


async def test_a_cancellation_at_any_moment_leaves_no_chat_and_no_process(cancel):
    async with Orchestrator() as orc:
        outer = assistant(orc.as_toolset(Shop), "x = 1")

        async def check():
            assert not runtime_of(orc).chats
            await no_guests()

        assert (await cancel.at_each_await(lambda: outer.run("go"), after=check)).output == "done"


async def test_run_stream_can_use_it(orc):
    async def stream(messages, info):
        if len(messages) == 1:
            yield {0: DeltaToolCall("run_code", json.dumps({"code": "finish(price_of('nut'))"}))}
        else:
            yield messages[-1].parts[0].content

    outer = pydantic_ai.Agent(FunctionModel(stream_function=stream))
    async with outer.run_stream("go", toolsets=[orc.as_toolset(Shop)]) as result:
        assert await result.get_output() == "Value: 3"
    assert_guests_killed()


def test_run_sync_uses_an_orchestrator_on_its_background_loop(store):
    orc = Orchestrator(store=store)
    renamed = orc.as_toolset(Shop).prefixed("shop")
    calls = [tool_call("shop_run_code", code=each) for each in ("x = 2", "return x")]
    for _ in range(2):
        assert returns_in(assistant(renamed, *calls).run_sync("go"))[1].content == "Value: 2"
        assert_guests_killed()
    orc.close()


async def test_a_run_on_another_loop_than_the_orchestrators_is_refused(orc):
    with pytest.raises(OrchestratorError, match="on another event loop"):
        await anyio.to_thread.run_sync(assistant(orc.as_toolset(Shop)).run_sync, "go")


async def test_it_can_be_made_before_the_orchestrator_is_entered_and_by_a_function():
    orc = Orchestrator()
    toolset = orc.as_toolset(Shop)
    async with orc:
        assert await told(lambda ctx: toolset, "return 1") == ["Value: 1"]
    with pytest.raises(OrchestratorError, match="closed"):
        await told(toolset)


async def test_a_mistake_is_raised_at_once(orc):
    with pytest.raises(ConfigError, match="sandbox_timeout"):
        orc.as_toolset(Shop, sandbox_timout=1)
    with pytest.raises(ConfigError, match="Shop runs no code"):
        orc.as_toolset(Shop, language=None)
    with pytest.raises(ConfigError, match="is not an agent"):
        orc.as_toolset(price_of)
