"""What becomes of an approved call, and what a model is told, when a guest has been replaced."""

from functools import partial

import anyio
import pydantic_ai
import pytest

from orchestrator import Config, Orchestrator, needs_approval
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import agent
from tests.processes import SPIN, UNSAVED, no_guests
from tests.store.helpers import said

LASTING = {"binding_scope": "conversation"}
DEFAULTS = "modules' settings are back to their defaults"
LOST = "so define them again: unsaved."


@pytest.fixture
def new(language, tmp_path):
    return partial(Orchestrator, Config(language=language), store=f"sqlite:///{tmp_path}/a.db")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @needs_approval
    def pay(cents: int):
        paid.append(cents)
        return "receipt"

    return pay


@pytest.fixture
def last_result(pick):
    return pick("finish(last_calls()[1].result)", "finish(last_calls()[0]['result'])")


@pytest.mark.parametrize("binding_scope", ["turn", "conversation"])
async def test_an_approved_call_is_made_though_no_snippet_above_it_can_resume(
    new, language, paid, pay, last_result, binding_scope
):
    make, use = UNSAVED[language]
    clerk = agent("Clerk", code(make), code(f"pay({use})"), code(last_result), tools=[pay])
    script = f"n = {use}\nAgentTool.call(Clerk, n)"
    lead = agent("Lead", code(make), code(script), code(last_result), agents=[clerk])
    async with new() as orc:
        paused = await orc.execute(lead, "go", binding_scope=binding_scope)
    async with new() as orc:
        chat = await orc.resume(lead, paused.conversation)
        assert ((await chat.approve(paused.pending[0].id)).value, paid) == ("receipt", [1])
    told = clerk.model.requests[2].last
    assert told.startswith("Error (crashed)") and "- pay [1] -> receipt" in told


@pytest.mark.parametrize("binding_scope", ["iteration", "turn", "conversation"])
async def test_a_script_that_cannot_resume_says_that_its_call_was_made(
    new, paid, pay, last_result, binding_scope
):
    async with new() as orc:
        clerk = agent(tools=[pay], setup="fee = 1", binding_scope=binding_scope)
        paused = await orc.eval(clerk, "pay(100 + fee)\npay(0)")
    async with new() as orc:
        clerk = agent(tools=[pay], setup="fee = 2", binding_scope=binding_scope)
        chat = await orc.resume(clerk, paused.conversation)
        reason = (await chat.approve(paused.pending[0].id)).reason
        assert (reason.error, paid) == ("crashed", [101])
        assert "Finished first:\n- pay [101] -> receipt" in reason.message
        assert (await chat.eval(last_result)).value == "receipt"


async def test_each_of_the_calls_of_a_snippet_that_cannot_resume_waits_for_its_own_approval(
    new, paid, pay, pick
):
    async with new() as orc:
        script = pick("parallel_map(pay, {fee, 5})", "parallel_map(pay, [fee, 5])")
        paused = await orc.eval(agent(tools=[pay], setup="fee = 1"), script)
    first, second = paused.pending
    async with new() as orc:
        chat = await orc.resume(agent(tools=[pay], setup="fee = 2"), paused.conversation)
        assert ((await chat.approve(second.id)).pending, paid) == ([first], [5])
        assert ((await chat.approve(first.id)).reason.error, paid) == ("crashed", [5, 1])


async def test_continue_turn_makes_an_approved_call_whose_snippet_cannot_resume(
    new, language, paid, pay, last_result
):
    make, use = UNSAVED[language]
    clerk = agent("Clerk", code(make), code(f"pay({use})"), code(last_result), tools=[pay])
    is_asked = anyio.Event()

    async def hesitate(request):
        is_asked.set()
        await anyio.sleep_forever()

    async with new(on_approval=hesitate) as orc:
        await (chat := await orc.start(clerk)).cast("Pay.")
        await is_asked.wait()
    async with new(on_approval=lambda request: True) as orc:
        outcome = await (await orc.resume(clerk, chat.id)).continue_turn()
    assert (outcome.value, paid) == ("receipt", [1])


@pytest.mark.parametrize("cause", ["resume", "eviction", "cancelled turn", "killed script"])
async def test_the_model_is_told_once_and_before_it_writes_its_next_snippet(new, language, cause):
    has_begun = anyio.Event()

    async def hang():
        has_begun.set()
        await anyio.sleep_forever()

    lead = agent("Lead", "Hello.", code("n + 1"), code("finish(n)"), tools=[hang], **LASTING)
    async with new(max_idle_memory=0 if cause == "eviction" else None) as orc:
        chat = await orc.start(lead, sandbox_cpu=0.1)
        await chat.eval(f"n = 1\n{UNSAVED[language].make}")
        if cause == "resume":
            await chat.stop()
            chat = await orc.resume(lead, chat.id)
        elif cause == "eviction":
            await no_guests()
        elif cause == "killed script":
            assert (await chat.eval(SPIN[language])).reason.error == "timeout"
        else:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(chat.eval, "hang()")
                await has_begun.wait()
                tasks.cancel_scope.cancel()
        await chat.call("Hello?")
        assert (await chat.call("Go on.")).value == 1
    note, task = said(lead.model.requests[0].messages)
    assert (DEFAULTS in note, LOST in note, task) == (True, True, "Hello?")
    everything = " ".join(map(str, said(chat.messages)))
    assert (everything.count(DEFAULTS), everything.count(LOST)) == (1, 1)


async def test_the_result_of_a_killed_snippet_tells_the_model_once(orc, language, pick):
    define = pick("function f() return 7 end", "def f(): return 7")
    steps = f"{define}\n{UNSAVED[language].make}", SPIN[language], "f()", "finish(f())"
    lead = agent("Lead", *map(code, steps), sandbox_cpu=0.1)
    assert (await orc.execute(lead, "go")).value == 7
    killed = lead.model.requests[2].last
    assert (DEFAULTS in killed, LOST in killed) == (True, True)
    everything = " ".join(map(str, said(lead.model.requests[-1].messages)))
    assert (everything.count(DEFAULTS), everything.count(LOST)) == (1, 1)


async def test_a_model_whose_sandbox_has_run_nothing_is_told_of_no_replacement(new):
    lead = agent("Lead", code("finish(x)"), **LASTING)
    async with new() as orc:
        chat = await orc.start(lead, inputs={"x": 1})
        await chat.stop()
        assert (await (await orc.resume(lead, chat.id)).call("Go.")).value == 1
    assert DEFAULTS not in str(said(lead.model.requests[0].messages))


async def test_a_model_outside_the_tree_is_told_with_its_next_result(language):
    async def after_the_eviction(request):
        await no_guests()
        return tool_call("run_code", code="1")

    first, third = (tool_call("run_code", code=each) for each in (UNSAVED[language].make, "2"))
    model = ScriptedModel(first, after_the_eviction, third, "Done.")
    async with Orchestrator(Config(language=language), max_idle_memory=0) as orc:
        await pydantic_ai.Agent(model, toolsets=[orc.as_toolset(agent())]).run("go")
    told, later = (request.last for request in model.requests[2:])
    assert (DEFAULTS in told, LOST in told, later) == (True, True, "Value: 2")
