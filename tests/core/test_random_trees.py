"""A state machine that calls, casts to, stops and cancels random trees of agents.

Budgets are checked by the requests that the model receives. To search for longer than CI does:

    TREE_EXAMPLES=2000 TREE_SEED=7 pytest --timeout=0 tests/core/test_random_trees.py
"""

import asyncio
import itertools
import math
import os
import random
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
import anyio.from_thread
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from orchestrator import Agent, Budget, Config, Orchestrator, OutcomeError, RateLimit
from orchestrator.testing import ScriptedModel, code
from tests.agents import Shout
from tests.processes import no_guests, until
from tests.store.helpers import sql

TOKENS = 100
SLOTS = 12
RUNNING = RateLimit(max_running_agents=SLOTS)
WAYS = (
    "AgentTool.call(Sub, name())",
    "AgentTool.parallel{{Sub, name()}, {Sub, name()}, {Sub, name()}}",
    "AgentTool.gather{{Sub, name()}, {Sub, name()}}",
    "AgentTool.pipeline{{Sub, name()}, {Sub, name}}",
    "AgentTool.parallel({{Sub, name()}, {Sub, name()}}, 0.02)",
    "r = AgentTool.start_link(Sub, name())\n"
    "if r.ok then AgentTool.cast(r.value, name()); AgentTool.call(r.value, name()) end",
    "r = AgentTool.start_link(Sub, name())\n"
    "if r.ok then AgentTool.cast(r.value, name()); AgentTool.stop(r.value) end",
    "AgentTool.start_link(Sub, name())",
    # In an agent that keeps its variables, these reach a sub-agent that an earlier turn started.
    "pcall(function() AgentTool.cast(r.value, name()) end)",
    "pcall(function() AgentTool.stop(r.value) end)",
)

budgets = st.fixed_dictionaries(
    {},
    optional={
        "max_calls": st.integers(1, 5),
        "max_tokens": st.integers(1, 14).map(lambda n: n * TOKENS),
        "timeout": st.just(0.05),
        "max_duration": st.just(0.1),
    },
).map(lambda limits: Budget(**limits))
configs = st.fixed_dictionaries(
    {
        "sandbox_timeout": st.sampled_from([20, 20, 0.05]),
        "binding_scope": st.sampled_from(["turn", "conversation"]),
    }
)
deadlines = st.sampled_from([math.inf, math.inf, 0, 0.005, 0.05])


class Tree:
    """Four levels of agents, with the model that they share and a record of its requests.

    Each turn's task is its path in the tree, such as 7.2.1, so a request shows which agent sent it.
    """

    def __init__(self, seed, budgets, configs):
        self.seed, self.budgets = seed, budgets
        self.asked, self.billed, self.violations = [], [], []
        self.in_flight = self.cut_off = 0
        model = ScriptedModel(self.reply, repeat=True, tokens=(TOKENS, 0))
        self.root = None
        for budget, config in zip([None, *reversed(budgets)], configs, strict=True):
            members = {"budget": budget, "config": Config(model=model, **config)}
            members |= {"agents": [self.root] if budget else [], "__doc__": "Random."}
            self.root = type("Sub", (Agent,), members)

    async def reply(self, request):
        task = request.task.rpartition("\n")[2]
        path = tuple(task.split("."))
        self.asked.append(path)
        self._judge(path)
        # A reply depends only on its place, and not on the order in which requests arrive.
        times = self.asked.count(path)
        choices = random.Random(f"{self.seed} {task} {times}")
        self.in_flight += 1
        try:
            await anyio.sleep(choices.choice([0, 0.001, 0.01]))
        except anyio.get_cancelled_exc_class():
            self.cut_off += 1
            raise
        finally:
            self.in_flight -= 1
        if choices.random() < 0.05:
            return ConnectionError("down")
        self.billed.append(path)
        if len(path) > 3 or times > 1:
            return "done"
        name = f"n = 0; function name() n = n + 1; return '{task}.' .. n end"
        return code("\n".join([name, *choices.choices(WAYS, k=2)]))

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


