"""Inputs and files cross a queue in both directions."""

import pytest

from orchestrator import ConfigError, Mount, delegate_to
from tests.agents import agent
from tests.temporal.team import Puppet

SAVE = "local f = io.open('out', 'w') f:write(io.open('in'):read('a'), #text) f:close() finish(1)"


async def test_a_submitted_run_takes_inputs_past_the_limit_on_a_value_and_gives_files(orc):
    inputs, files = {"text": "x" * 40_000_000}, {"in": b"size "}
    submitted = await orc.submit(Puppet, SAVE, queue="east", inputs=inputs, files=files)
    assert (await submitted.result()).files == {"out": b"size 40000000"}


async def test_a_snippet_hands_them_to_a_queued_agent(orc):
    lead = agent(agents=[delegate_to(Puppet, queue="east")])
    script = """
        local id = AgentTool.start_link(Puppet, nil, {text = "ab"}, {["in"] = "kept "}).value
        return {
          AgentTool.call(Puppet, save, {text = "a"}, {["in"] = "once "}).files,
          AgentTool.call(id, save).files, AgentTool.call(id, save, {text = "abc"}).files,
        }"""
    outcome = await orc.eval(lead, script, inputs={"save": SAVE})
    assert outcome.unwrap() == [{"out": "once 1"}, {"out": "kept 2"}, {"out": "kept 3"}]


async def test_removed_files_are_named_across_a_queue(orc):
    submitted = await orc.submit(Puppet, "os.remove('a') finish(1)", queue="east", files={"a": b""})
    assert (await submitted.result()).removed == ["a"]


async def test_a_mount_cannot_cross_a_queue(orc, tmp_path):
    files = {"lake": Mount(tmp_path)}
    with pytest.raises(ConfigError, match="the mount 'lake' is a folder of this machine"):
        await orc.submit(Puppet, "finish(1)", queue="east", files=files)
    lead = agent(agents=[delegate_to(Puppet, queue="east")])
    outcome = await orc.eval(lead, "AgentTool.call(Puppet, 'finish(1)', {}, {'lake'})", files=files)
    assert "cannot cross a queue" in outcome.reason.message
