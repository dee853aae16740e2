"""One deadline, or one cancellation, ends everything below it."""

import asyncio
import threading

import anyio
import pytest

import orchestrator
from orchestrator import Agent, Config, Orchestrator
from orchestrator.testing import code
from tests.agents import Held, Shout, agent
from tests.processes import LONG_C_CALL, SPIN, alive, both_backends, guests, no_guests, until


class Tree:
    """A tree of agents that never finishes, in which the root calls two Middles.

    Each Middle has four leaves that are stuck in different ways, and a fifth that is long-lived and
    would go on calling its model and a tool for ever.
    """

    def __init__(self, language, pick):
        self.stuck, self.released, self.ticks = 0, 0, 0
        self.all_stuck = anyio.Event()
        self.processes = []
        leaves = [
            agent("Spinner", code("arrive()\n" + SPIN[language]), tools=[self.arrive]),
            agent("Cruncher", code("arrive()\n" + LONG_C_CALL[language]), tools=[self.arrive]),
            agent("Thinker", self.hang),
            agent("Waiter", code("hang(0)"), tools=[self.hang]),
        ]
        self.Busy = agent(
            "Busy", code("tick()"), repeat=True, tools=[self.tick], max_iterations=None
        )
        pairs = ", ".join(pick("{%s, 'go'}", "(%s, 'go')") % leaf.__name__ for leaf in leaves)
        fan_out = pick("AgentTool.parallel{%s}", "AgentTool.parallel([%s])")
        script = "AgentTool.start_link(Busy, 'go')\n" + fan_out % pairs
        self.Middle = agent("Middle", code(script), "never", agents=[*leaves, self.Busy])
        self.script = fan_out % ", ".join([pick("{Middle, 'go'}", "(Middle, 'go')")] * 2)
        self._models = [member.model for member in (*leaves, self.Busy, self.Middle)]

    async def arrive(self):
        self.stuck += 1
        if self.stuck == 8:
            self.processes = guests()
            self.all_stuck.set()

    async def hang(self, _):
        await self.arrive()
        try:
            await anyio.sleep_forever()
        finally:
            self.released += 1

    async def tick(self):
        self.ticks += 1
        await anyio.sleep(0.01)

    def activity(self):
        return self.ticks, [len(model.requests) for model in self._models]

    async def assert_gone(self, tasks_before):
        assert len(self.processes) >= 9 and self.released == 4
        activity = self.activity()
        await until(lambda: not any(map(alive, self.processes)))
        await anyio.wait_all_tasks_blocked()
        assert len(anyio.get_running_tasks()) == tasks_before
        assert self.activity() == activity
        assert len(self.Middle.model.requests) == 2


async def warm(orc):
    """Start the fork server, so that a short deadline is not spent on that."""
    await orc.eval(agent(), "1")
    await no_guests()


@both_backends
async def test_sandbox_timeout_kills_three_levels_and_the_root_carries_on(orc, language, pick):
    await warm(orc)
    tree, tasks_before = Tree(language, pick), None

    async def set_off(request):
        nonlocal tasks_before
        tasks_before = len(anyio.get_running_tasks())
        return code("kept = 0\nAgentTool.call(Shout, 'early')\n" + tree.script)

    async def carry_on(request):
        await tree.assert_gone(tasks_before)
        return code("helper(); finish(kept)")

    Lead = agent(
        "Lead",
        code(pick("kept = 42; function helper() end", "kept = 42\ndef helper(): pass")),
        set_off,
        carry_on,
        agents=[tree.Middle, Shout],
        sandbox_timeout=1.5,
    )
    assert (await orc.execute(Lead, "go")).unwrap() == 42
    told = Lead.model.requests[2].last
    assert told.startswith("Error (timeout): the snippet ran past its timeout of 1.5 s")
    assert "Finished first:\n- Shout early -> EARLY\nStopped unfinished:\n- Middle go" in told
    assert "`last_calls()`" in told and "Lost" not in told


@both_backends
async def test_a_cancel_by_the_host_kills_three_levels_and_the_chat_carries_on(orc, language, pick):
    await warm(orc)
    tree = Tree(language, pick)
    replies = code("kept = 42"), code(tree.script), code("finish(kept)")
    chat = await orc.start(
        agent("Lead", *replies, agents=[tree.Middle]), binding_scope="conversation"
    )
    tasks_before = len(anyio.get_running_tasks())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(chat.call, "go")
        await tree.all_stuck.wait()
        tasks.cancel_scope.cancel()
    await tree.assert_gone(tasks_before)
    assert (await chat.call("again")).value == 42


