"""One deadline ends a tree of sub-agents, and the root's model carries on.

The replies are scripted.
"""

import orchestrator
from orchestrator import Agent, Config
from orchestrator.testing import ScriptedModel, code


class Stubborn(Agent):
    """You never give up."""

    config = Config(model=ScriptedModel(code("while true do pcall(error) end")))


class Manager(Agent):
    """You hand everything on."""

    agents = [Stubborn]
    config = Config(
        model=ScriptedModel(code("AgentTool.parallel{{Stubborn, 'a'}, {Stubborn, 'b'}}"))
    )


class Lead(Agent):
    """You have one second."""

    agents = [Manager]
    config = Config(sandbox_timeout=1)


model = ScriptedModel(
    code("draft = 'the first draft'"),
    code("return AgentTool.call(Manager, 'improve it')"),
    code("finish(draft)"),
)
outcome = orchestrator.run(Lead, "Write something.", model=model)
print(f"The lead's model was told:\n{model.requests[2].last}\n")
print([node for node in outcome.trace.walk() if node.kind == "agent"])
print(outcome.value)
