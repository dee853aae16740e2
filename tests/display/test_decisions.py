"""A display has each agent and each call once, as it ended, and says who decided what."""

import re
import shutil
from html import unescape

import anyio
import pydantic_ai
import pytest
from pydantic_ai.models.test import TestModel

from orchestrator import ConfigError, Orchestrator, needs_approval, tool
from orchestrator._cli.runs import show_run
from orchestrator._display import spans
from orchestrator._display.html import fragment
from orchestrator._display.joining import joined
from orchestrator._display.previews import in_common
from orchestrator._records.trace import Node
from orchestrator._store import runs
from orchestrator._store.database import Database
from orchestrator.testing import code
from tests.agents import Echo, agent
from tests.browser import expect
from tests.display import payments
from tests.display.payments import Desk, pay, paying
from tests.display.test_html import text_of
from tests.store import archive, helpers


def rows_of(trace, kind):
    """List the classes and the state of each row of a kind."""
    found = re.findall(
        rf'<details class="{kind} (\w+)"[^>]*><summary>(.*?)</summary>', fragment(trace)
    )
    return [(status, "".join(re.findall('"state">(.*?)<', row))) for status, row in found]


async def stored_trace(store, id):
    database = Database(store, create=False)
    try:
        return await database.read(lambda tx: runs.trace_of(tx, id))
    finally:
        await database.close()


async def decide_on_three(pipe, store, id):
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(Desk, id)
        await chat.deny(chat.pending[0].id, "a duplicate")
        with pytest.raises(ConfigError):
            await chat.approve(chat.pending[0].id, arguments={"amount": "lots"})
        await chat.approve(chat.pending[0].id, arguments={"amount": 80})
        pipe.send((await chat.approve(chat.pending[0].id, for_turn=True)).value)


async def test_a_run_that_another_process_resumed_is_one_tree_on_the_page(tmp_path, browser):
    store, file = f"sqlite:///{tmp_path}/runs.db", tmp_path / "run.html"
    async with Orchestrator(store=store) as orc:
        id = (await orc.execute(Desk, paying(4))).conversation
    with helpers.child(decide_on_three, store, id) as process:
        assert process.pipe.recv() == 4
    await show_run(store, id, html=file, json=False)
    page = await browser.new_page()
    await page.goto(file.as_uri())
    await page.get_by_role("button", name="Expand all").click()
    await expect(page.locator("details.agent")).to_have_count(5)
    await expect(page.locator("details.tool > summary .state")).to_have_text(
        [
            "denied by a person",
            "corrected and approved by a person",
            "approved by a person",
            "approved for the turn",
        ]
    )
    await expect(page.locator("details.waiting, details.error, .problem")).to_have_count(0)
    await expect(page.locator(".verdict")).to_have_text("No failures")
    await expect(page.locator(".headline")).to_contain_text("5 agents, 6 requests, 5,760 tokens")
    await expect(page.locator(".headline")).to_contain_text("Calls: 3 approved, 1 denied")


async def test_equal_calls_stay_apart_and_an_answer_is_shown():
    script = (
        "print('asking')\nHumanTool.ask('Which account?')\n"
        "print('paying')\nAgentTool.gather([(Clerk, '7'), (Clerk, '7')])"
    )
    async with Orchestrator() as orc:
        chat = await orc.start(Desk)
        parts = [await chat.call(script)]
        parts.append(await chat.answer(chat.pending[0].id, "The main one"))
        parts.append(await chat.approve(chat.pending[1].id))
    trace = joined([part.trace for part in parts])
    assert rows_of(trace, "tool") == [
        ("ok", "answered by a person"),
        ("waiting", "waiting"),
        ("ok", "approved by a person"),
    ]
    assert trace.children[1].output == "asking\npaying\n"
    assert "\u2192 The main one" in text_of(fragment(trace))
    assert [part.trace.error for part in parts] == ["awaiting_approval"] * 3


async def test_a_denial_by_on_approval_is_no_failure_nor_is_the_script_that_it_ends(language):
    lead = agent(tools=[needs_approval(pay)], language=language)
    async with Orchestrator(on_approval=lambda request: request.arguments["invoice"] == 1) as orc:
        trace = (await orc.eval(lead, "pay(1, 5)\npay(2, 5)")).trace
    assert rows_of(trace, "tool") == [
        ("ok", "approved by on_approval"),
        ("denied", "denied by on_approval"),
    ]
    assert text_of(fragment(trace)).startswith("Ended by a denial")
    assert [node.kind for node in trace.failures()] == ["agent", "snippet", "tool"]


async def test_a_pause_that_a_new_message_ends_no_longer_waits(tmp_path):
    store = f"sqlite:///{tmp_path}/runs.db"
    lead = agent("Lead", code("pay(1, 5)"), repeat=True, tools=[needs_approval(pay)])
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        await chat.call("Pay.")
        await chat.call("Pay.")
    assert rows_of(await stored_trace(store, chat.id), "tool") == [
        ("cancelled", "cancelled"),
        ("waiting", "waiting"),
    ]


async def test_a_pydantic_ai_agents_approved_call_has_one_row():
    payer = pydantic_ai.Agent(
        TestModel(), name="Payer", tools=[pydantic_ai.Tool(pay, requires_approval=True)]
    )
    lead = agent("Lead", code("AgentTool.call(Payer, 'go')"), "Done.", agents=[payer])
    async with Orchestrator() as orc:
        chat = await orc.start(lead)
        parts = [await chat.call("go"), await chat.approve(chat.pending[0].id)]
    assert rows_of(joined([part.trace for part in parts]), "tool") == [
        ("ok", "approved by a person")
    ]


