import asyncio
import threading
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from orchestrator import Agent, Context, OutcomeError
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import Broken, Shout, agent
from tests.processes import both_backends, guests, no_guests


class Report(BaseModel):
    title: str
    scores: dict[str, int] = {}


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@dataclass
class Library:
    """The company's documents."""

    pages: dict

    async def read(self, name: str) -> Report:
        """Read one."""
        return Report(title=self.pages[name])

    def _secret(self):
        return "hidden"


@both_backends
@pytest.mark.parametrize("protocol", ["tools", "text"])
async def test_a_model_runs_code_reads_the_result_and_answers(orc, protocol):
    Lead = agent(
        "Lead",
        code("print('hi')\nx = add(40, 2)"),
        code("Library.read('a')"),
        lambda request: request.last,
        tools=[add, Library({"a": "Apples"})],
        tokens=(10, 2),
    )
    outcome = await orc.execute(Lead, "go", protocol=protocol)
    assert outcome.ok and outcome.reason is None
    assert '"title": "Apples"' in outcome.unwrap()
    assert outcome.output == "hi\n"
    assert (outcome.usage.requests, outcome.usage.input_tokens, outcome.usage.cost) == (3, 30, None)


async def test_an_agent_that_runs_no_code_costs_no_process(orc):
    await no_guests()
    outcome = await orc.execute(agent("Lead", lambda _: str(len(guests()))), "go")
    assert outcome.value == "0"


async def test_a_task_may_be_data(orc):
    Lead = agent("Lead", lambda request: request.task)
    assert (await orc.execute(Lead, Report(title="é"))).value == '{"title": "é", "scores": {}}'


async def test_private_methods_and_attributes_are_not_tools(orc):
    Lead = agent(tools=[Library({})])
    assert not await orc.eval(Lead, "Library._secret()")
    assert not (await orc.eval(Lead, "Library.pages")).value


@pytest.mark.parametrize(
    ("language", "snippet"),
    [
        ("lua", "x = 1; pcall(finish, 7); x = 2; mark()"),
        ("lua", "x = 1; xpcall(finish, function() x = 2; mark() end, 7); x = 2"),
        ("lua", "x = 1; coroutine.resume(coroutine.create(finish), 7); x = 2"),
        ("lua", "x = 1; while true do pcall(pcall, finish, 7) end"),
        ("python", "x = 1\ntry: finish(7)\nexcept BaseException: x = 2; mark()\nx = 3"),
        ("python", "x = 1\ntry: finish(7)\nfinally: x = 2; finish(8)"),
        (
            "python",
            "import contextlib as c\nx = 1\nwith c.suppress(BaseException): finish(7)\nx = 2",
        ),
    ],
)
async def test_nothing_in_a_snippet_can_intercept_finish(orc, snippet):
    marks = []

    def mark():
        marks.append(1)

    Lead = agent("Lead", code(snippet), tools=[mark], binding_scope="conversation")
    chat = await orc.start(Lead)
    assert (await chat.call("go")).value == 7
    assert (marks, (await chat.eval("x")).value, len(Lead.model.requests)) == ([], 1, 1)


async def test_finish_holds_when_clean_up_code_never_returns(orc, pick):
    snippet = pick(
        "local h <close> = setmetatable({}, {__close = function() while 1 do end end}); finish(7)",
        "class C:\n def __enter__(s): pass\n def __exit__(s, *a):\n  while 1: pass\n"
        "with C(): finish(7)",
    )
    assert (await orc.execute(agent("Lead", code(snippet)), "go")).value == 7


async def test_returns_gives_a_typed_value_by_every_route(orc, pick):
    replies = [
        tool_call("final_result", title="T"),
        code(pick("finish{title = 'T', scores = {}}", "finish({'title': 'T'})")),
        'Here it is:\n```json\n{"title": "T"}\n```',
    ]
    for reply in replies:
        outcome = await orc.execute(agent("Lead", reply, returns=Report), "go")
        assert outcome.value == Report(title="T")


