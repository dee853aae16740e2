"""`max_tree_memory` bounds what the host holds for one tree."""

import re
import subprocess
import sys

import anyio
import pytest

from orchestrator import Agent, Config, Orchestrator
from orchestrator.testing import code
from tests.agents import Echo, agent
from tests.store.helpers import one_store_for_each_language

MB = 2**20


@pytest.fixture
def text(pick):
    """Write an expression for a text of so many megabytes."""
    return lambda megabytes: pick("('x'):rep({})", "'x' * {}").format(int(megabytes * MB))


@pytest.fixture
def repeated(pick):
    """Write a snippet that calls until a call is refused, and gives the count and the reason."""
    lua = """
        for n = 0, 99 do
          local r = {call}
          if r ~= "ok" and not r.ok then return {{n, r.reason}} end
        end"""
    python = """
for n in range(100):
    r = {call}
    if r != "ok" and not r.ok: finish([n, r.reason])"""
    return lambda setup, call: setup + pick(lua, python).format(call=call)


def ignore(value):
    pass


class Maker(Agent):
    """Makes a text of so many megabytes."""

    async def handle(self, task):
        return "x" * int(task * MB)


async def test_queued_casts_are_refused_at_the_limit(orc, pick, repeated):
    class Stuck(Agent):
        """Never answers."""

        async def handle(self, task):
            await anyio.sleep_forever()

    task = pick("{string.byte(('x'):rep(1900), 1, -1)}", "[1] * 1900")
    script = repeated("id = AgentTool.start_link(Stuck).value", f"AgentTool.cast(id, {task})")
    count, reason = (await orc.eval(agent(agents=[Stuck]), script, max_tree_memory=MB)).value
    assert (reason["error"], reason["limit"]) == ("budget_exceeded", "max_tree_memory")
    assert 10 < count < 20


async def test_a_cast_that_has_been_answered_counts_no_longer(orc, text, pick):
    body = "AgentTool.cast(id, s); AgentTool.call(id, 'x'):unwrap()"
    loop = pick(f"for n = 1, 30 do {body} end", f"for n in range(30): {body.replace(':u', '.u')}")
    script = f"s = {text(1)}\nid = AgentTool.start_link(Echo).value\n{loop}"
    assert await orc.eval(agent(agents=[Echo]), script, max_tree_memory=10 * MB)


async def test_a_history_is_refused_at_the_limit_and_freed_when_its_agent_stops(
    orc, repeated, pick
):
    reader = agent("Reader", "read", repeat=True)
    chat = await orc.start(
        agent(agents=[reader]), max_tree_memory=10 * MB, binding_scope="conversation"
    )
    # A short task that is long as JSON, so that it is the history that has no room for it.
    task = pick("{('\\0'):rep(100000)}", "['\\0' * 100000]")
    script = repeated("id = AgentTool.start_link(Reader).value", f"AgentTool.call(id, {task})")
    count, reason = (await chat.eval(script)).value
    assert (reason["error"], reason["limit"]) == ("budget_exceeded", "max_tree_memory")
    assert reason["allowed"] == 10 * MB and 10 < count == len(reader.model.requests) < 17
    assert await chat.eval("AgentTool.stop(id)")
    assert (await chat.eval(script)).value[0] >= count - 1


async def test_arguments_that_do_not_fit_are_an_error_that_a_snippet_can_catch(orc, text, pick):
    calls = []
    script = pick(
        f"local _, e = pcall(append, {text(6)}); append(1); return e",
        f"try: append({text(6)})\nexcept Exception as e:\n append(1)\n finish(str(e))",
    )
    outcome = await orc.eval(agent(tools=[calls.append]), script, max_tree_memory=5 * MB)
    assert "budget_exceeded" in outcome.value and "max_tree_memory 5.0 MB" in outcome.value
    assert calls == [1]


async def test_many_small_values_count_as_what_they_decode_to(orc, pick):
    script = pick("t = {} for i = 1, 1e5 do t[i] = {a = 1} end ignore(t)", "ignore([{}] * 100_000)")
    outcome = await orc.eval(agent(tools=[ignore]), script, max_tree_memory=10 * MB)
    assert "budget_exceeded" in outcome.reason.message


async def test_gathered_results_that_do_not_fit_are_cancels(orc, pick):
    script = pick(
        """local tasks, codes = {}, {}
        for i = 1, 20 do tasks[i] = {Maker, 0.25} end
        tasks[10][2] = 9
        for i, r in ipairs(AgentTool.gather(tasks)) do codes[i] = r.ok or r.reason.error end
        return codes""",
        "tasks = [(Maker, 9 if i == 9 else 0.25) for i in range(20)]\n"
        "[r.ok or r.reason['error'] for r in AgentTool.gather(tasks)]",
    )
    outcome = await orc.eval(agent(agents=[Maker]), script, max_tree_memory=11 * MB)
    assert outcome.value == [True] * 9 + ["budget_exceeded"] + [True] * 10


