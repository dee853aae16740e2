"""Seeded random trees, budgets and cancellations, checked by the requests that models receive."""

import random

import anyio
import pytest

from orchestrator import Agent, Budget, Config, Orchestrator, RateLimit
from orchestrator.testing import ScriptedModel, code
from tests.agents import Shout
from tests.processes import both_backends, no_guests

TOKENS = 100
RUNNING = RateLimit(max_running_agents=12)
WAYS = (
    "AgentTool.call(Sub, name())",
    "AgentTool.parallel{{Sub, name()}, {Sub, name()}, {Sub, name()}}",
    "AgentTool.gather{{Sub, name()}, {Sub, name()}}",
    "AgentTool.pipeline{{Sub, name()}, {Sub, name}}",
    "AgentTool.parallel({{Sub, name()}, {Sub, name()}}, 0.02)",
    "r = AgentTool.start_link(Sub, name())\n"
    "if r.ok then AgentTool.cast(r.value, name()); AgentTool.call(r.value, name()) end",
    "AgentTool.start_link(Sub, name())",
)


class World:
    """A random tree of agents, with the model that they share and a record of its requests.

    Each turn's task is its path in the tree, such as r.2.1, so a request shows which agent sent it.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.budgets = [self._budget() for _ in range(3)]
        self.cancel_at = self.random.choice([None, self.random.randrange(1, 25)])
        self.scope = anyio.CancelScope()
        self.asked, self.billed, self.violations = [], [], []
        self.in_flight = self.cut_off = 0
        model = ScriptedModel(self.reply, repeat=True, tokens=(TOKENS, 0))
        self.root = None
        for budget in [None, *reversed(self.budgets)]:
            config = Config(
                model=model,
                sandbox_timeout=self.random.choice([0.05, 20, 20]),
                binding_scope=self.random.choice(["turn", "conversation"]),
            )
            members = {"budget": budget, "config": config, "agents": [self.root] if budget else []}
            self.root = type("Sub", (Agent,), members | {"__doc__": "Random."})

    def _budget(self):
        limits = {
            "max_calls": self.random.randrange(1, 6),
            "max_tokens": self.random.randrange(1, 15) * TOKENS,
            "timeout": 0.05,
            "max_duration": 0.1,
        }
        return Budget(
            **{name: limit for name, limit in limits.items() if self.random.random() < 0.4}
        )

    async def reply(self, request):
        path = tuple(request.task.rpartition("\n")[2].split("."))
        self.asked.append(path)
        self._judge(path)
        if len(self.asked) == self.cancel_at:
            self.scope.cancel()
        self.in_flight += 1
        try:
            await anyio.sleep(self.random.choice([0, 0.001, 0.01]))
        except anyio.get_cancelled_exc_class():
            self.cut_off += 1
            raise
        finally:
            self.in_flight -= 1
        if self.random.random() < 0.05:
            return ConnectionError("down")
        self.billed.append(path)
        if len(path) > 3 or self.asked.count(path) > 1:
            return "done"
        name = f"n = 0; function name() n = n + 1; return '{request.task}.' .. n end"
        return code("\n".join([name, *self.random.choices(WAYS, k=2)]))

    def _judge(self, path):
        """Record a violation if this request began after a budget above it was spent.

        Only the requests that were already in flight may take a budget past its limit.
        """
        for depth, budget in enumerate(self.budgets[: len(path) - 1], start=1):
            owner = path[:depth]
            spent = TOKENS * sum(p[:depth] == owner and len(p) > depth for p in self.billed)
            calls = {p[depth] for p in self.asked if p[:depth] == owner and len(p) > depth}
            if spent >= (budget.max_tokens or spent + 1) or len(calls) > (budget.max_calls or 99):
                self.violations.append((path, budget, spent, calls))


@both_backends
@pytest.mark.parametrize("seed", range(25))
async def test_limits_hold_and_nothing_is_left(seed):
    world, roots = World(seed), []
    async with Orchestrator(on_event=lambda event: roots or roots.append(event.node)) as orc:
        tasks_before = len(anyio.get_running_tasks())
        with world.scope:
            await orc.execute(world.root, "r", rate_limit=RUNNING)
        requests = len(world.asked)
        assert world.in_flight == 0
        await no_guests()
        await anyio.wait_all_tasks_blocked()
        assert (len(anyio.get_running_tasks()), len(world.asked)) == (tasks_before, requests)
        # All twelve places under the rate limit are free again, and there is no thirteenth.
        chats = [await orc.start(Shout, rate_limit=RUNNING) for _ in range(12)]
        assert all(chats) and not await orc.execute(Shout, "a", rate_limit=RUNNING)
    assert world.violations == []
    nodes = list(roots[0].walk())
    assert all(node.status != "running" for node in nodes)
    exact = [n.usage for n in nodes if n.kind == "model" and not n.usage.estimated]
    assert sum(usage.tokens for usage in exact) == TOKENS * len(world.billed)
    assert roots[0].usage.requests == len(world.billed) + world.cut_off
