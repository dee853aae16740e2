"""A worker serves the agents that its file makes with `Agent.define`."""

import pytest

from orchestrator import Agent, ConfigError, Orchestrator, delegate_to
from tests.agents import agent
from tests.temporal.fleet import workers_on

FILE = """
from orchestrator import Agent, Context
from orchestrator.testing import ScriptedModel

class Base(Agent):
    def instructions(self, context: Context):
        return f"Serve {context['user']}."

config = {"model": ScriptedModel(lambda request: request.instructions), "language": None}
for name in ("Sales", "Support"):
    globals()[name] = Base.define(name, f"You are {name}.", config=config)
one, other = Agent.define("Twin", "One."), Agent.define("Twin", "Other.")
"""


async def test_a_worker_runs_its_own_definition_or_says_that_it_has_none(temporal, tmp_path):
    (file := tmp_path / "rows.py").write_text(FILE)
    store = f"sqlite:///{tmp_path}/agents.db"

    async def call(name):
        lead = agent(agents=[delegate_to(Agent.define(name, "A stand-in."), queue="rows")])
        script = f"AgentTool.call({name}, 'go'):unwrap()"
        return (await orc.eval(lead, script, context={"user": "Ada"})).unwrap()

    with workers_on(temporal, store, "rows", file=file):
        async with Orchestrator(temporal=temporal, store=store) as orc:
            assert await call("Support") == "You are Support.\n\nServe Ada."
            with pytest.raises(ConfigError, match=r"Billing is not served.*top level"):
                await call("Billing")
            with pytest.raises(ConfigError, match="2 agents that are named Twin"):
                await call("Twin")
