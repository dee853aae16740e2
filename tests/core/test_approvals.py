"""A call that needs approval pauses its tree, which goes on without repeating anything."""

import time
import uuid
from functools import partial

import anyio
import pytest
from pydantic import Field

from orchestrator import (
    Agent,
    Budget,
    Config,
    ConfigError,
    Context,
    HumanTool,
    Orchestrator,
    OrchestratorError,
    delegate_to,
    delegation,
    needs_approval,
)
from orchestrator.testing import code, tool_call
from sandbox import Sandbox
from tests.agents import Echo, Memory, agent


class Bank:
    def __init__(self):
        self.calls = []
        self.tools = [self.lookup, needs_approval(self.wire)]

    def lookup(self, name: str):
        self.calls.append(f"lookup {name}")
        return f"account of {name}"

    def wire(self, to: str, amount: int = 5):
        self.calls.append(f"wire {amount} to {to}")
        return f"sent {amount}"


class Desk:
    """Holds a chat. With a store, each reply to it comes from a new orchestrator."""

    def __init__(self, language, store):
        self._new = partial(Orchestrator, Config(language=language), store=store)
        self._is_stored = store is not None
        self.orc = self._new()

    async def start(self, lead, **options):
        self._lead, self.chat = lead, await self.orc.start(lead, **options)
        return self.chat

    async def later(self):
        if self._is_stored:
            await anyio.to_thread.run_sync(self.orc.close)
            self.orc = self._new()
            self.chat = await self.orc.resume(self._lead, self.chat.id)
        return self.chat

    async def ask(self, lead, **options):
        return await (await self.start(lead, **options)).call("go")

    async def approve(self, index=0):
        chat = await self.later()
        return await chat.approve(chat.pending[index].id)


@pytest.fixture(params=["in memory", "stored"])
def desk(request, language, tmp_path):
    desk = Desk(language, f"sqlite:///{tmp_path}/a.db" if request.param == "stored" else None)
    yield desk
    desk.orc.close()


@pytest.fixture
def bank():
    return Bank()


def paying(bank, name="Clerk", to="'Ada'", **settings):
    return agent(name, code(f"finish(wire(lookup({to})))"), tools=bank.tools, **settings)


def delegating(name, sub_agent, **settings):
    script = f"finish(AgentTool.call({sub_agent.__name__}, 'pay').value)"
    return agent(name, code(script), agents=[sub_agent], **settings)


async def test_a_call_three_levels_down_pauses_and_then_runs_once(desk, bank):
    clerk = paying(bank)
    lead = delegating("Lead", middle := delegating("Middle", clerk))
    paused = await desk.ask(lead)
    [request] = paused.pending
    assert (paused.reason.error, bank.calls) == ("awaiting_approval", ["lookup Ada"])
    assert (request.agent, request.tool) == ("Clerk", "wire")
    assert request.arguments == {"to": "account of Ada", "amount": 5}
    assert request.conversation == paused.conversation == desk.chat.id
    assert (await desk.later()).pending == [request]

    assert (await desk.approve()).value == "sent 5"
    assert bank.calls == ["lookup Ada", "wire 5 to account of Ada"]
    assert [len(each.model.requests) for each in (lead, middle, clerk)] == [1, 1, 1]
    assert (desk.chat.pending, desk.chat.usage.requests) == ([], 3)


async def test_a_denial_is_an_error_that_the_snippet_can_catch(desk, bank, pick):
    script = pick(
        "finish(select(2, pcall(wire, 'Ada')))",
        "try: wire('Ada')\nexcept PermissionError as error: finish(f'Denied: {error}')",
    )
    [request] = (await desk.ask(agent("Clerk", code(script), tools=bank.tools))).pending
    outcome = await (await desk.later()).deny(request.id, "not today")
    assert (outcome.value, bank.calls) == (
        "Denied: A person denied the call to wire: not today",
        [],
    )