async def test_a_run_that_paused_in_format_2_is_joined_with_its_rest(tmp_path):
    store = f"sqlite:///{shutil.copy(archive.FORMATS / '2.db', tmp_path)}"
    ids = [run["id"] for run in await helpers.runs(store, "list") if run["agent"] == "Manager"]
    assert len(ids) == 2
    for id in ids:
        before = joined([await stored_trace(store, id)])
        async with Orchestrator(store=store) as orc:
            chat = await orc.resume(archive.Manager, id)
            await chat.approve(chat.pending[0].id)
        after = joined([await stored_trace(store, id)])
        assert [n.id for n in after.walk()] == [n.id for n in before.walk()]
        assert {node.status for node in after.walk()} == {"ok"}


def node(kind, name, started, ended, *children, waits=False):
    state = {"status": "error", "error": "awaiting_approval"} if waits else {"status": "ok"}
    details = {"call": name}
    return Node(kind, name, "", None, started, "", details, ended, children=[*children], **state)


def test_time_spent_waiting_for_a_person_is_no_agents_own():
    asks, works = node("agent", "Asks", 2, 3, waits=True), node("agent", "Works", 2, 10)
    before = node("agent", "Lead", 1, 10, asks, works, waits=True)
    after = node("agent", "Lead", 110, 114, node("agent", "Asks", 110, 113))
    shown = text_of(fragment(joined([before, after])))
    assert "13.0 s, and 100.0 s waiting for a person" in shown
    assert re.findall(r"([A-Z][a-z]+): ([\d.]+) s", shown) == [
        ("Works", "8.0"),
        ("Asks", "4.0"),
        ("Lead", "2.0"),
    ]


async def test_the_time_that_on_approval_takes_is_left_out_at_every_level():
    async with Orchestrator(on_approval=lambda request: True) as orc:
        trace = joined([(await orc.execute(Desk, paying(1))).trace])
    waits = [spans.person_waits(each) for each in trace.walk() if each.kind != "model"]
    assert len(waits[0]) == 1 and waits == [waits[0]] * 5


async def test_a_line_that_counts_errors_is_true_of_them_all():
    async with Orchestrator() as orc:
        script = "AgentTool.gather([(Fetcher, n) for n in (404, 503, 401, 500)])"
        shown = text_of(fragment((await orc.eval(Desk, script)).trace))
    assert re.search(r"4 times [^{]*HTTP \{404, 503, 401, 500\}", shown)


@pytest.mark.parametrize(
    ("messages", "line"),
    [
        (["no page 7"] * 4, "no page 7"),
        ([f"HTTP 404 at page {n} of 9" for n in range(9)], "HTTP 404 at page \u2026 of 9"),
        (["row 1 is locked", "row 1 is lost"], "row 1 is lo\u2026"),
        (["row", "row 1"], "row\u2026"),
    ],
)
def test_a_shared_message_has_only_what_is_shared(messages, line):
    assert in_common(messages) == line


async def test_tasks_that_differ_late_and_in_two_places_can_be_told_apart():
    long = "and look with great care at each one of the entries in the ledger " * 2
    tasks = [
        f"Audit {long}of {r} {long}for {m}" for r in ("north", "south") for m in ("May", "June")
    ]
    lead = agent(agents=[Echo], language="python")
    async with Orchestrator() as orc:
        outcome = await orc.eval(lead, f"AgentTool.gather([(Echo, t) for t in {tasks}])")
    briefs = re.findall('Echo</b>.*?"brief">(.*?)<', unescape(fragment(outcome.trace)))
    assert [re.findall("north|south|May|June", brief) for brief in briefs] == [
        [r, m] for r in ("north", "south") for m in ("May", "June")
    ]


@pytest.fixture
def exporting():
    payments.entered.clear()
    payments.released.clear()
    yield
    payments.released.set()


async def stopped_once(orc, script, has_got_there):
    chat = await orc.start(Desk)

    async def stop():
        await has_got_there()
        await chat.stop()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop)
        return (await chat.call(script)).trace


async def test_a_stopped_run_says_so_and_that_its_tool_may_have_had_effect(exporting):
    async with Orchestrator() as orc:
        trace = await stopped_once(
            orc, "export()", lambda: anyio.to_thread.run_sync(payments.entered.wait)
        )
    assert rows_of(trace, "tool") == [("cancelled", "cancelled, may have had effect")]
    assert text_of(fragment(trace)).startswith("Stopped")


async def test_a_call_that_was_stopped_before_its_approval_had_no_effect():
    asked = anyio.Event()

    async def never_decide(request):
        asked.set()
        await anyio.sleep_forever()

    async with Orchestrator(on_approval=never_decide) as orc:
        trace = await stopped_once(orc, "pay(1, 5)", asked.wait)
    assert rows_of(trace, "tool") == [("cancelled", "cancelled")]


async def test_a_tool_that_ran_past_its_timeout_may_have_had_effect(exporting):
    lead = agent(tools=[tool(payments.export, timeout=0.05)])
    async with Orchestrator() as orc:
        trace = (await orc.eval(lead, "export()")).trace
    assert rows_of(trace, "tool") == [("error", "failed, may have had effect")]