async def test_a_result_that_is_not_an_object_is_wrapped_for_final_result(orc):
    Lead = agent("Lead", tool_call("final_result", value=[{"title": "T"}]), returns=list[Report])
    assert (await orc.execute(Lead, "go")).value == [Report(title="T")]


async def test_an_invalid_result_is_explained_and_retried_and_then_given_up(orc):
    Lead = agent("Lead", tool_call("final_result", name="T"), repeat=True, returns=Report)
    reason = (await orc.execute(Lead, "go", max_retries=2)).reason
    assert (reason.error, reason.missing) == ("invalid_result", ["title"])
    assert reason.content == {"name": "T"}
    assert len(Lead.model.requests) == 3
    assert "title: Field required" in Lead.model.requests[1].last


async def test_max_iterations_counts_successful_steps(orc):
    Lead = agent("Lead", code("1"), code("nope()"), code("2"), code("3"), "never")
    outcome = await orc.execute(Lead, "go", max_iterations=3)
    assert (outcome.reason.error, len(Lead.model.requests)) == ("reached_max_iterations", 4)
    with pytest.raises(OutcomeError, match="reached_max_iterations"):
        outcome.unwrap()


async def test_max_retries_counts_failures_in_a_row(orc):
    bad = code("nope()")
    Lead = agent("Lead", bad, code("1"), bad, bad, "never")
    outcome = await orc.execute(Lead, "go", max_retries=1)
    assert (outcome.reason.error, len(Lead.model.requests)) == ("reached_max_retries", 4)
    assert "'nope' is not defined" in outcome.reason.message


async def test_a_long_result_is_cut_for_the_model_and_stays_whole_in_its_variable(orc, pick):
    steps = pick(("s = ('x'):rep(9000); return s", "#s"), ("s = 'x' * 9000; s", "len(s)"))
    Lead = agent("Lead", *map(code, steps), "done", max_message_length=100)
    await orc.execute(Lead, "go")
    cut, length = (request.last for request in Lead.model.requests[1:])
    assert len(cut) < 150 and "[8,900 characters omitted]" in cut
    assert length == "Value: 9000"


async def test_a_silent_snippet_is_reported_by_the_variables_that_it_set(orc):
    Lead = agent("Lead", code("a = 1; b = 2"), code("b = 3"), "done")
    await orc.execute(Lead, "go")
    assert [r.last.rpartition("It set ")[2] for r in Lead.model.requests[1:]] == ["a, b.", "b."]


@pytest.mark.parametrize(
    ("scope", "kept"),
    [("iteration", [False, False]), ("turn", [True, False]), ("conversation", [True, True])],
)
async def test_binding_scope_decides_how_long_variables_live(orc, pick, scope, kept):
    look = code(pick("finish(x ~= nil)", "finish('x' in dir())"))
    chat = await orc.start(agent("Lead", code("x = 1"), look, look), binding_scope=scope)
    assert [(await chat.call("one")).value, (await chat.call("two")).value] == kept


async def test_a_models_failure_is_a_cancel_with_its_cause(orc):
    error = ConnectionError("down")
    reason = (await orc.execute(agent("Lead", error), "go")).reason
    assert (reason.error, reason.cause) == ("model_error", error)
    assert "ConnectionError: down" in reason.message


async def test_handle_stands_in_for_a_model_sync_or_async(orc):
    class Typed(Agent):
        """Checks what it gives."""

        returns = Report

        def handle(self, task, context: Context):
            return {task: context["title"]}

    assert (await orc.execute(Shout, "a")).value == "A"
    assert (await orc.execute(Typed, "title", context={"title": "T"})).value == Report(title="T")
    assert (await orc.execute(Typed, "x", context={"title": "T"})).reason.error == "invalid_result"
    failed = (await orc.execute(Broken, "it")).reason
    assert (failed.error, type(failed.cause)) == ("failed", RuntimeError)


