"""Every kind of tool runs with the arguments that a person, `when` and the hook were given."""

import uuid
from functools import partial
from typing import Annotated

import pydantic_ai
import pytest
from mcp.server import MCPServer
from pydantic import AfterValidator, BaseModel, Field

from orchestrator import Config, Context, Orchestrator, needs_approval
from orchestrator.mcp import MCPTools
from orchestrator.testing import ScriptedModel, tool_call
from tests.agents import agent


def as_function(order, **rule):
    return agent(tools=[needs_approval(order, **rule)]), "order(12)"


def as_tool(order, **rule):
    return agent(tools=[needs_approval(pydantic_ai.Tool(order), **rule)]), "order(12)"


def in_a_toolset(order, **rule):
    return agent(tools=[needs_approval(pydantic_ai.FunctionToolset([order]), **rule)]), "order(12)"


def on_a_server(order, **rule):
    server = MCPServer("shop", log_level="CRITICAL")
    server.add_tool(order)
    return agent(tools=[needs_approval(MCPTools("Shop", server), **rule)]), "Shop.order(12)"


def of_a_pydantic_ai_agent(order):
    def reply(request):
        return tool_call("order", count=12) if len(request.messages) == 1 else "Done."

    tools = [pydantic_ai.Tool(order, requires_approval=True)]
    buyer = pydantic_ai.Agent(ScriptedModel(reply, repeat=True), name="Buyer", tools=tools)
    return agent(agents=[buyer]), "AgentTool.call(Buyer, 'go')"


IN_THIS_PROCESS = [as_function, as_tool, in_a_toolset, of_a_pydantic_ai_agent]


@pytest.fixture
def new(language, tmp_path):
    return partial(Orchestrator, Config(language=language), store=f"sqlite:///{tmp_path}/a.db")


async def paused_and_resumed(new, orc, first, second):
    async with new() as earlier:
        paused = await earlier.eval(*first)
    return await orc.resume(second[0], paused.conversation), paused.pending[0]


@pytest.mark.parametrize("kind", IN_THIS_PROCESS)
async def test_what_is_shown_is_validated_and_has_its_defaults(language, kind):
    ran, hooked, validated = [], [], []

    def whole_pallets(count):
        validated.append(count)
        return count + 388

    def order(count: Annotated[int, AfterValidator(whole_pallets)], force: bool = True):
        ran.append({"count": count, "force": force})

    async def hook(call, proceed):
        hooked.append(call.arguments)
        return await proceed()

    lead, script = kind(order)
    async with Orchestrator(Config(language=language), around_tool_call=hook) as orc:
        chat = await orc.start(lead)
        [request] = (await chat.eval(script)).pending
        assert await chat.approve(request.id)
    assert [request.arguments] == ran == hooked == [{"count": 400, "force": True}]
    # pydantic-ai's own loop validates an approved call again. What it makes of that is not used.
    assert validated == [12] * (2 if kind is of_a_pydantic_ai_agent else 1)


@pytest.mark.parametrize("kind", [as_function, as_tool, in_a_toolset, on_a_server])
async def test_a_condition_is_given_the_defaults_and_the_context(orc, kind):
    def order(count: int, force: bool = True) -> None:
        pass

    def is_risky(arguments, context: Context):
        return arguments.get("force") and arguments["count"] > context["most"]

    lead, script = kind(order, when=is_risky)
    assert (await orc.eval(lead, script, context={"most": 12})).ok
    assert (await orc.eval(lead, script, context={"most": 11})).pending


@pytest.mark.parametrize("kind", [*IN_THIS_PROCESS, on_a_server])
async def test_a_default_that_has_changed_runs_as_it_was_shown(new, kind):
    ran = []

    def release(default):
        def order(count: int, rehearse: bool = default) -> None:
            ran.append(rehearse)

        return kind(order)

    async with new() as orc:
        chat, request = await paused_and_resumed(new, orc, release(True), release(False))
        assert request.arguments == {"count": 12, "rehearse": True}
        assert ((await chat.approve(request.id)).ok, ran) == (True, [True])


@pytest.mark.parametrize("kind", IN_THIS_PROCESS)
async def test_a_value_from_a_factory_runs_as_it_was_shown(new, kind):
    ran = []

    def order(count: int, key: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        ran.append(key)

    async with new() as orc:
        chat, request = await paused_and_resumed(new, orc, kind(order), kind(order))
        await chat.approve(request.id)
    assert ran == [uuid.UUID(request.arguments["key"])]


@pytest.mark.parametrize("kind", [*IN_THIS_PROCESS, on_a_server])
async def test_a_person_is_asked_again_about_a_default_that_was_never_shown(new, kind):
    ran = []

    def order(count: int) -> None:
        ran.append(count)

    first = kind(order)

    def order(count: int, force: bool = True) -> None:
        ran.append((count, force))

    async with new() as orc:
        chat, request = await paused_and_resumed(new, orc, first, second := kind(order))
        [again] = (await chat.approve(request.id)).pending
        assert (again.arguments, ran) == ({"count": 12, "force": True}, [])
        assert again.id != request.id
        await chat.stop()
        chat = await orc.resume(second[0], chat.id)
        assert ((await chat.approve(again.id)).ok, ran) == (True, [(12, True)])


async def test_a_pydantic_ai_tool_is_shown_by_the_names_that_the_model_knows(orc):
    class Order(BaseModel):
        count: int
        force: bool = True

    def order(order: Order):
        pass

    def ship(to: Annotated[str, Field(alias="address")], fast: bool = False):
        pass

    lead = agent(tools=[needs_approval(pydantic_ai.FunctionToolset([order, ship]))])
    scripts = ["order(1)", "ship('X')"]
    shown = [(await orc.eval(lead, script)).pending[0].arguments for script in scripts]
    assert shown == [{"count": 1, "force": True}, {"address": "X", "fast": False}]