@dataclass
class Call:
    """A call that the host is making, in a task of its own."""

    scope: anyio.CancelScope
    done: anyio.Event = field(default_factory=anyio.Event)
    task: asyncio.Task | None = None


class Host:
    """A program that uses one orchestrator. All its methods run on the event loop."""

    def __init__(self, tree, store):
        self.tree, self.store = tree, store
        self.orc = Orchestrator(store=store, on_event=self._note)
        self.calls, self.chats, self.errors = [], [], []
        self.turns = {}
        """The root agents' turns, as the keys of a map that keeps their order."""
        self._tasks = map(str, itertools.count())

    def _note(self, event):
        if event.node.parent is None:
            self.turns[event.node] = None

    async def serve(self, stop, task_status):
        async with self.orc, anyio.create_task_group() as self._group:
            task_status.started()
            await stop.wait()
            self._group.cancel_scope.cancel()

    async def begin(self, function, deadline):
        call = Call(anyio.move_on_after(deadline))

        async def make(task_status):
            with suppress(RuntimeError):  # on trio, there is no asyncio task
                call.task = asyncio.current_task()
            task_status.started()
            try:
                with call.scope:
                    await function(next(self._tasks))
            except asyncio.CancelledError:
                pass
            except Exception as error:
                self.errors.append(error)
            finally:
                call.done.set()

        await self._group.start(make)
        self.calls.append(call)
        return call

    async def start(self):
        with suppress(OutcomeError):  # the rate limit may have no slot left
            budget = Budget(max_calls=1000)
            chat = await self.orc.start(self.tree.root, rate_limit=RUNNING, budget=budget)
            self.chats.append(chat)
            return chat

    async def cast(self, chat):
        with suppress(OutcomeError):  # the chat may have stopped
            await chat.cast(next(self._tasks))

    async def wait_for_requests(self, count):
        wanted = len(self.tree.asked) + count
        with anyio.move_on_after(0.03):  # the trees may have finished
            while len(self.tree.asked) < wanted:
                await anyio.sleep(0.001)

    async def finish(self):
        with anyio.fail_after(60):
            for call in self.calls:
                await call.done.wait()
            for chat in self.chats:
                await self._assert_no_reservation_is_left(chat)
                await chat.stop()

    async def assert_nothing_is_left(self, tasks_before):
        requests = len(self.tree.asked)
        assert (self.errors, self.tree.violations, self.tree.in_flight) == ([], [], 0)
        await no_guests()
        await until(lambda: len(anyio.get_running_tasks()) == tasks_before)
        # All the slots under the rate limit are free again, and there is none beyond them.
        chats = [await self.orc.start(Shout, rate_limit=RUNNING) for _ in range(SLOTS)]
        with pytest.raises(OutcomeError):
            await self.orc.start(Shout, rate_limit=RUNNING)
        for chat in chats:
            await chat.stop()
        assert len(self.tree.asked) == requests

    def assert_usage_adds_up(self):
        nodes = [node for turn in self.turns for node in turn.walk()]
        assert all(node.status != "running" for node in nodes)
        exact = [n.usage for n in nodes if n.kind == "model" and not n.usage.estimated]
        assert sum(usage.tokens for usage in exact) == TOKENS * len(self.tree.billed)
        requests = len(self.tree.billed) + self.tree.cut_off
        assert sum(turn.usage.requests for turn in self.turns) == requests
        for chat in self.chats:
            assert chat.usage.tokens == sum(turn.usage.tokens for turn in self._turns_of(chat))
        if self.store:
            assert sql(self.store, "SELECT total(requests) FROM orchestrator_nodes") == [
                (requests,)
            ]

    def assert_the_store_is_at_rest(self):
        assert not sql(self.store, "SELECT id FROM orchestrator_conversations WHERE owner > 0")
        assert not sql(self.store, "SELECT id FROM orchestrator_nodes WHERE status = 'running'")
        for chat in self.chats:
            query = f"""
                SELECT total(calls) FROM orchestrator_spending, orchestrator_conversations
                WHERE id = '{chat.id}' AND ledger = json_extract(terms, '$.account') || '/0'
            """
            assert sql(self.store, query) == [(len(self._turns_of(chat)),)]

    async def _assert_no_reservation_is_left(self, chat):
        # This turn comes after all the casts, so the chat's budget has counted or refunded each.
        if outcome := await chat.eval("1"):
            [calls] = [x for x in outcome.trace.details["budgets"] if x["subject"] == "this run"]
            assert calls["used"] == len(self._turns_of(chat))

    def _turns_of(self, chat):
        return [turn for turn in self.turns if turn.details.get("conversation") == chat.id]


