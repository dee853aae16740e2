"""A shortage, or a fault in a background task, ends one piece of work and no more."""

import asyncio
import subprocess
import sys
from contextlib import nullcontext

import pytest

from orchestrator import Orchestrator
from orchestrator._core.conversation.conversation import Conversation
from orchestrator.testing import code
from sandbox import Sandbox
from sandbox._wire import bounds
from sandbox.embedding import Runner
from tests.agents import Memory, agent
from tests.processes import until


def test_sub_agents_that_find_no_descriptors_are_cancelled_and_the_others_answer():
    program = """
import anyio, resource
from orchestrator import Orchestrator
from orchestrator.testing import code
from tests.agents import agent

async def main():
    refused = anyio.Event()
    async def hold(): await refused.wait()
    def hear(event):
        if event.node.status not in ("running", "ok"): refused.set()
    Sub = agent("Sub", code("hold() finish(1)"), tools=[hold], repeat=True)
    gather = "local t = {} for i = 1, 90 do t[i] = {Sub, 'x'} end return AgentTool.gather(t)"
    async with Orchestrator(on_event=hear) as orc:
        await orc.execute(agent("Warm", code("finish(1)")), "go")
        resource.setrlimit(resource.RLIMIT_NOFILE, (70, 70))
        pairs = (await orc.eval(agent(agents=[Sub]), gather, max_sub_agents=90)).unwrap()
        print(sorted({"ok" if value == 1 else value["error"] for _, value in pairs}))
        print((await orc.execute(Sub, "again")).value)

anyio.run(main)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output == "['ok', 'unavailable']\n1\n"


async def test_a_chat_that_got_no_process_takes_its_next_turn(orc, monkeypatch):
    chat = await orc.start(agent("Lead", code("finish(1)"), code("finish(2)")))
    with monkeypatch.context() as full:
        full.setattr(bounds, "PROCESSES", 0)
        reason = (await chat.call("first")).reason
    assert reason.error == "unavailable" and "was not run" in reason.message
    assert (await chat.call("second")).value == 2


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_a_failed_background_task_is_logged_and_the_loop_goes_on(error, caplog):
    async def fail():
        raise error

    async def start_it_and_wait():
        Runner.start_soon(fail)
        await until(lambda: caplog.records)

    Runner.block_on(start_it_and_wait)
    assert [record.exc_info[0] for record in caplog.records] == [error]
    with Sandbox() as box:
        assert box.run_sync("1 + 1").value == 2


def test_work_that_exits_ends_its_own_call_and_not_the_background_loop():
    async def leave():
        sys.exit(3)

    async def leave_in_another_task():
        await asyncio.create_task(leave())

    with Sandbox() as bystander:
        bystander.run_sync("function f() return 7 end")
        for work in (leave, leave_in_another_task):
            with pytest.raises(SystemExit, match="3"):
                Runner.block_on(work)
        assert bystander.run_sync("f()").value == 7


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
@pytest.mark.parametrize("entered", [True, False], ids=["async with", "background loop"])
async def test_a_chat_that_fails_to_close_leaves_the_others_alone(
    entered, error, monkeypatch, caplog
):
    async def fail(self):
        raise error

    orc = Orchestrator()
    async with orc if entered else nullcontext():
        broken, bystander = await orc.start(Memory), await orc.start(Memory)
        await bystander.call("before")
        with monkeypatch.context() as faulty:
            faulty.setattr(Conversation, "aclose", fail)
            await broken.stop()
        assert (await bystander.call("after")).value == ["before", "after"]
    orc.close()
    assert "a background task failed" in caplog.text