async def test_a_request_can_be_answered_only_once(desk, bank):
    [request] = (await desk.ask(paying(bank))).pending
    results = []

    async def approve():
        try:
            results.append((await desk.chat.approve(request.id)).value)
        except OrchestratorError as error:
            results.append("is pending" in str(error))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(approve)
        tasks.start_soon(approve)
    await desk.later()
    await approve()
    assert (sorted(results, key=str), len(bank.calls)) == ([True, True, "sent 5"], 2)


async def test_each_call_needs_an_approval_of_its_own(desk, bank):
    clerk = agent(
        "Clerk", code("print(wire('Ada'))\nprint(wire('Ada'))"), "Paid.", tools=bank.tools
    )
    outcomes = [await desk.ask(clerk), await desk.approve(), await desk.approve()]
    assert [(len(each.pending), each.output) for each in outcomes] == [
        (1, ""),
        (1, "sent 5\n"),
        (0, "sent 5\n"),
    ]
    assert clerk.model.requests[1].last == "Output:\nsent 5\nsent 5\n"


async def test_other_calls_run_on_and_all_that_pause_are_listed(desk, bank, pick):
    script = pick(
        "finish(parallel_map(function(f) return f('Ada') end, {wire, lookup, wire}))",
        "finish(parallel_map(lambda f: f('Ada'), [wire, lookup, wire]))",
    )
    first, second = (await desk.ask(agent("Clerk", code(script), tools=bank.tools))).pending
    assert bank.calls == ["lookup Ada"]
    assert (await desk.approve(1)).pending == [first]
    assert (await desk.approve()).value == ["sent 5", "account of Ada", "sent 5"]
    assert (first.id != second.id, len(bank.calls)) == (True, 3)


async def test_the_finished_parts_of_a_gather_are_not_run_again(desk, bank, pick):
    clerk, reader = paying(bank), agent("Reader", "read")
    script = pick(
        "finish(AgentTool.parallel{{Reader, 1}, {Clerk, 2}, {Reader, 3}}.value)",
        "finish(AgentTool.parallel([(Reader, 1), (Clerk, 2), (Reader, 3)]).value)",
    )
    lead = agent("Lead", code(script), agents=[clerk, reader], budget=Budget(max_calls=3))
    await desk.ask(lead, max_tree_agents=3)
    assert (await desk.approve()).value == ["read", "sent 5", "read"]
    assert len(reader.model.requests) == 2


@pytest.mark.parametrize("limit", [{"budget": Budget(max_calls=1)}, {"max_tree_agents": 1}])
async def test_limits_remember_what_was_spent_before_the_pause(desk, bank, limit):
    script = "AgentTool.call(Echo, 1)\nwire('Ada')\nfinish(AgentTool.call(Echo, 2).ok)"
    await desk.ask(agent("Lead", code(script), agents=[Echo], tools=bank.tools, **limit))
    assert (await desk.approve()).value is False


async def test_time_chance_and_order_come_out_the_same(desk, bank, pick):
    script = pick(
        """
        local keys = {}
        for key in pairs{a = 1, bb = 2, ccc = 3, dddd = 4, e = 5} do keys[#keys + 1] = key end
        local to = table.concat(keys) .. math.random(1e9) .. os.time() .. os.clock()
        lookup(to) wire(to) finish(to)
        """,
        "import datetime, random, time, uuid\n"
        "to = str([{'a', 'bb', 'ccc', 'dddd'}, random.random(), uuid.uuid4(), time.time(),"
        " datetime.datetime.now()])\nlookup(to); wire(to); finish(to)",
    )
    [request] = (await desk.ask(agent("Clerk", code(script), tools=bank.tools))).pending
    to = (await desk.approve()).value
    assert (request.arguments["to"], bank.calls) == (to, [f"lookup {to}", f"wire 5 to {to}"])


async def test_functions_and_files_are_there_after_the_pause(desk, bank, pick):
    define = pick(
        "function log(x) local f = io.open('log', 'a') f:write(x) f:close() end log('a')",
        "def log(x):\n with open('log', 'a') as f: f.write(x)\nlog('a')",
    )
    replies = code(define), code("log('b')\nwire('Ada')\nlog('c')"), "Paid."
    await desk.ask(agent("Clerk", *replies, tools=bank.tools), files={"given": b"1"})
    assert (await desk.approve()).files == {"log": b"abc"}


