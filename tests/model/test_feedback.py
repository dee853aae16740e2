"""What a model is told about long results, and about work that ended early."""

import re

import anyio
import pytest

from orchestrator import Budget, BudgetExceeded, Config, Orchestrator
from orchestrator.testing import code
from tests.agents import Echo, Held, agent


async def told_of(orc, snippet, limit=400, **members):
    lead = agent("Lead", code(snippet), "done", max_message_length=limit, **members)
    await orc.execute(lead, "go")
    return lead.model.requests[1].last


def giving(value):
    def give():
        return value

    return give


async def test_long_output_keeps_both_ends_and_says_how_much_is_missing(orc):
    told = await told_of(orc, "print(give())", tools=[giving("start" + "x" * 10_000 + "end")])
    head, missing, tail = re.fullmatch(
        r"Output:\n(startx+)\n\[([\d,]+) characters omitted\]\n(x+end\n)", told
    ).groups()
    assert len(head + tail) == 400 and missing == "9,609"


async def test_a_long_list_keeps_both_ends_and_counts_the_items_between(orc, pick):
    value = {"rows": list(range(10_000)), "total": 7}
    told = await told_of(orc, pick("return give()", "give()"), tools=[giving(value)])
    head, missing, tail = re.search(r"\[(0, .*), \[(.*) items omitted\], (.*9999)\]", told).groups()
    assert len(f"{head},{tail}".split(",")) + int(missing.replace(",", "")) == 10_000
    assert '"total": 7' in told and len(told) < 450


async def test_a_long_value_and_long_output_do_not_crowd_each_other_out(orc, pick):
    snippet = pick("print(give()) return give()", "print(give())\ngive()")
    told = await told_of(orc, snippet, tools=[giving("start" + "x" * 10_000 + "end")])
    assert (told.count("start"), told.count("end")) == (2, 2) and len(told) < 500


async def test_a_long_error_keeps_its_end(orc, pick):
    snippet = pick("error(give())", "raise ValueError(give())")
    told = await told_of(orc, snippet, tools=[giving("x" * 5000 + " the cause")])
    assert told.startswith("Error (runtime)") and told.endswith("the cause")


async def test_a_tool_that_returns_a_cycle_gives_an_error_that_names_it(orc):
    cycle = []
    cycle.append(cycle)
    assert "contains itself" in await told_of(orc, "give()", tools=[giving(cycle)])


def refund(order: str) -> str:
    return "receipt 17"


def told_in(chat):
    return "\n".join(str(part.content) for message in chat.messages[2:] for part in message.parts)


async def cancel_while_held(chat, held):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(chat.call, "go")
        await held.until_waiting()
        tasks.cancel_scope.cancel()


REFUND_THEN_WAIT = code("refund('o1')\nAgentTool.call(Held, 'wait')")
FINISHED_AND_STOPPED = (
    'Finished first:\n- refund ["o1"] -> receipt 17\nStopped unfinished:\n- Held wait'
)


@pytest.mark.parametrize("protocol", ["tools", "text"])
async def test_a_cancelled_turn_tells_the_model_which_calls_had_finished(orc, protocol):
    held = Held()
    lead = agent("Lead", REFUND_THEN_WAIT, "ok", tools=[refund], agents=[held], protocol=protocol)
    chat = await orc.start(lead)
    await cancel_while_held(chat, held)
    assert FINISHED_AND_STOPPED in told_in(chat)
    assert (await chat.call("try again")).value == "ok"


async def test_calls_of_earlier_steps_are_not_reported_again(orc):
    held = Held()
    steps = code("refund('o0')"), [code("refund('o1')"), code("AgentTool.call(Held, 'wait')")]
    chat = await orc.start(agent("Lead", *steps, tools=[refund], agents=[held]))
    await cancel_while_held(chat, held)
    assert chat.messages[-1].parts[-2].content == (
        "Cancelled before it finished.\nStopped unfinished:\n- Held wait"
    )


async def test_a_stopped_sub_agent_is_not_reported_as_having_done_nothing(orc):
    held = Held()
    sub = agent("Sub", REFUND_THEN_WAIT, tools=[refund], agents=[held])
    chat = await orc.start(agent("Lead", code("AgentTool.call(Sub, 'x')"), agents=[sub]))
    await cancel_while_held(chat, held)
    assert "Sub had already finished 1 of its own tool calls." in told_in(chat)


async def test_a_graceful_shutdown_tells_the_model_which_calls_had_finished(store, language):
    held = Held()
    lead = agent("Lead", REFUND_THEN_WAIT, tools=[refund], agents=[held])
    async with Orchestrator(Config(language=language), store=store) as orc:
        chat = await orc.start(lead)
        await chat.cast("go")
        await held.until_waiting()
    async with Orchestrator(Config(language=language), store=store) as orc:
        assert FINISHED_AND_STOPPED in told_in(await orc.resume(lead, chat.id))


async def test_a_budget_that_raises_is_told_by_its_reason(orc):
    snippet = code("AgentTool.call(Echo, 'a')\nAgentTool.call(Echo, 'b')")
    budget = Budget(max_calls=1, on_exceeded="raise")
    chat = await orc.start(agent("Lead", snippet, agents=[Echo], budget=budget))
    with pytest.raises(BudgetExceeded) as raised:
        await chat.call("go")
    told = told_in(chat)
    assert f"Error (budget_exceeded): {raised.value.reason.message}" in told
    assert "Finished first:\n- Echo a -> a" in told and "ancelled" not in told
