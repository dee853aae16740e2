"""A trace that has no room folds its successes, and keeps or counts every failure."""

from collections import Counter

import anyio
import pytest

from orchestrator import Orchestrator, needs_approval
from orchestrator._display import states
from orchestrator._records import folding
from orchestrator.testing import code
from tests.agents import Broken, Echo, agent
from tests.store.helpers import command, runs

MB = 2**20


async def fine():
    pass


async def fetch(number: int):
    raise LookupError(f"no page {number}")


async def write():
    raise OSError("the disk is full")


TOOLS = [fine, fetch, write]
FILL = "for i = 1, 600 do fine() end\n"
"""Fills the trace of a tree that has a megabyte."""


def counted(node):
    return sum(each["count"] for below in node.walk() for each in below.omitted_failures)


async def snippet_of(script, lead=None, **settings):
    async with Orchestrator() as orc:
        outcome = await orc.eval(lead or agent(tools=TOOLS), script, **settings)
    return outcome.trace.children[0]


async def test_past_10_000_children_failures_are_kept_and_then_their_repeats_are_counted():
    snippet = await snippet_of(
        """for i = 1, 10002 do fine() end
        for i = 1, 1200 do pcall(fetch, i); fine() end
        pcall(write); pcall(write)"""
    )
    failures = snippet.failures()
    assert [node.result for node in failures] == [
        *(f"LookupError: no page {number}" for number in range(1, 1001)),
        "OSError: the disk is full",
    ]
    assert snippet.children[10_000:] == failures
    assert len(snippet.children) + snippet.omitted == 10_002 + 2400 + 2
    assert [tuple(each.values()) for each in snippet.omitted_failures] == [
        ("tool", "fetch", "failed", "LookupError: no page 1001", 200),
        ("tool", "write", "failed", "OSError: the disk is full", 1),
    ]


async def test_a_full_trace_keeps_a_sub_agent_that_recovered_from_a_failure():
    script = "fine(); if task == '70' then pcall(write) end; finish(1)"
    worker = agent("Worker", lambda r: code(f"task = '{r.last}'; {script}"), tools=TOOLS)
    snippet = await snippet_of(
        FILL + "for i = 68, 72 do AgentTool.call(Worker, tostring(i)) end",
        agent(tools=TOOLS, agents=[worker]),
        max_tree_memory=MB,
    )
    [kept] = [node for node in snippet.children if node.kind == "agent"]
    [failure] = snippet.failures()
    assert (kept.input, kept.status, failure.parent.parent) == ("70", "ok", kept)
    assert [node.name for node in failure.parent.children] == ["write"]


async def test_a_flood_of_failures_stays_within_the_traces_share_and_hides_no_other():
    script = FILL + "for i = 1, 3000 do pcall(fetch, i) end; pcall(write)"
    snippet = await snippet_of(script, max_tree_memory=MB)
    assert len(snippet.children) < MB / 4 / 600
    assert len(snippet.failures()) + counted(snippet) == 3001
    assert snippet.children[-1].result == "OSError: the disk is full"


async def test_folded_denials_are_counted_apart_from_failures_that_only_quote_one():
    async def pay(number: int):
        raise ValueError("The host denied the call to pay")

    lead = agent(tools=[fine, needs_approval(pay, when=lambda given: given["number"] % 3 == 0)])
    async with Orchestrator(on_approval=lambda request: False) as orc:
        script = FILL + "for i = 1, 900 do pcall(pay, i) end"
        [snippet] = (await orc.eval(lead, script, max_tree_memory=MB)).trace.children
    kept = Counter(states.status(node) for node in snippet.failures())
    [failed], entries = states.counted_failures(snippet), snippet.omitted_failures
    [denied] = [each for each in entries if each.get("denied")]
    assert (kept["error"] + failed["count"], kept["denied"] + denied["count"]) == (600, 300)