async def test_a_default_from_a_factory_is_the_one_that_was_shown(desk):
    def order(item: str, context: Context, key: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        return [key.hex, context.call_id]

    clerk = agent("Clerk", code("finish(order('nut'))"), tools=[needs_approval(order)])
    [request] = (await desk.ask(clerk)).pending
    assert (await desk.approve()).value == [request.arguments["key"].replace("-", ""), request.id]


async def test_no_clock_runs_while_it_is_paused(desk, bank):
    script = "id = AgentTool.start_link(Memory).value\nAgentTool.call(Clerk, 1)\n"
    agents = [Memory, delegate_to(paying(bank), budget=Budget(timeout=1, max_duration=1))]
    settings = {"sandbox_timeout": 1, "sub_agent_idle_timeout": 1, "idle_timeout": 1}
    lead = agent("Lead", code(script + "finish(AgentTool.call(id, 7).value)"), agents=agents)
    await desk.ask(lead, budget=Budget(timeout=1), **settings)
    await anyio.sleep(1.2)
    assert ((await desk.approve()).value, len(bank.calls)) == ([7], 2)


async def test_no_timeout_runs_until_the_approved_call_has_begun(desk):
    delays, times_left = [], []

    def pay(context: Context):
        times_left.append(context.deadline - time.monotonic())
        return "paid"

    class Clerk(agent("Clerk", code("pay(); finish(pay())"), tools=[needs_approval(pay)])):
        async def instructions(self):  # it is as slow to resume as a long replay would make it
            await anyio.sleep(delays.pop() if delays else 0)

    agents = [delegate_to(Clerk, budget=Budget(timeout=1))]
    lead = agent("Lead", code("finish(AgentTool.call(Clerk, 1).value)"), agents=agents)
    await desk.ask(lead, sandbox_timeout=1)
    delays.append(1.1)
    assert len((await desk.approve()).pending) == 1
    assert (await desk.approve()).value == "paid"
    assert len(times_left) == 2 and all(0 < left <= 1 for left in times_left)


async def test_the_time_before_a_pause_still_counts(desk, bank):
    async def wait():
        await anyio.sleep(1.2)

    script = code("lookup('Ada')\nwait()\nwire('Ada')\nwait()")
    clerk = agent("Clerk", script, "Late.", tools=[*bank.tools, wait], sandbox_timeout=2)
    await desk.ask(clerk)
    await desk.approve()
    told = clerk.model.requests[1].last
    assert told.startswith("Error (timeout)") and "- lookup" in told and "- wire" in told


async def test_a_new_message_denies_what_is_pending(desk, bank, pick):
    script = code("x = 2\nlookup('Ada')\nwire('Ada')")
    clerk = agent(
        "Clerk", script, code("finish(x)"), tools=bank.tools, binding_scope="conversation"
    )
    await (await desk.start(clerk)).eval("x = 1")
    [request] = (await desk.chat.call("Pay.")).pending
    assert (await (await desk.later()).call("Never mind.")).value == 1
    report = clerk.model.requests[1].messages[-1].parts[0].content
    assert report.startswith("Error (denied)")
    assert '- wire {"to": "Ada", "amount": 5}\nFinished first:\n- lookup' in report
    with pytest.raises(OrchestratorError, match="is pending"):
        await (await desk.later()).approve(request.id)
    assert bank.calls == ["lookup Ada"]


async def test_messages_to_a_paused_long_lived_agent_keep_their_order(desk, bank, pick):
    clerk = agent("Clerk", code("finish(wire('Ada'))"), "second", tools=bank.tools)
    arguments = pick(
        "function(n) return AgentTool.call(id, n).value end, {1, 2}",
        "lambda n: AgentTool.call(id, n).value, [1, 2]",
    )
    script = f"id = AgentTool.start_link(Clerk).value\nfinish(parallel_map({arguments}))"
    assert len((await desk.ask(agent("Lead", code(script), agents=[clerk]))).pending) == 1
    assert (await desk.approve()).value == ["sent 5", "second"]


async def test_a_request_that_the_snippet_has_cancelled_is_withdrawn(desk, bank, pick):
    clerk = paying(bank)

    async def after_the_lookup():
        while not bank.calls:
            await anyio.sleep(0.01)
        await anyio.wait_all_tasks_blocked()
        return True

    script = pick(
        "parallel_find(function(f) return f() end,"
        " {function() AgentTool.call(Clerk, 1) end, after_the_lookup}) finish(wire('Bob'))",
        "parallel_find(lambda f: f(), [lambda: AgentTool.call(Clerk, 1), after_the_lookup])\n"
        "finish(wire('Bob'))",
    )
    lead = agent("Lead", code(script), agents=[clerk], tools=[*bank.tools, after_the_lookup])
    assert [request.agent for request in (await desk.ask(lead)).pending] == ["Lead"]
    await desk.approve()
    assert bank.calls == ["lookup Ada", "wire 5 to Bob"]


async def test_a_cast_cannot_pause_and_says_so(orc, bank):
    clerk = agent("Clerk", code("wire('Ada')"), lambda request: request.last, "", tools=bank.tools)
    script = "id = AgentTool.start_link(Clerk, 'pay').value\nAgentTool.call(id, 'and?')"
    await orc.eval(agent(agents=[clerk]), script)
    assert "nobody waits for a cast" in clerk.model.requests[1].last
    assert bank.calls == []


async def test_earlier_blocks_and_calls_of_a_reply_do_not_run_again(desk, bank, language):
    snippets = ["lookup('Ada')", "wire('Ada')", "lookup('Bob')"]
    blocks = "\n".join(f"```{language}\n{each}\n```" for each in snippets)
    for reply, protocol in ((blocks, "text"), ([*map(code, snippets)], "tools")):
        bank.calls.clear()
        clerk = agent("Clerk", reply, "Paid.", tools=bank.tools, protocol=protocol)
        await desk.ask(clerk)
        assert (await desk.approve()).value == "Paid."
        assert bank.calls == ["lookup Ada", "wire 5 to Ada", "lookup Bob"]
        told = " ".join(part.content for part in clerk.model.requests[1].messages[-1].parts)
        assert all(each in told for each in ("account of Ada", "sent 5", "account of Bob"))


class Treasurer(Agent):
    """Moves money."""

    def __init__(self):
        self.paid = []

    @needs_approval(when=lambda arguments: arguments["amount"] > 10)
    @delegation
    def pay(self, amount: int):
        """Pay."""
        return amount

    def handle(self, task):
        self.paid.append(task)
        return task


async def test_a_contract_that_a_model_calls_can_need_approval(desk):
    treasurer, calls = Treasurer(), [tool_call("Treasurer_pay", amount=n) for n in (1, 20, 30)]
    lead = agent("Lead", calls, "Paid.", agents=[treasurer])
    first, second = (await desk.ask(lead)).pending
    assert (first.tool, first.arguments, treasurer.paid) == ("Treasurer.pay", {"amount": 20}, [1])
    await desk.approve()
    assert (await (await desk.later()).deny(second.id, "too much")).value == "Paid."
    results = [part.content for part in lead.model.requests[1].messages[-1].parts]
    assert (results[:2], "too much" in results[2], treasurer.paid) == (["1", "20"], True, [1, 20])


async def test_a_whole_sub_agent_can_need_approval(desk):
    lead = agent(
        "Lead", code("finish(AgentTool.call(Echo, 'hi').value)"), agents=[needs_approval(Echo)]
    )
    assert (await desk.ask(lead)).pending[0].arguments == {"task": "hi"}
    assert (await desk.approve()).value == "hi"


async def test_a_question_pauses_until_it_is_answered(desk):
    lead = agent("Lead", code("finish(HumanTool.ask('Which?'))"), tools=[HumanTool()])
    [request] = (await desk.ask(lead)).pending
    assert (request.kind, request.arguments) == ("question", {"question": "Which?"})
    with pytest.raises(OrchestratorError, match="use answer"):
        await desk.chat.approve(request.id)
    assert (await (await desk.later()).answer(request.id, "Blue.")).value == "Blue."


async def test_execute_and_a_script_can_be_resumed(desk, bank):
    clerk = paying(bank)
    for paused in (await desk.orc.execute(clerk, "go"), await desk.orc.eval(clerk, "wire('Ada')")):
        chat = await desk.orc.resume(clerk, paused.conversation)
        assert (await chat.approve(paused.pending[0].id)).value == "sent 5"
    assert len(bank.calls) == 3


async def test_the_hosts_parallel_lists_every_pause(orc, bank):
    clerk = paying(bank)
    paused = await orc.parallel([(clerk, 1), (Echo, 2), (clerk, 3)])
    for request in paused.pending:
        await (await orc.resume(clerk, request.conversation)).approve(request.id)
    assert bank.calls.count("wire 5 to account of Ada") == 2


async def test_a_replay_that_differs_is_reported_and_the_call_is_made(language, bank, store):
    script = code("wire(lookup('Ada'))")
    async with Orchestrator(Config(language=language), store=store) as orc:
        paused = await orc.execute(agent("Clerk", script, tools=bank.tools), "go")
    async with Orchestrator(Config(language=language), store=store) as orc:
        changed = agent("Clerk", lambda request: request.last, tools=bank.tools[1:])
        chat = await orc.resume(changed, paused.conversation)
        told = (await chat.approve(paused.pending[0].id)).value
    assert (told.startswith("Error (crashed)"), "lookup" in told) == (True, True)
    assert bank.calls == ["lookup Ada", "wire 5 to account of Ada"]


@pytest.mark.parametrize(("verdict", "made"), [(True, 2), (False, 1), ("no", 1), (None, 1), (1, 1)])
async def test_on_approval_answers_in_place(language, bank, verdict, made):
    asked = []

    async def decide(request):
        asked.append(request.tool)
        return verdict

    async with Orchestrator(Config(language=language), on_approval=decide) as orc:
        outcome = await orc.eval(paying(bank), "wire(lookup('Ada'))")
    assert (outcome.ok, outcome.pending, asked, len(bank.calls)) == (made == 2, [], ["wire"], made)
    assert outcome.ok or "Denied: The host denied the call to wire" in outcome.reason.message


async def test_a_condition_sees_checked_arguments_and_fails_closed(orc, bank):
    lead = agent(tools=[needs_approval(bank.wire, when=lambda a: 100 / a["amount"] < 10)])
    assert (await orc.eval(lead, "wire('Ada')")).value == "sent 5"
    assert (await orc.eval(lead, "wire('Ada', '50')")).pending[0].arguments["amount"] == 50
    assert "ZeroDivisionError" in (await orc.eval(lead, "wire('Ada', 0)")).reason.message
    assert len(bank.calls) == 1


async def test_a_mark_holds_on_an_object_and_through_a_partial(orc, bank):
    lead = agent(tools=[needs_approval(bank, only=["wire"]), partial(bank.tools[1], amount=9)])
    assert (await orc.eval(lead, "Bank.lookup('Ada')")).ok
    for script in ("Bank.wire('Ada')", "wire('Ada')"):
        assert (await orc.eval(lead, script)).pending


async def test_a_mark_that_could_not_hold_is_refused(orc, bank):
    with pytest.raises(ConfigError, match="Did you mean 'wire'"):
        await orc.eval(agent(tools=[needs_approval(bank, only=["wrie"])]), "1")
    with pytest.raises(ConfigError, match="whole entry"):
        await orc.eval(agent(agents=[delegate_to(needs_approval(Echo))]), "1")
    with pytest.raises(ValueError, match="agent"):
        Sandbox(functions={"wire": needs_approval(bank.wire)})
