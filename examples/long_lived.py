"""A script starts a long-lived sub-agent, which remembers the messages that it is sent."""

import anyio

from orchestrator import Agent, Orchestrator


class Notebook(Agent):
    """Keeps the notes that it is sent, and answers with all of them."""

    def __init__(self):
        self.notes = []

    async def handle(self, task: str):
        self.notes.append(task)
        return self.notes


class Lead(Agent):
    """You keep notes."""

    agents = [Notebook]


SCRIPT = """
local id = AgentTool.start_link(Notebook):unwrap()
AgentTool.cast(id, "buy bolts")
AgentTool.cast(id, "buy nuts")
local notes = AgentTool.call(id, "build the shelf"):unwrap()
AgentTool.stop(id)
return notes
"""


async def main():
    async with Orchestrator() as orc:
        print((await orc.eval(Lead, SCRIPT)).unwrap())


anyio.run(main)