async def test_failures_that_all_differ_are_bounded_too():
    async def spell(number: int):
        raise ValueError("".join(chr(ord("a") + int(digit)) for digit in str(number)))

    script = "for i = 1, 11300 do pcall(spell, i) end"
    snippet = await snippet_of(script, agent(tools=[spell]))
    assert (len(snippet.children), snippet.omitted, counted(snippet)) == (11_100, 200, 200)


async def test_folded_calls_give_their_memory_back():
    script = "for i = 1, 3000 do fine() end; return #big()"

    def big():
        return "x" * 100_000

    snippet = await snippet_of(script, agent(tools=[fine, big]), max_tree_memory=MB)
    assert snippet.result == "100000"


async def test_calls_side_by_side_keep_their_order_when_some_are_folded():
    script = """t = {}
    for i = 1, 40 do t[i] = {i % 10 == 0 and Broken or Echo, tostring(i)} end
    AgentTool.gather(t)"""
    lead = agent(tools=TOOLS, agents=[Echo, Broken])
    snippet = await snippet_of(FILL + script, lead, max_tree_memory=MB)
    assert [n.input for n in snippet.children if n.kind == "agent"] == ["10", "20", "30", "40"]
    assert len(snippet.children) + snippet.omitted == 640


async def test_a_cast_that_fails_after_its_senders_turn_has_ended_is_kept():
    released, failed = anyio.Event(), anyio.Event()

    class Late(Broken):
        """Fails once it is released."""

        async def handle(self, task):
            await released.wait()
            failed.set()
            raise RuntimeError("too late")

    async def release():
        released.set()
        await failed.wait()

    cast = "AgentTool.cast(AgentTool.start_link(Late).value, 'go'); finish(1)"
    middle = agent("Middle", code(cast), agents=[Late], binding_scope="conversation")
    script = FILL + "AgentTool.call(AgentTool.start_link(Middle).value, 'go'); release()"
    lead = agent(tools=[fine, release], agents=[middle])
    snippet = await snippet_of(script, lead, max_tree_memory=MB)
    [failure] = snippet.failures()
    assert failure.name == "Late" and failure.ended > failure.parent.parent.ended


async def test_a_pause_in_a_full_trace_is_kept_and_is_no_failure():
    def wire():
        pass

    lead = agent(tools=[fine, needs_approval(wire)])
    snippet = await snippet_of(FILL + "wire()", lead, max_tree_memory=MB)
    assert snippet.children[-1].error == "awaiting_approval"
    assert snippet.parent.failures() == [] and counted(snippet) == 0


@pytest.fixture
def small_limits(monkeypatch):
    """Scale the limits down, because a store takes a transaction for each call."""
    monkeypatch.setattr(folding, "MAX_CHILDREN", 5)
    monkeypatch.setattr(folding, "_MAX_EXTRA", 3)


async def test_a_stored_trace_is_folded_by_the_same_rule(tmp_path, small_limits):
    store = f"sqlite:///{tmp_path}/agents.db"
    script = "for i = 1, 8 do fine() end; for i = 1, 7 do pcall(fetch, i) end; pcall(write)"
    async with Orchestrator(store=store) as orc:
        outcome = await orc.execute(agent("Lead", code(script), "Done.", tools=TOOLS), "go")
    stored = (await runs(store, "show", outcome.conversation))["trace"]["children"][1]
    assert [n["name"] for n in stored["children"]] == ["fine"] * 5 + ["fetch"] * 3 + ["write"]
    assert (
        stored["omitted"] == 7 and stored["children"][-1]["details"]["raised"]["file"] == __file__
    )
    assert [(each["name"], each["count"]) for each in stored["omitted_failures"]] == [("fetch", 4)]
    printed = (await command("runs", "show", outcome.conversation, "--store", store)).stdout
    assert "(4 in those: tool fetch failed) LookupError: no page 4" in printed
    assert f"OSError at {__file__}:" in printed