async def test_a_snippets_own_value_that_does_not_fit_is_an_error(orc, text, pick):
    chat = await orc.start(agent(), max_tree_memory=5 * MB, binding_scope="conversation")
    await chat.eval("x = 1")
    reason = (await chat.eval(pick("return ", "") + text(6))).reason
    assert reason.error == "memory" and "max_tree_memory" in reason.message
    assert (await chat.eval("x")).value == 1


async def test_variables_that_cannot_be_saved_stay_usable_and_are_named_when_lost(orc, text, pick):
    chat = await orc.start(
        agent(), max_tree_memory=2 * MB, binding_scope="conversation", sandbox_timeout=1
    )
    await chat.eval("small = 1")
    await chat.eval(f"small = 2; big = {text(3)}")
    assert (await chat.eval(pick("return small + #big", "small + len(big)"))).value == 2 + 3 * MB
    killed = await chat.eval(pick("while true do end", "while True: pass"))
    assert killed.reason.lost == ["big"]
    assert "not defined" in (await chat.eval(pick("return #big", "big"))).reason.message
    assert (await chat.eval("small")).value == 2


async def test_the_trace_is_trimmed_and_says_so_but_the_model_reads_all(orc, text):
    printer = agent("Printer", *[code(f"print({text(0.5)})")] * 8, "done")
    script = f"AgentTool.call(Printer, 'go')\nprint({text(0.5)})"
    outcome = await orc.eval(agent(agents=[printer]), script, max_tree_memory=12 * MB)
    outputs = [n.output for n in outcome.trace.walk() if n.kind == "snippet"][1:]
    assert len(outputs[0]) == MB // 2 + 1 and "[524,189 characters omitted]" in outputs[-1]
    assert sum(map(len, outputs)) < 3 * MB
    assert len(printer.model.requests[-1].last) > 40_000
    assert len(outcome.output) == MB // 2 + 1


async def test_a_full_trace_counts_the_calls_that_it_leaves_out(orc, pick):
    script = pick("for i = 1, 1000 do ignore(i) end", "for i in range(1000): ignore(i)")
    outcome = await orc.eval(agent(tools=[ignore]), script, max_tree_memory=MB)
    [snippet] = outcome.trace.children
    assert outcome.ok and snippet.omitted > 0 and snippet.omitted + len(snippet.children) == 1000


async def test_output_that_does_not_fit_keeps_its_start_and_says_how_much_is_missing(orc, pick):
    script = pick("for i = 1, 200 do print(s) end", "for i in range(200): print(s)")
    chat = await orc.start(agent(), max_tree_memory=MB, binding_scope="conversation")
    await chat.eval("x = 1", inputs={"saved": "x" * 300_000})
    output = (await chat.eval(script, inputs={"s": "x" * 9_999})).output
    head, missing = re.fullmatch(r"([x\n]+)\n\[([\d,]+) characters omitted\]\n", output).groups()
    assert len(head) + int(missing.replace(",", "")) == 2_000_000
    assert (await chat.eval("print('next')")).output == "next\n"


async def test_what_the_host_passes_in_does_not_count(orc):
    lead = agent("Lead", "read")
    assert await orc.execute(lead, "x" * 5 * MB, max_tree_memory=MB)
    assert await orc.eval(lead, "s = 1", inputs={"s": "x" * 5 * MB}, max_tree_memory=MB)


@pytest.mark.parametrize(("root", "own"), [(4, 100), (100, 4)])
async def test_a_descendant_can_only_tighten_the_limit(orc, text, root, own):
    sub = agent("Sub", code(f"finish({text(5)})"), "less", max_tree_memory=own * MB)
    await orc.eval(agent(agents=[sub]), "AgentTool.call(Sub, 'go')", max_tree_memory=root * MB)
    assert "max_tree_memory 4.0 MB" in sub.model.requests[1].last


@one_store_for_each_language
async def test_a_chats_turns_do_not_add_up(language, text, store):
    sub = agent("Sub", code(f"s = {text(1)}; print(s)"), code("finish(s)"))
    async with Orchestrator(Config(language=language), store=store) as orc:
        chat = await orc.start(agent(agents=[sub]), max_tree_memory=8 * MB)
        for _ in range(12):
            assert len((await chat.eval("finish(AgentTool.call(Sub, 'go').value)")).value) == MB


@pytest.mark.parametrize("flood", ["casts", "history"])
def test_under_the_default_a_snippet_grows_the_host_by_less_than_500_mb(flood):
    command = [sys.executable, "-m", "tests.floods", flood]
    assert float(subprocess.check_output(command, text=True)) < 500
