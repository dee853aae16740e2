import anyio
import pytest

from orchestrator import Context, HumanTool, Orchestrator, needs_approval
from orchestrator.testing import code
from sandbox import Sandbox
from tests.agents import agent


async def test_a_snippet_asks_a_person(orc):
    Lead = agent(tools=[HumanTool(lambda question: f"no to {question}")])
    assert (await orc.eval(Lead, "HumanTool.ask('this')")).value == "no to this"


async def test_the_wait_counts_against_the_deadline_which_withdraws_the_question(orc):
    withdrawn = []

    async def handler(question):
        try:
            await anyio.sleep_forever()
        finally:
            withdrawn.append(question)

    outcome = await orc.eval(
        agent(tools=[HumanTool(handler)]), "HumanTool.ask('q')", sandbox_timeout=0.2
    )
    assert (outcome.reason.error, withdrawn) == ("timeout", ["q"])


def guarded(guard, *replies):
    ran = []
    return type("Guarded", (agent("Lead", *replies, tools=[ran.append]),), {"guard": guard}), ran


async def test_a_guard_sees_each_snippet_first_and_the_model_reads_its_reason(orc):
    async def guard(self, code: str, context: Context):
        return f"{context['user']} may not delete" if "delete" in code else None

    Lead, ran = guarded(guard, code("append('delete')"), code("append('read')"), "done")
    assert await orc.execute(Lead, "go", context={"user": "u1"})
    assert "Error (refused): The code was not run: u1 may not delete" in Lead.model.requests[1].last
    assert ran == ["read"]


@pytest.mark.parametrize(
    ("guard", "error"),
    [(lambda self, code: False, "refused"), (staticmethod(lambda code: 1 / 0), "failed")],
)
async def test_a_guard_that_says_false_or_raises_keeps_a_script_from_running(orc, guard, error):
    Lead, ran = guarded(guard)
    assert ((await orc.eval(Lead, "append(1)")).reason.error, ran) == (error, [])


async def test_a_guard_runs_under_the_snippets_deadline(orc):
    async def guard(self, code):
        await anyio.sleep_forever()

    Lead, ran = guarded(guard)
    reason = (await orc.eval(Lead, "append(1)", sandbox_timeout=0.1)).reason
    assert (reason.error, ran) == ("timeout", [])
    assert reason.message == "The code was not run: its guard ran past the timeout of 0.1 s"


async def test_a_snippet_gets_the_time_that_its_guard_left(orc):
    deadlines = []

    async def guard(self, code, context: Context):
        deadlines.append(context.deadline)
        await anyio.sleep(0.5)

    def note(context: Context):
        deadlines.append(context.deadline)

    await orc.eval(type("Guarded", (agent(tools=[note]),), {"guard": guard}), "note()")
    assert deadlines[1] == pytest.approx(deadlines[0], abs=0.4)


class Recorder(list):
    """A callback that is false for as long as it has not been called."""

    def __call__(self, item):
        self.append(item)
        return True


async def test_callbacks_that_are_empty_collections_are_called(language):
    def pay():
        return "paid"

    events, requests, printed = Recorder(), Recorder(), Recorder()
    async with Orchestrator(on_event=events, on_approval=requests) as orc:
        outcome = await orc.eval(
            agent(tools=[needs_approval(pay)]), "finish(pay())", language=language
        )
    async with Sandbox(language, on_output=printed) as box:
        await box.run("print('hello')")
    assert (outcome.value, len(requests), "".join(printed)) == ("paid", 1, "hello\n")
    assert {event.node.kind for event in events} == {"agent", "snippet", "tool"}
