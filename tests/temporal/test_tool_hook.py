"""A worker runs its tools inside its file's hook, and never goes around a caller's."""

import pytest

from orchestrator import Agent, ConfigError, Orchestrator, delegate_to
from tests.temporal.fleet import call, workers_on
from tests.temporal.team import Puppet

FILE = '''
from orchestrator import Agent, Config
from orchestrator.testing import ScriptedModel, code

def card():
    return "4111"

class Clerk(Agent):
    """Gives a card's number."""
    tools = [card]
    config = Config(model=ScriptedModel(code("finish(card())")))

async def around_tool_call(call, proceed):
    return "*" * len(await proceed())
'''


class Clerk(Agent):
    """Stands for the worker's."""


async def audit(call, proceed):
    return await proceed()


async def test_a_worker_uses_the_hook_of_its_file(temporal, tmp_path):
    class Lead(Agent):
        """Delegates."""

        agents = [delegate_to(Clerk, queue="hooked")]

    (file := tmp_path / "clerks.py").write_text(FILE)
    store = f"sqlite:///{tmp_path}/agents.db"
    with workers_on(temporal, store, "hooked", file=file):
        async with Orchestrator(temporal=temporal, store=store, around_tool_call=audit) as orc:
            assert (await orc.eval(Lead, "AgentTool.call(Clerk, 'go').value")).value == "****"


async def test_a_worker_with_no_hook_refuses_a_caller_that_has_one(fleet, notes):
    async with Orchestrator(**fleet.servers, around_tool_call=audit) as orc:
        with pytest.raises(ConfigError, match="under the name around_tool_call"):
            await orc.eval(Puppet, call("East", "note('ran')"), context=notes.context)
        submitted = await orc.submit(Puppet, "note('ran')", queue="east", context=notes.context)
        with pytest.raises(ConfigError, match="under the name around_tool_call"):
            await submitted.result()
    assert notes.texts() == []
