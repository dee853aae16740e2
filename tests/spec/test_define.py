"""`Agent.define` makes an agent from data."""

import gc
import weakref

import pytest

import orchestrator
from orchestrator import Agent, Config, ConfigError, Context, Orchestrator, needs_approval
from orchestrator.testing import ScriptedModel, code
from tests.agents import Shout

SCHEMA = {"type": "object", "properties": {"said": {"type": "string"}}, "required": ["said"]}


def double(n: int):
    return 2 * n


async def test_a_row_becomes_an_agent_with_all_its_parts(language, pick):
    row = {
        "name": "Support",
        "instructions": "Rules:\n  - Be kind.",
        "returns": SCHEMA,
        "config": {"language": language},
        "budget": {"max_calls": 1},
    }
    said = "AgentTool.call(Shout, 'b').reason['error']"
    last = pick(f"finish{{said = {said}}}", f"finish({{'said': {said}}})")
    model = ScriptedModel(code(f"double(1); AgentTool.call(Shout, 'a'); {last}"))
    support = Agent.define(**row, tools=[double], agents=[Shout])
    async with Orchestrator(Config(model=model)) as orc:
        outcome = await orc.execute(support, "go")
    assert (outcome.value, outcome.trace.name) == ({"said": "budget_exceeded"}, "Support")
    assert model.requests[0].instructions.startswith("Rules:\n  - Be kind.\n\n")


def test_it_inherits_from_the_class_that_it_is_called_on():
    class Base(Agent):
        tools = [double]

        def instructions(self, context: Context):
            return f"Serve {context['user']}."

    model = ScriptedModel(lambda request: request.instructions)
    desk = Base.define("Desk", "You help.", tools=None, config=Config(model=model))
    prompt = orchestrator.run(desk, "go", context={"user": "Ada"}).value
    assert prompt.startswith("You help.") and "double" in prompt and prompt.endswith("Serve Ada.")


async def test_a_paused_tree_resumes_with_agents_that_were_defined_again(store):
    def from_rows():
        config = Config(model=ScriptedModel(code("finish(double(21))")))
        clerk = Agent.define("Clerk", "You pay.", tools=[needs_approval(double)], config=config)
        config = Config(model=ScriptedModel(code("finish(AgentTool.call(Clerk, 'go').value)")))
        return Agent.define("Lead", "You lead.", agents=[clerk], config=config)

    async with Orchestrator(store=store) as orc:
        [request] = (await orc.execute(from_rows(), "go")).pending
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(from_rows(), request.conversation)
        assert (await chat.approve(request.id)).value == 42


@pytest.mark.parametrize("is_stored", [False, True])
async def test_an_agent_that_is_defined_for_one_request_is_freed(tmp_path, is_stored):
    async def serve(n):
        def mine(key: str) -> int:
            return n

        config = {"model": ScriptedModel(code("help('mine key'); finish(mine('k'))"))}
        config["tool_docs"] = "on_demand"
        defined = Agent.define("Desk", f"You are {n}.", tools=[mine], returns=int, config=config)
        assert (await orc.execute(defined, "go")).value == n
        return [weakref.ref(defined), weakref.ref(mine), weakref.ref(config["model"])]

    async with Orchestrator(store=f"sqlite:///{tmp_path}/a.db" if is_stored else None) as orc:
        references = [each for n in range(5) for each in await serve(n)]
        await orc.execute(Shout, "a later request")
        gc.collect()
        assert [each() for each in references] == [None] * 15


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"name": "Refund desk"}, "'Refund desk' is not a valid name.*RefundDesk"),
        ({"name": ""}, "not a valid name"),
        ({"name": "Büro"}, "not a valid name in Lua"),
        ({"name": "end"}, "keyword in Lua"),
        ({"name": "finish"}, "built in"),
        ({"name": None}, "NoneType, not text"),
        ({"name": "A" * 101}, "over 100 characters"),
        ({"instructions": None}, "cannot define Desk: instructions must be text"),
        ({"instructions": " \n"}, "blank"),
        ({"tools": "search"}, "tools must be a list"),
        ({"tools": ["search"]}, "'search': look it up, and list the tool itself"),
        ({"tools": [3]}, "must be a function"),
        ({"agents": [None]}, "list the agent itself"),
        ({"returns": "print('evaluated')"}, "json.loads"),
        ({"returns": {"type": "thing"}}, "returns must be"),
        ({"config": {"max_iteration": 1}}, "Desk: .*Did you mean 'max_iterations'"),
        ({"config": "{}"}, "or a mapping of its fields"),
        ({"budget": {"max_calls": -1}}, "max_calls=-1"),
        ({"id": None}, "no option 'id'"),
    ],
)
def test_a_bad_row_is_refused_at_once(row, message):
    with pytest.raises(ConfigError, match=message):
        Agent.define(**{"name": "Desk", "instructions": "You help."} | row)
