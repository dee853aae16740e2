"""A model's snippet with a sure mistake does not run, and a person can ask for the same check."""

import pydantic_ai
import pytest
from pydantic import BaseModel

from orchestrator import Agent, Config, Orchestrator, delegation, needs_approval
from orchestrator.mcp import MCPTools
from orchestrator.testing import ScriptedModel, code
from tests.agents import Shout, agent
from tests.mcp.mcp_fixtures import shop

NOTHING_RAN = "Error (mistake): None of the code was run"


class Writer(Agent):
    """Writes."""

    @delegation
    def draft(self, topic: str, words: int = 100):
        """Draft a text."""
        return topic

    @delegation(
        schema={"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    )
    def count(self, n):
        """Count."""
        return n

    async def handle(self, task):
        return task


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(to: str, cents: int):
        paid.append(to)

    return pay


def told(lead):
    return lead.model.requests[-1].last


async def test_a_typo_in_the_second_payment_keeps_the_first_from_being_made_twice(
    orc, pick, pay, paid
):
    wrong = pick(
        "pay('a', 1)\npay{to = 'b', cent = 2}\nAgentTool.call(Editor, 'x')\nAgentTool.cal()",
        "pay('a', 1)\npay('b', cent=2)\nAgentTool.call(Editor, 'x')\nAgentTool.cal()",
    )
    lead = agent(
        "Lead", code(wrong), code("pay('a', 1); pay('b', 2)"), "Paid.", tools=[pay], agents=[Shout]
    )
    outcome = await orc.execute(lead, "go")
    assert (outcome.unwrap(), paid) == ("Paid.", ["a", "b"])
    heading, *lines = lead.model.requests[1].last.splitlines()
    assert heading.startswith(NOTHING_RAN)
    assert [line[:6] for line in lines] == ["line 2", "line 3", "line 4"]
    assert "pay(to: str, cents: int)" in lines[0]
    assert "'Editor' is not defined" in lines[1] and "only sub-agent is Shout" in lines[1]
    assert "Did you mean 'AgentTool.call'?" in lines[2]
    assert lines == [str(error) for error in await orc.check(lead, wrong)]
    refused = next(node for node in outcome.trace.children if node.kind == "snippet")
    assert (refused.error, refused.children) == ("mistake", [])


async def test_a_refused_snippet_is_a_failed_step(orc, pay):
    lead = agent("Lead", code("pay('a')"), tools=[pay], repeat=True, max_retries=1)
    assert not (await orc.execute(lead, "go")).ok
    assert len(lead.model.requests) == 2


@pytest.mark.parametrize(
    ("lua", "python", "words"),
    [
        ("AgentTool.call('Editor', 'x')", ..., "not one of your sub-agents"),
        ("AgentTool.gather{{Shout, 'x'}, {'No', 'y'}}", "AgentTool.gather([('No', 'y')])", '"No"'),
        ("AgentTool.pipeline{{'No', 'y'}}", "AgentTool.pipeline([('No', 'y')])", '"No"'),
        ("AgentTool.call()", ..., "'agent'"),
        ("Writer.edit('x')", ..., "Writer has no 'edit'"),
        ("Shout('x')", ..., "AgentTool.call(Shout, task)"),
        ("Writer.draft{words = 1}", "Writer.draft(words=1)", "'topic'"),
        ("Writer.draft('x', 'many')", ..., "words: Input should be"),
        ("Writer.count('x')", ..., "n: "),
        ("AgentTool.call(Writer.draft, {})", ..., "'topic'"),
        ("look{query = 'x', limt = #'x'}", "look('x', limt=len('x'))", "limt"),
        ("look(tostring(1), 'many')", "look(str(1), 'many')", "limit"),
        ("finish(1, 2)", ..., "finish takes one value"),
    ],
)
async def test_each_kind_of_call_is_judged_as_the_run_judges_it(orc, pick, lua, python, words):
    def look(query: str, limit: int = 1): ...

    lead = agent(agents=[Shout, Writer], tools=[pydantic_ai.Tool(look)])
    script = pick(lua, lua if python is ... else python)
    [error] = await orc.check(lead, script)
    assert words in error.message
    assert (await orc.eval(lead, script)).reason.error == "runtime"


@pytest.mark.parametrize(
    ("lua", "python"),
    [
        ("Writer.draft{topic = 'x', undeclared = 1}", "Writer.draft(topic='x', undeclared=1)"),
        ("t = {topic = 'x'} Writer.draft(t)", "t = {'topic': 'x'}; Writer.draft(t)"),
        ("n = 1 Writer.count{n = n}", "n = 1; Writer.count(n=n)"),
        ("AgentTool:call(Writer.draft, 'x')", "AgentTool.call(agent=Writer.draft, task='x')"),
        ("AgentTool.call('Shout', 'x'); AgentTool.budget()", ...),
        ("AgentTool.call(AgentTool.start_link(Shout).value, 'x')", ...),
        ("AgentTool.pipeline{{Shout, 'x'}}", "AgentTool.pipeline(steps=[(Shout, 'x')])"),
        ("AgentTool.and_then(AgentTool.call(Shout, 'x'), Shout, 'y')", ...),
        ("n = 1 free{query = 'x', more = n}", "n = 1; free(query='x', more=n)"),
    ],
)
async def test_what_the_run_accepts_is_no_mistake(orc, pick, lua, python):
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    free = pydantic_ai.Tool.from_schema(lambda **given: 1, "free", "Takes more.", schema)
    lead = agent(agents=[Shout, Writer], tools=[free])
    script = pick(lua, lua if python is ... else python)
    assert await orc.check(lead, script) == []
    assert (await orc.eval(lead, script)).ok


async def test_an_mcp_servers_tools_are_checked_against_their_schemas(orc):
    lead = agent(tools=[MCPTools("Shop", shop)])
    errors = await orc.check(lead, "Shop.add(1, 2)\nShop.add('x')\nShop.ad(1)")
    assert [error.line for error in errors] == [2, 3]
    assert "It takes a, b." in errors[0].message


async def test_inputs_and_earlier_functions_define_names(orc, pick, pay, paid):
    define = pick("function init() cents = 1 end", "def init():\n global cents; cents = 1")
    lead = agent("Lead", code(define), code("init(); pay(to, cents + 1)"), "Done.", tools=[pay])
    await orc.execute(lead, "go", inputs={"to": "a"})
    assert paid == ["a"]
    assert await orc.check(lead, "pay(to, 1)", inputs={"to": "a"}) == []
    assert len(await orc.check(lead, "pay(to, 1)")) == 1


async def test_a_call_through_an_earlier_function_is_held_back_too(orc, pick, pay, paid):
    define = pick("function settle() pay('a', 1) end", "def settle(): pay('a', 1)")
    lead = agent("Lead", code(define), code("settle(); nope()"), "Done.", tools=[pay])
    await orc.execute(lead, "go")
    assert told(lead).startswith(NOTHING_RAN) and paid == []


async def test_a_snippet_that_calls_no_tool_and_a_persons_script_run_as_far_as_they_can(
    orc, pay, paid
):
    lead = agent("Lead", code("print('ran'); nope()"), "Done.", tools=[pay])
    await orc.execute(lead, "go")
    assert told(lead).startswith("Error (runtime)") and told(lead).endswith("ran\n")
    assert (await orc.eval(lead, "pay('a', 1); nope()")).reason.error == "runtime"
    assert paid == ["a"]


async def test_a_refusal_keeps_the_last_calls(orc, pay):
    snippets = ["pay('a', 1)", "pay('b')", "finish(last_calls())"]
    outcome = await orc.execute(agent("Lead", *map(code, snippets), tools=[pay]), "go")
    assert "'a'" in str(outcome.unwrap()).replace('"', "'")


async def test_a_pydantic_ai_agents_snippets_are_checked(orc, pay, paid):
    model = ScriptedModel(code("pay('a', 1); pay('b')"), "Done.")
    await pydantic_ai.Agent(model, toolsets=[orc.as_toolset(agent(tools=[pay]))]).run("go")
    assert NOTHING_RAN in model.requests[-1].last and paid == []


class Total(BaseModel):
    cents: int


async def test_validate_checks_a_scripts_value_against_returns(orc, pick):
    lead, good = agent(returns=Total), pick("return {cents = 1}", "{'cents': 1}")
    assert (await orc.eval(lead, good, validate=True)).value == Total(cents=1)
    assert (await orc.eval(lead, "1", validate=True)).reason.error == "invalid_result"
    assert (await orc.eval(lead, "1")).value == 1


async def test_validate_outlasts_a_pause_and_a_check_has_no_events(tmp_path, language, pay):
    lead = agent(returns=Total, tools=[needs_approval(pay)])
    settings, events = {"store": f"sqlite:///{tmp_path}/agents.db"}, []
    async with Orchestrator(Config(language=language), on_event=events.append, **settings) as orc:
        assert (await orc.check(lead, "pay('a', 1)"), events) == ([], [])
        [request] = (await orc.eval(lead, "pay('a', 1); finish(1)", validate=True)).pending
    async with Orchestrator(Config(language=language), **settings) as orc:
        chat = await orc.resume(lead, request.conversation)
        assert (await chat.approve(request.id)).reason.error == "invalid_result"


async def test_the_trace_keeps_all_of_a_long_snippet(orc):
    script = "".join(f"x = {n}\n" for n in range(10_000))
    assert (await orc.eval(agent(), script)).trace.children[0].input == script
