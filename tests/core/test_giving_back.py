"""What is held for a message or a long-lived agent is given back when it ends."""

import gc
import weakref

import anyio

from orchestrator import Budget, Orchestrator, delegate_to
from tests.agents import Echo, Held, agent
from tests.processes import until
from tests.store.helpers import sql


async def test_a_snippet_does_not_keep_alive_the_agents_that_it_has_stopped(orc, pick):
    instances = weakref.WeakSet()

    class Brief(Echo):
        def __init__(self):
            instances.add(self)

    async def alive():
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        return len(instances)

    loop = pick("for i = 1, 20 do {} end", "for i in range(20): {}")
    script = loop.format("AgentTool.stop(AgentTool.start_link(Brief).value)")
    outcome = await orc.eval(agent(agents=[Brief], tools=[alive]), f"{script}\nfinish(alive())")
    assert outcome.value == 0


async def test_a_queued_message_that_max_duration_refuses_is_not_counted(orc):
    held = Held()
    Lead = agent(agents=[delegate_to(held, budget=Budget(max_calls=5, max_duration=0.5))])
    script = """
id = AgentTool.start_link(Held, 'wait').value
AgentTool.cast(id, 'second')
print(AgentTool.call(id, 'third').reason['limit'])
finish(AgentTool.budget(Held)['calls'])
"""
    outcome = await orc.eval(Lead, script)
    assert (outcome.output, held.started, outcome.value) == ("max_duration\n", ["wait"], 4)


async def test_a_message_that_is_cancelled_as_it_comes_first_is_not_counted_after_a_resume(store):
    held, second = Held(), anyio.CancelScope()

    def cancel_the_second(event):
        if event.node.ended:
            second.cancel()

    async with Orchestrator(store=store, on_event=cancel_the_second) as orc:
        chat = await orc.start(held, budget=Budget(max_calls=2))
        await chat.cast("wait")
        await held.until_waiting()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(release_once_it_is_queued, held, store)
            with second:
                await chat.call("second")
        await chat.stop()
        assert held.started == ["wait"]
        chat = await orc.resume(held, chat.id)
        assert [(await chat.call("more")).ok for _ in range(2)] == [True, False]


async def release_once_it_is_queued(held, store):
    await until(lambda: len(sql(store, "SELECT id FROM orchestrator_nodes")) == 2)
    await held.release()
