"""The results that a killed snippet had paid for are within reach of the next one."""

import anyio
import pytest

from orchestrator.testing import code
from tests.agents import Held, agent


def fetch(page: int, size: int = 5000):
    if page == 0:
        raise LookupError("no such page")
    return str(page % 10) * size


async def hang():
    await anyio.sleep_forever()


@pytest.mark.parametrize("binding_scope", ["iteration", "turn"])
async def test_after_a_timeout_the_calls_are_there_whole(orc, pick, binding_scope):
    script = pick(
        "pcall(fetch, 0) for page = 1, 30 do fetch{page = page} end hang()",
        "try: fetch(0)\nexcept LookupError: pass\nfor page in range(1, 31): fetch(page)\nhang()",
    )
    settings = {"tools": [fetch, hang], "sandbox_timeout": 1, "binding_scope": binding_scope}
    lead = agent("Lead", code(script), code("finish(last_calls())"), **settings)
    failed, *fetched = (await orc.execute(lead, "go")).value
    assert failed == {
        "name": "fetch",
        "arguments": {"page": 0},
        "error": "LookupError: no such page",
    }
    assert fetched == [
        {"name": "fetch", "arguments": {"page": page}, "result": fetch(page)}
        for page in range(1, 31)
    ]
    told = lead.model.requests[1].last
    assert ("`last_calls()`" in told, told.count("- fetch")) == (True, 5)


async def test_the_finished_parts_of_a_gather_that_timed_out_are_there(orc, pick):
    tasks = pick(
        "{{Held, 'a'}, {Held, 'wait'}, {Held, 'b'}}", "[(Held, 'a'), (Held, 'wait'), (Held, 'b')]"
    )
    script = f"AgentTool.call(Held, 'first')\nAgentTool.gather({tasks})"
    lead = agent(
        "Lead", code(script), code("finish(last_calls())"), agents=[Held()], sandbox_timeout=1
    )
    assert (await orc.execute(lead, "go")).value == [
        {
            "name": "AgentTool.call",
            "arguments": {"agent": "Held", "task": "first"},
            "result": "first",
        },
        {"name": "Held", "arguments": {"task": "a"}, "result": "a"},
        {"name": "Held", "arguments": {"task": "b"}, "result": "b"},
    ]
