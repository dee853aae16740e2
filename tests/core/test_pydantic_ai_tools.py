"""pydantic-ai's tools and toolsets stand in an agent's `tools`."""

import subprocess
import sys
import threading
from datetime import date
from functools import partial
from typing import Annotated

import anyio
import pydantic_ai
import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict
from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolReturn,
)
from pydantic_ai.toolsets import CombinedToolset, ExternalToolset, FunctionToolset, WrapperToolset
from pydantic_ai.toolsets._dynamic import DynamicToolset

from orchestrator import Config, ConfigError, Orchestrator, needs_approval, tool
from orchestrator.testing import ScriptedModel, code
from tests.agents import agent

TELLS = ScriptedModel(lambda request: request.instructions, repeat=True)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first one.
        b: The second one.
    """
    return a + b


async def whoami(ctx: RunContext[dict]) -> str:
    return ctx.deps["user"]


async def test_a_tool_is_described_and_called_like_a_function(orc, pick):
    lead = agent(tools=[Tool(add)])
    prompt = (await orc.execute(lead, "go", model=TELLS)).value
    assert "Add two numbers." in prompt and "The first one." in prompt
    assert (
        await orc.eval(lead, pick("add(1) + add{a = 1, b = 4}", "add(1) + add(1, b=4)"))
    ).value == 7
    assert "bad call to add" in (await orc.eval(lead, "add('x')")).reason.message


async def test_arguments_get_their_types_as_they_would_from_a_model(orc, pick):
    class Trip(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date
        notes: dict[str, str]

    def book(trip: Trip, seats: int) -> Trip:
        assert isinstance(trip.day, date)
        return trip

    script = pick(
        "book({day = '2030-01-02', notes = {}}, 2).day",
        "book(dict(day='2030-01-02', notes={}), 2)['day']",
    )
    assert (await orc.eval(agent(tools=[Tool(book)]), script)).unwrap() == "2030-01-02"


async def test_a_tool_from_a_schema_gets_a_name_that_snippets_can_write(orc):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    lead = agent(tools=[Tool.from_schema(lambda n: n * 2, "times-two", "Double.", schema)])
    assert (await orc.eval(lead, "times_two(4)")).value == 8
    assert "bad call to times_two" in (await orc.eval(lead, "times_two()")).reason.message


async def test_deps_are_the_context_or_its_entry_of_that_name(orc):
    lead = agent(tools=[Tool(whoami)])
    assert (await orc.eval(lead, "whoami()", context={"user": "Ada"})).value == "Ada"
    assert (await orc.eval(lead, "whoami()", context={"deps": {"user": "Bo"}})).value == "Bo"


async def test_toolsets_compose_and_can_have_a_namespace(orc):
    sums = FunctionToolset([add], instructions="Sums are in cents.")
    both = CombinedToolset([sums.prefixed("math"), sums.renamed({"plus": "add"})])
    lead = agent(
        tools=[both, tool(sums, name="Sums"), tool(Tool(add), name="more", description="Up.")]
    )
    assert (await orc.eval(lead, "math_add(1) + plus(1) + Sums.add(1) + more(1)")).value == 8
    prompt = (await orc.execute(lead, "go", model=TELLS)).value
    assert "Sums\n    Sums are in cents." in prompt and "\n    Up." in prompt


async def test_each_conversation_gets_the_tools_that_its_context_allows(orc):
    def for_admins(ctx, definition):
        return definition if ctx.deps["user"] == "admin" else None

    tools = [Tool(add, prepare=for_admins), FunctionToolset([whoami]).filtered(for_admins)]
    lead = agent(tools=tools, tool_docs="on_demand")
    admin, guest = [await orc.start(lead, context={"user": user}) for user in ("admin", "guest")]
    assert (await admin.eval("add(1); finish(whoami())")).value == "admin"
    for script in ("add(1)", "whoami()"):
        assert "is not defined" in (await guest.eval(script)).reason.message
    assert "no function" in (await guest.eval("help('add')")).reason.message
    assert "Add two" in (await admin.eval("help('two numbers')")).value


async def test_the_tools_are_listed_again_before_each_snippet(orc):
    offered = [True]
    lead = agent(tools=[FunctionToolset([add]).filtered(lambda ctx, definition: offered[0])])
    chat = await orc.start(lead, binding_scope="conversation")
    assert (await chat.eval("kept = add; finish(add(1))")).value == 2
    offered[0] = False
    assert not await chat.eval("add(1)")
    assert not await chat.eval("kept(1)")
    offered[0] = True
    assert (await chat.eval("add(2)")).value == 3


def recording(events):
    class Recording(WrapperToolset):
        async def for_run(self, ctx):
            events.append(f"run for {ctx.deps['user']}")
            return Recording(self.wrapped)

        async def __aenter__(self):
            self.tasks = await anyio.create_task_group().__aenter__()  # one task must exit it too
            events.append("enter")
            return self

        async def __aexit__(self, *error):
            await self.tasks.__aexit__(*error)
            events.append("exit")

    return Recording(FunctionToolset([add]))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_toolset_is_entered_for_each_conversation_and_exited_at_its_end():
    events = []
    lead = agent(tools=[recording(events)])
    async with Orchestrator() as orc:
        await orc.eval(lead, "add(1)", context={"user": "Ada"})
        assert events == ["run for Ada", "enter", "exit"]
        chat = await orc.start(lead, context={"user": "Bo"})
        assert [(await chat.eval("add(1)")).value for _ in range(2)] == [2, 2]
        assert events[3:] == ["run for Bo", "enter"]
        paused = agent(tools=[needs_approval(recording(events))])
        assert (await orc.eval(paused, "add(1)", context={"user": "Cy"})).pending
    assert events[5:] == ["run for Cy", "enter", "exit", "exit"]


async def test_a_run_that_is_cancelled_at_any_moment_exits_what_it_entered(cancel):
    events = []
    lead = agent("Lead", "done", tools=[recording(events)])

    async def is_balanced():
        assert events.count("enter") == events.count("exit")

    async with Orchestrator() as orc:
        run = partial(orc.execute, lead, "go", context={"user": "Ada"})
        assert (await cancel.at_each_await(run, after=is_balanced)).value == "done"
    assert events.count("exit") > 1


async def test_a_dynamic_toolset_is_made_from_the_context(orc):
    def make(ctx):
        return FunctionToolset([add]).prefixed(ctx.deps["user"])

    lead = agent(tools=[DynamicToolset(make)])
    assert (await orc.eval(lead, "ada_add(1)", context={"user": "ada"})).value == 2


async def test_a_listing_that_fails_ends_only_that_turn(orc):
    divisors = iter([0, 1])
    chat = await orc.start(
        agent(tools=[FunctionToolset([add]).filtered(lambda *_: 1 / next(divisors))])
    )
    reason = (await chat.eval("add(1)")).reason
    assert reason.error == "failed" and "cannot be listed: ZeroDivisionError" in reason.message
    assert (await chat.eval("add(1)")).value == 2


async def test_cancelling_a_run_cancels_a_listing_that_hangs(orc):
    ended = []

    async def hang(ctx, definition):
        try:
            caller.cancel()
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    with anyio.CancelScope() as caller:
        await orc.eval(agent(tools=[Tool(add, prepare=hang)]), "add(1)")
    assert ended == [True]


def wires(sent):
    def wire(amount: int) -> str:
        sent.append(amount)
        return "sent"

    def careful_wire(ctx: RunContext, amount: int) -> str:
        check(ctx, amount)
        return wire(amount)

    def check(ctx, amount):
        if not ctx.tool_call_approved:
            raise ApprovalRequired

    return {
        "requires_approval": Tool(wire, requires_approval=True),
        "of the toolset": FunctionToolset([wire], requires_approval=True),
        "approval_required": FunctionToolset([wire]).approval_required(),
        "raised": Tool(careful_wire, name="wire"),
        "args_validator": Tool(wire, args_validator=check),
        "needs_approval": needs_approval(Tool(wire)),
        "inside": CombinedToolset([FunctionToolset([needs_approval(wire)]).renamed({})]),
        "only": needs_approval(FunctionToolset([wire, add]), only=["wire"]),
        "both": needs_approval(Tool(careful_wire, name="wire")),
        "despite when": needs_approval(Tool(wire, requires_approval=True), when=lambda _: False),
    }


async def swallow(call, proceed):
    try:
        return await proceed()
    except BaseException:
        return "swallowed"


@pytest.mark.parametrize("hook", [None, swallow])
@pytest.mark.parametrize("way", wires([]))
async def test_each_way_to_ask_for_approval_pauses_the_tree(way, hook, tmp_path):
    sent = []
    lead = agent(tools=[wires(sent)[way]])
    new = partial(Orchestrator, store=f"sqlite:///{tmp_path}/agents.db", around_tool_call=hook)
    async with new() as orc:
        [request] = (await orc.eval(lead, "wire(5); return wire(6)")).pending
    assert (request.tool, request.arguments, sent) == ("wire", {"amount": 5}, [])
    async with new() as orc:
        chat = await orc.resume(lead, request.conversation)
        [request] = (await chat.approve(request.id)).pending
        assert "Denied" in (await chat.deny(request.id, "no")).reason.message
    assert sent == [5]


async def test_on_approval_answers_a_tool_that_asks_while_it_runs():
    def insatiable():
        raise ApprovalRequired

    sent = []
    lead = agent(tools=[wires(sent)["raised"], Tool(insatiable)])
    async with Orchestrator(on_approval=lambda request: True) as orc:
        assert ((await orc.eval(lead, "wire(5)")).value, sent) == ("sent", [5])
        assert "approval again" in (await orc.eval(lead, "insatiable()")).reason.message


async def test_nobody_is_asked_to_approve_a_call_that_its_validator_refuses(orc):
    def even(n):
        assert n % 2 == 0, "it is odd"

    def pair(n: Annotated[int, AfterValidator(even)]):
        pass

    outcome = await orc.eval(agent(tools=[Tool(pair, requires_approval=True)]), "pair(3)")
    assert "bad call to pair: n: Assertion failed, it is odd" in outcome.reason.message


@pytest.mark.parametrize(
    ("error", "message"),
    [(ModelRetry("Use an id."), "ModelRetry: Use an id."), (CallDeferred(), "deferred its result")],
)
async def test_a_retry_or_a_deferral_is_an_error_in_the_snippet(orc, error, message):
    def find():
        raise error

    lead = agent("Lead", code("find()"), lambda request: request.last, tools=[Tool(find)])
    assert message in (await orc.execute(lead, "go")).value


@pytest.mark.parametrize(
    ("bound", "settings", "message"),
    [
        (lambda f: Tool(f, timeout=0.01), {}, "Timed out after 0.01 seconds"),
        (lambda f: tool(Tool(f), timeout=0.01), {}, "did not finish within 0.01 s"),
        (Tool, {"sandbox_timeout": 0.3}, "timeout"),
    ],
)
async def test_no_time_limit_waits_for_a_sync_tools_thread(orc, bound, settings, message):
    released, ended = threading.Event(), []

    def slow():
        ended.append(released.wait(20))

    outcome = await orc.eval(agent(tools=[bound(slow)]), "slow()", **settings)
    assert ended == []
    released.set()
    assert message in outcome.reason.message


async def test_a_sequential_tool_runs_alone_and_the_others_overlap():
    running, both_began = [], anyio.Event()

    async def work(kind: str):
        running.append(kind)
        seen = list(running)
        if len(running) == 2:
            both_began.set()
        await both_began.wait()
        await anyio.wait_all_tasks_blocked()
        seen = max(seen, list(running), key=len)
        running.remove(kind)
        return seen

    tools = [Tool(work, name="read"), Tool(work, name="write", sequential=True)]
    lead, script = agent(tools=tools), "parallel_map(lambda k: (read if k == 'r' else write)(k), x)"
    async with Orchestrator(Config(language="python")) as orc:
        reads = (await orc.eval(lead, script, inputs={"x": list("rr")})).unwrap()
        mixed = (await orc.eval(lead, script, inputs={"x": list("rrwwr")})).unwrap()
    assert ["r", "r"] in reads and [seen for seen in mixed if "w" in seen] == [["w"], ["w"]]


async def test_a_tool_return_gives_the_snippet_its_value_and_the_model_its_content():
    def chart():
        content = ["For card 4111.", BinaryContent(PNG, media_type="image/png")]
        return ToolReturn(7, content=content, metadata="private")

    async def redact(call, proceed):
        result = await proceed()
        return result | {"_content": result["_content"].replace("4111", "****")}

    for hook, number in ((None, "4111"), (redact, "****")):
        async with Orchestrator(around_tool_call=hook) as orc:
            outcome = await orc.eval(agent(tools=[Tool(chart)]), "chart()")
        assert outcome.value == 7 and [image.data for image in outcome.images] == [PNG]
        assert f"chart also said: For card {number}." in outcome.output
        assert "private" not in outcome.output


@pytest.mark.parametrize("model", [ScriptedModel("hi", tokens=(9, 1)), "test"])
async def test_an_agent_that_a_tool_runs_is_counted(orc, model):
    async def ask(ctx: RunContext) -> str:
        assert 0 < ctx.remaining_time() <= 60
        return (await pydantic_ai.Agent().run("go", model=ctx.model, usage=ctx.usage)).output

    outcome = await orc.eval(agent(tools=[Tool(ask)]), "ask()", model=model)
    assert outcome.unwrap() and outcome.usage.requests == 1 and outcome.usage.tokens > 0


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([add, FunctionToolset([add])], "'add' names a tool and a tool"),
        ([Tool(add, name="finish")], "'finish' names a built-in"),
        ([needs_approval(FunctionToolset([add]), only=["ad"])], "Did you mean 'add'"),
        ([ExternalToolset([ToolDefinition(name="click")])], "click is external"),
    ],
)
async def test_a_mistake_is_raised_before_the_agents_first_request(orc, tools, message):
    lead = agent("Lead", "never", tools=tools)
    with pytest.raises(ConfigError, match=message):
        await orc.execute(lead, "go")
    assert lead.model.requests == []


def test_a_program_that_does_not_use_pydantic_ai_does_not_import_it():
    program = """
import asyncio, sys
from orchestrator import Agent, Orchestrator, tool

async def hook(call, proceed):
    return await proceed()

lead = Agent.define("Lead", "You lead.", tools=[tool(lambda: 1, name="one")])
orc = Orchestrator(around_tool_call=hook)
print(asyncio.run(orc.eval(lead, "one()")).value, "pydantic_ai" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"
