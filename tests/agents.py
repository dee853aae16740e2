"""Small agents that many tests share."""

import anyio

from orchestrator import Agent, Config
from orchestrator.testing import ScriptedModel

REPLACED = "The sandbox has a new process, so modules' settings are back to their defaults."
"""What a model is told when its guest has been replaced."""


def agent(name="Lead", /, *replies, agents=(), tools=(), returns=None, budget=None, **settings):
    """Make an agent class whose scripted model gives `replies` in order.

    The class's `model` attribute is that model, so a test can read the requests that it received.
    """
    script = {key: settings.pop(key) for key in ("repeat", "tokens") if key in settings}
    model = ScriptedModel(*replies, **script)
    members = {"__doc__": f"You are {name}.", "model": model, "returns": returns, "budget": budget}
    members |= {"agents": list(agents), "tools": list(tools)}
    return type(name, (Agent,), members | {"config": Config(model=model, **settings)})


class Shout(Agent):
    """Upper-cases text."""

    async def handle(self, task):
        return task.upper()


class Echo(Agent):
    """Gives its task back."""

    async def handle(self, task):
        return task


class Broken(Agent):
    """Always fails."""

    async def handle(self, task):
        raise RuntimeError(f"cannot do {task}")


class Memory(Agent):
    """Gives all the tasks that this conversation has had."""

    def __init__(self):
        self.seen = []

    async def handle(self, task):
        self.seen.append(task)
        return list(self.seen)


class Held(Agent):
    """Waits, on any task that starts with "wait", until it is released."""

    def __init__(self):
        self.started, self.finished, self.cancelled = [], [], []
        self._waiting, self._released = anyio.Event(), anyio.Event()

    async def handle(self, task):
        self.started.append(task)
        if task.startswith("wait"):
            self._waiting.set()
            try:
                await self._released.wait()
            except anyio.get_cancelled_exc_class():
                self.cancelled.append(task)
                raise
        self.finished.append(task)
        return task

    async def until_waiting(self):
        await self._waiting.wait()

    async def release(self):
        self._released.set()