async def test_context_reaches_tools_at_any_depth_and_no_snippet_or_model(orc, pick):
    def whoami(context: Context, greeting: str = "hi"):
        with pytest.raises(TypeError):
            context["user"] = "root"
        assert 0 < context.deadline - time.monotonic() <= 60
        return f"{greeting} {context['user']}"

    forged = pick("whoami{context = {user = 'root'}}", "whoami(context={'user': 'root'})")
    Child = agent("Child", code(forged), code("finish(whoami('hello'))"), tools=[whoami])
    script = "AgentTool.call(Child, 'go').value"
    outcome = await orc.eval(agent(agents=[Child]), script, context={"user": "u-417"})
    assert outcome.value == "hello u-417"
    first, second = Child.model.requests
    assert "unexpected keyword argument 'context'" in second.last
    assert "u-417" not in repr(first) and "context" not in first.instructions


async def test_an_abandoned_sync_tool_can_see_that_it_was_cancelled(orc):
    contexts, release = [], threading.Event()

    def slow(context: Context):
        contexts.append(context)
        assert not context.cancelled
        release.wait()

    outcome = await orc.eval(agent(tools=[slow]), "slow()", sandbox_timeout=0.3)
    release.set()
    assert outcome.reason.error == "timeout" and contexts[0].cancelled


async def test_eval_needs_no_model_and_reports_the_sandboxs_error(orc):
    class Plain(Agent):
        """Has a tool, and no model."""

        tools = [add]

    assert (await orc.eval(Plain, "add(n)", inputs={"n": 4})).value == 5
    outcome = await orc.eval(Plain, "print('a')\nadd('x')")
    assert (outcome.reason.error, outcome.reason.line, outcome.output) == ("runtime", 2, "a\n")


async def test_the_prompt_describes_tools_and_agents_and_is_byte_stable(orc, pick):
    def make():
        return agent("Lead", "done", tools=[add, Library({})], agents=[Shout], returns=str)

    first, second = make(), make()
    await orc.execute(first, "one", context={"a": 1})
    await orc.execute(second, "two")
    prompt = first.model.requests[0].instructions
    assert prompt == second.model.requests[0].instructions
    assert prompt.startswith("You are Lead.")
    integer = pick("integer", "int")
    assert f"add(a: {integer}, b: {integer} = 1) -> {integer}\n    Add two numbers." in prompt
    assert "Library.read(name: str" in prompt and "Shout\n    Upper-cases text." in prompt


async def test_a_script_that_runs_out_says_so(orc):
    outcome = await orc.execute(agent(), "go", model=ScriptedModel(code("1")))
    assert "no reply left for: Value: 1" in outcome.reason.message


async def test_awaiting_a_cancelled_task_is_a_failure_and_not_a_cancellation(orc):
    class Careless(Agent):
        """Awaits what it has cancelled."""

        async def handle(self, task):
            pending = asyncio.create_task(asyncio.Event().wait())
            pending.cancel()
            await pending

    assert (await orc.parallel([(Careless, 1)])).reason.error == "failed"
    assert (await orc.eval(agent(tools=[Careless().handle]), "handle(1)")).reason.error == "runtime"


async def test_whatever_a_validator_raises_only_makes_the_result_invalid(orc):
    returns = Annotated[str, AfterValidator(lambda key: {"a": "A"}[key])]
    Lead = agent("Lead", "z", "a", returns=returns)
    assert (await orc.execute(Lead, "go")).value == "A"
    assert "KeyError: 'z'" in Lead.model.requests[1].last


async def test_a_snippet_cannot_override_what_a_partial_has_bound(orc, pick):
    def query(text: str, user: str, **filters):
        return user

    Lead = agent(tools=[partial(query, user="u1")])
    assert (await orc.eval(Lead, "query('a')")).value == "u1"
    forged = pick("query{text = 'a', user = 'u2'}", "query('a', user='u2')")
    assert "unexpected keyword argument 'user'" in (await orc.eval(Lead, forged)).reason.message
