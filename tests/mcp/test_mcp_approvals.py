"""Approvals and the other marks, on a server's tools and on an agent that is served."""

from functools import partial

import anyio
import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

from orchestrator import (
    Agent,
    ConfigError,
    HumanTool,
    Orchestrator,
    delegation,
    idempotent,
    needs_approval,
    sequential,
)
from orchestrator._mcp.repl import Repl
from orchestrator.mcp import MCPTools
from tests.agents import REPLACED, agent
from tests.store.helpers import child


def bank(calls):
    server = MCPServer("bank", log_level="CRITICAL")

    @server.tool()
    def balance() -> int:
        calls.append("balance")
        return 9

    @server.tool(name="wire-money")
    def wire(to: str, amount: int) -> str:
        calls.append((to, amount))
        return "sent"

    return MCPTools("Bank", server)


async def test_only_the_named_tools_pause_and_get_the_arguments_that_were_shown(language, tmp_path):
    calls, store = [], f"sqlite:///{tmp_path}/agents.db"
    lead = agent(tools=[needs_approval(bank(calls), only=["wire_money"])], language=language)
    async with Orchestrator(store=store) as orc:
        [request] = (await orc.eval(lead, "Bank.wire_money('Ada', Bank.balance())")).pending
    assert (request.tool, request.arguments) == ("Bank.wire_money", {"to": "Ada", "amount": 9})
    assert calls == ["balance"]
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, request.conversation)
        assert (await chat.approve(request.id)).value == "sent"
        [request] = (await chat.eval("Bank.wire_money('Eve', 1)")).pending
        assert "no" in (await chat.deny(request.id, "no")).reason.message
    assert calls == ["balance", ("Ada", 9)]


async def test_a_condition_sees_a_servers_arguments_by_name(orc):
    lead = agent(tools=[needs_approval(bank([]), when=lambda a: a.get("amount", 0) > 5)])
    assert (await orc.eval(lead, "Bank.wire_money('Ada', 5)")).value == "sent"
    assert (await orc.eval(lead, "Bank.wire_money('Ada', 6)")).pending


async def test_a_name_that_the_server_does_not_have_is_refused(orc):
    with pytest.raises(ConfigError, match="Did you mean 'wire_money'"):
        await orc.eval(agent(tools=[needs_approval(bank([]), only=["wire-money"])]), "1")


@pytest.mark.parametrize(("mark", "most"), [(sequential, 1), (lambda tools: tools, 2)])
async def test_the_calls_to_a_sequential_server_do_not_overlap(mark, most):
    server, running, counts = MCPServer("desk", log_level="CRITICAL"), [], []
    overlapped = anyio.Event()

    async def work() -> None:
        running.append(1)
        counts.append(len(running))
        if len(running) == 2:
            overlapped.set()
        with anyio.move_on_after(0.2 if most == 1 else 20):
            await overlapped.wait()
        running.pop()

    for name in ("read", "write"):
        server.add_tool(work, name=name)
    script = "parallel_map(function(f) return f() end, {Desk.read, Desk.write})"
    async with Orchestrator() as orc:
        assert (await orc.eval(agent(tools=[mark(MCPTools("Desk", server))]), script)).ok
    assert (len(counts), max(counts)) == (2, most)


HINTS = {
    "repeatable": ToolAnnotations(idempotent_hint=True),
    "reading": ToolAnnotations(read_only_hint=True),
    "denying": ToolAnnotations(idempotent_hint=False, read_only_hint=False),
    "silent": None,
}


def hinting(work):
    server = MCPServer("hints", log_level="CRITICAL")

    def tool_for(name):
        async def tool() -> str:
            return await work(name)

        return tool

    for name, hints in HINTS.items():
        server.add_tool(tool_for(name), name=name, annotations=hints)
    return agent(tools=[MCPTools("Tools", server), idempotent(MCPTools("Marked", server))])


async def call_them_all(pipe, store):
    async def hang(name):
        pipe.send(name)
        await anyio.sleep_forever()

    tools = ", ".join([*(f"Tools.{name}" for name in HINTS), "Marked.silent"])
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(hinting(hang))
        pipe.send(chat.id)
        await chat.eval(f"parallel_map(function(f) return (select(2, pcall(f))) end, {{{tools}}})")


async def test_after_a_crash_only_the_tools_that_say_so_run_again(tmp_path):
    store, again = f"sqlite:///{tmp_path}/agents.db", []
    with child(call_them_all, store) as process:
        id, *_ = [process.pipe.recv() for _ in range(1 + len(HINTS) + 1)]

    async def answer(name):
        again.append(name)
        return name

    async with Orchestrator(store=store) as orc:
        results = (await (await orc.resume(hinting(answer), id)).continue_turn()).value
    assert results[:2] + results[4:] == ["repeatable", "reading", "silent"]
    assert all("may or may not have had effect" in error for error in results[2:4])
    assert sorted(again) == ["reading", "repeatable", "silent"]


def served(calls):
    def wire(amount: int):
        calls.append(amount)
        return "sent"

    class Treasurer(Agent):
        """Moves money."""

        tools = [
            needs_approval(wire, when=lambda arguments: arguments["amount"] > 5),
            needs_approval(bank(calls)),
            HumanTool(),
        ]

        @needs_approval
        @delegation
        def pay(self, amount: int):
            """Pay."""
            calls.append(amount)

    Treasurer.agents = [Treasurer]
    return Treasurer


@pytest.fixture
async def client():
    calls = []
    async with (
        Orchestrator() as orc,
        Client(await Repl(orc, served(calls), None).server()) as client,
    ):
        yield partial(run, client), calls


async def run(client, code):
    result = await client.call_tool("repl", {"code": code})
    return result.is_error, result.content[0].text


@pytest.mark.parametrize(
    ("code", "tool"),
    [
        ("wire(6)", "wire"),
        ("pcall(wire, '6')", "wire"),
        ("parallel_map(wire, {6, 7})", "wire"),
        ("Bank.wire_money('Ada', 1)", "Bank.wire_money"),
    ],
)
async def test_a_client_is_told_that_nobody_can_approve_and_its_session_goes_on(client, code, tool):
    repl, calls = client
    await repl("n = 1")
    for _ in range(2):  # sending it again is not a yes
        failed, text = await repl(f"n = 2; wire(1); {code}")
        assert failed and f"(needs_approval): A person must approve the call to {tool}, and" in text
    assert (await repl("return n"), calls) == ((False, f"{REPLACED}\nValue: 1"), [1, 1])


@pytest.mark.parametrize(
    "code",
    ["Treasurer.pay(9)", "pay(9)", "AgentTool.call(Treasurer, 9)", "HumanTool.ask('May I?')"],
)
async def test_a_client_reaches_no_contract_and_no_person(client, code):
    repl, calls = client
    failed, text = await repl(code)
    assert (failed, "is not defined" in text, calls) == (True, True, [])
