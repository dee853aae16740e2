"""Sessions that expire and connections that drop."""

import threading

import anyio
import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client

from orchestrator import Orchestrator
from orchestrator.mcp import MCPTools
from orchestrator.testing import code
from tests.agents import agent
from tests.mcp.scripted_server import DROP, text
from tests.processes import until


@pytest.fixture(params=["url", "transport"])
async def Lead(request, scripted):
    async with httpx2.AsyncClient() as http:
        transport = streamable_http_client(scripted.url, http_client=http)
        yield agent(tools=[MCPTools("S", scripted.url if request.param == "url" else transport)])


@pytest.fixture
def release(scripted):
    """Add the tool `slow`, which answers once this event is set."""
    event = threading.Event()
    scripted.add("slow", lambda: event.wait(20) and {"content": [text("late")]})
    yield event
    event.set()


def names(calls):
    return [name for name, _ in calls]


async def test_a_snippet_goes_on_in_a_new_session_and_each_call_runs_once(scripted, Lead, orc):
    scripted.add("forget", lambda: scripted.sessions.clear() or {"content": []})
    scripted.add("pay")
    assert (await orc.eval(Lead, "S.forget()\nS.pay()\nfinish(S.pay())")).unwrap() == "ok"
    assert (names(scripted.calls), scripted.initializations) == (["forget", "pay", "pay"], 2)


async def test_agents_that_find_a_session_expired_share_one_new_session(scripted):
    scripted.add("pay")
    Payer = scripted.agent(code("finish(S.pay())"))
    async with Orchestrator() as orc:
        await orc.execute(Payer, "go")
        scripted.sessions.clear()
        assert (await orc.parallel([(Payer, "go")] * 4)).unwrap() == ["ok"] * 4
    assert (len(scripted.calls), scripted.initializations) == (5, 2)


async def test_a_call_fails_if_the_new_session_is_refused_too(scripted):
    scripted.add("pay")
    scripted.keeps_sessions = False
    async with Orchestrator() as orc:
        outcome = await orc.eval(scripted.agent(), "S.pay()")
    assert "SessionNotFoundError" in outcome.reason.message
    assert (scripted.calls, scripted.initializations) == ([], 2)


async def test_a_session_that_is_refused_with_a_400_is_replaced_for_the_next_call(scripted):
    scripted.add("pay")
    scripted.unknown_session_status = 400
    async with Orchestrator() as orc:
        chat = await orc.start(scripted.agent())
        await chat.eval("S.pay()")
        scripted.sessions.clear()
        assert (await chat.eval("return {(pcall(S.pay)), S.pay()}")).unwrap() == [False, "ok"]


async def test_a_dropped_call_fails_alone_keeps_the_session_and_is_not_sent_again(
    scripted, Lead, release
):
    scripted.add("pay", DROP)

    async def wait_for_slow():
        assert (await orc.eval(Lead, "S.slow()")).unwrap() == "late"

    async with Orchestrator() as orc, anyio.create_task_group() as tasks:
        tasks.start_soon(wait_for_slow)
        await until(lambda: scripted.calls)
        assert "may or may not have run" in (await orc.eval(Lead, "S.pay()")).reason.message
        release.set()
        await wait_for_slow()
    assert (names(scripted.calls), scripted.initializations) == (["slow", "pay", "slow"], 1)


async def test_a_call_in_progress_is_answered_after_its_session_is_replaced(scripted, release):
    scripted.add("pay")
    Lead = scripted.agent()

    async def wait_for_slow():
        assert (await orc.eval(Lead, "S.slow()")).unwrap() == "late"

    async with Orchestrator() as orc, anyio.create_task_group() as tasks:
        tasks.start_soon(wait_for_slow)
        await until(lambda: scripted.calls)
        scripted.sessions.clear()
        assert (await orc.eval(Lead, "S.pay()")).unwrap() == "ok"
        release.set()
    assert (names(scripted.calls), scripted.sessions) == (["slow", "pay"], set())


async def test_while_a_server_is_down_its_calls_fail_and_its_agents_go_on(scripted):
    scripted.add("pay")
    Lead = scripted.agent(code("S.pay()"), code("S.pay()"), "The shop is closed.")
    async with Orchestrator() as orc:
        await orc.eval(Lead, "S.pay()")
        scripted.is_down = True
        assert (await orc.execute(Lead, "go")).unwrap() == "The shop is closed."
        assert "cannot connect to the tool server S" in Lead.model.requests[2].last
        scripted.is_down = False
        assert (await orc.eval(Lead, "S.pay()")).unwrap() == "ok"


async def test_a_new_session_brings_the_servers_current_tools(scripted):
    scripted.add("old")
    async with Orchestrator() as orc:
        chat = await orc.start(scripted.agent())
        await chat.eval("S.old()")
        scripted.tools.clear()
        scripted.add("new")
        scripted.sessions.clear()
        assert "stopped offering S.old" in (await chat.eval("S.old()")).reason.message
        assert (await chat.eval("S.new()")).unwrap() == "ok"


async def test_a_deadline_ends_a_call_and_leaves_the_session_for_others(scripted, release):
    scripted.add("pay")
    Lead = scripted.agent()
    async with Orchestrator() as orc:
        assert (await orc.eval(Lead, "S.slow()", sandbox_timeout=0.3)).reason.error == "timeout"
        assert (await orc.eval(Lead, "S.pay()")).unwrap() == "ok"
    assert scripted.initializations == 1


@pytest.mark.parametrize("tool_docs", ["full", "on_demand"])
async def test_the_model_is_shown_the_servers_instructions(scripted, tool_docs):
    scripted.add("pay")
    scripted.instructions = "Amounts are in cents.\n\nNever pay twice."
    async with Orchestrator() as orc:
        prompt = await scripted.prompt(orc, tool_docs=tool_docs)
    assert "\nS\n    Amounts are in cents.\n\n    Never pay twice.\nS.pay" in prompt