async def test_asyncios_own_cancellation_kills_the_tree_too(orc, language, pick):
    await warm(orc)
    tree, tasks_before = Tree(language, pick), len(anyio.get_running_tasks())
    task = asyncio.create_task(orc.eval(agent(agents=[tree.Middle]), tree.script))
    await tree.all_stuck.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await tree.assert_gone(tasks_before)


async def test_cancelling_a_wait_on_the_background_loop_kills_the_work_there(language):
    await no_guests()
    started = threading.Event()

    def arrive():
        started.set()

    orc = Orchestrator(Config(language=language))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(orc.eval, agent(tools=[arrive]), "arrive()\n" + SPIN[language])
        await until(started.is_set)
        [process] = guests()
        tasks.cancel_scope.cancel()
    assert not alive(process)
    orc.close()


async def test_a_timeout_stops_the_long_lived_agents_that_the_snippet_started(orc, language):
    held, ids = Held(), []
    Lead = agent(agents=[held], tools=[ids.append], binding_scope="conversation")
    chat = await orc.start(Lead, sandbox_timeout=0.3)
    await chat.eval("append(AgentTool.start_link(Held, 'wait').value)\n" + SPIN[language])
    assert held.cancelled == ["wait"]
    assert not await chat.eval("AgentTool.call(id, 'a')", inputs={"id": ids[0]})


async def test_on_an_older_agent_only_this_snippets_turns_are_cancelled(orc):
    held = Held()
    chat = await orc.start(agent(agents=[held]), binding_scope="conversation", sandbox_timeout=0.3)
    await chat.eval("id = AgentTool.start_link(Held, 'wait, from earlier').value")
    late = await chat.eval("AgentTool.cast(id, 'cast')\nAgentTool.call(id, 'call')")
    assert (late.reason.error, held.cancelled) == ("timeout", [])
    await held.release()
    assert (await chat.eval("AgentTool.call(id, 'after').value")).value == "after"
    assert held.finished == ["wait, from earlier", "after"]


async def test_an_older_agents_history_stays_valid_and_what_it_started_meanwhile_ends(orc):
    held = Held()
    stuck = code("AgentTool.start_link(Held, 'wait 1')\nAgentTool.call(Held, 'wait 2')")
    Old = agent("Old", [stuck, code("1")], "fine", agents=[held], binding_scope="conversation")
    chat = await orc.start(agent(agents=[Old]), binding_scope="conversation", sandbox_timeout=0.5)
    await chat.eval("id = AgentTool.start_link(Old).value")
    assert (await chat.eval("AgentTool.call(id, 'one')")).reason.error == "timeout"
    assert sorted(held.cancelled) == ["wait 1", "wait 2"]
    assert (await chat.eval("AgentTool.call(id, 'two').value")).value == "fine"
    _, asked, answered = Old.model.requests[-1].messages
    assert [p.tool_call_id for p in asked.parts] == [p.tool_call_id for p in answered.parts[:2]]


async def test_waiting_parents_cannot_starve_children_of_processes_or_threads(orc, pick):
    """Sixty parents each hold a process while their children all need a process and a thread."""
    everyone = threading.Barrier(60)

    def meet():
        return everyone.wait(30) >= 0

    Leaf = agent("Leaf", code("finish(meet())"), tools=[meet])
    Parent = agent("Parent", code("finish(AgentTool.call(Leaf, 'go').value)"), agents=[Leaf])
    assert (await orc.parallel([(Parent, "go")] * 60)).value == [True] * 60


def test_sync_handlers_that_block_on_other_agents_cannot_starve_them():
    everyone = threading.Barrier(60)

    class Inner(Agent):
        """Needs a thread while sixty are held."""

        def handle(self, task):
            return everyone.wait(30) >= 0

    class Outer(Agent):
        """Holds a thread while it waits."""

        def handle(self, task):
            return orchestrator.run(Inner).value

    script = "t = {}; for i = 1, 60 do t[i] = {Outer} end; finish(AgentTool.parallel(t).value)"
    outcome = orchestrator.run(agent("Lead", code(script), agents=[Outer]), "go", max_sub_agents=60)
    assert outcome.value == [True] * 60