class Trees(RuleBasedStateMachine):
    chats = Bundle("chats")
    calls = Bundle("calls")

    def __init__(self, backend, new_store):
        super().__init__()
        self.store, self.host, self.stack = new_store(), None, ExitStack()
        self.portal = self.stack.enter_context(anyio.from_thread.start_blocking_portal(backend))

    @initialize(
        target=chats,
        seed=st.integers(0, 1000),
        budgets=st.tuples(*[budgets] * 3),
        configs=st.tuples(*[configs] * 4),
    )
    def open(self, seed, budgets, configs):
        self.host, stop = Host(Tree(seed, budgets, configs), self.store), anyio.Event()
        serving, _ = self.portal.start_task(self.host.serve, stop)
        self.stack.callback(serving.result)
        self.stack.callback(self.portal.call, stop.set)
        self.tasks_before = len(self.portal.call(anyio.get_running_tasks))
        return self.start()

    @rule(target=calls, deadline=deadlines)
    def execute(self, deadline):
        execute = partial(self.host.orc.execute, self.host.tree.root, rate_limit=RUNNING)
        return self.portal.call(self.host.begin, execute, deadline)

    @rule(target=chats)
    def start(self):
        # A chat that was refused is replaced by the first, as the rules must not depend on timing.
        return self.portal.call(self.host.start) or self.host.chats[0]

    @rule(target=calls, chat=chats, deadline=deadlines)
    def call(self, chat, deadline):
        return self.portal.call(self.host.begin, chat.call, deadline)

    @rule(chat=chats)
    def cast(self, chat):
        self.portal.call(self.host.cast, chat)

    @rule(target=calls, chat=chats, deadline=deadlines)
    def stop(self, chat, deadline):
        return self.portal.call(self.host.begin, lambda _: chat.stop(), deadline)

    @rule(call=calls, natively=st.booleans())
    def cancel(self, call, natively):
        self.portal.call(call.task.cancel if natively and call.task else call.scope.cancel)

    @rule(count=st.integers(1, 12))
    def wait_for_requests(self, count):
        self.portal.call(self.host.wait_for_requests, count)

    def teardown(self):
        with self.stack:
            if self.host:
                self.portal.call(self.host.finish)
                self.portal.call(self.host.assert_nothing_is_left, self.tasks_before)
                self.host.assert_usage_adds_up()
                if self.store:
                    self.host.assert_the_store_is_at_rest()


@pytest.mark.parametrize(
    ("backend", "stored"), [("asyncio", False), ("trio", False), ("asyncio", True)]
)
def test_limits_hold_and_nothing_is_left(backend, stored, tmp_path, caplog):
    stores = (f"sqlite:///{tmp_path}/{n}.db" if stored else None for n in itertools.count())
    run_state_machine_as_test(
        seed(int(os.environ.get("TREE_SEED", 1)))(lambda: Trees(backend, partial(next, stores))),
        settings=settings(
            max_examples=int(os.environ.get("TREE_EXAMPLES", 5 if stored else 12)),
            stateful_step_count=20,
            deadline=None,
            database=None,
            # A failure may depend on timing, which would mislead the shrinker.
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
