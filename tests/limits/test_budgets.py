import asyncio
import re

import anyio
import pytest

import orchestrator
from orchestrator import (
    Agent,
    Budget,
    BudgetExceeded,
    Config,
    ConfigError,
    Context,
    Orchestrator,
    RateLimit,
    delegate_to,
    delegation,
    register_rates,
)
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import Echo, Held, Shout, agent
from tests.processes import both_backends, until

DOLLAR_PER_1000 = {"input": 1000, "output": 1000}

# The ways to call a sub-agent, as (Lua, Python). Each makes four calls, one after another unless it
# is a fan-out. The native route uses the model's tool calls and has no snippet.
ROUTES = {
    "call": (
        "for i = 1, 4 do AgentTool.call(Clerk, 'x') end",
        "for i in range(4): AgentTool.call(Clerk, 'x')",
    ),
    "contract": ("for i = 1, 4 do Clerk.work() end", "for i in range(4): Clerk.work()"),
    "parallel": (
        "for i = 1, 4 do AgentTool.parallel{{Clerk, 'x'}} end",
        "for i in range(4): AgentTool.parallel([(Clerk, 'x')])",
    ),
    "gather": (
        "t = {Clerk, 'x'}; AgentTool.gather{t, t, t, t}",
        "AgentTool.gather([(Clerk, 'x')] * 4)",
    ),
    "pipeline": (
        "t = {Clerk, 'x'}; AgentTool.pipeline{t, t, t, t}",
        "AgentTool.pipeline([(Clerk, 'x')] * 4)",
    ),
    "then": (
        "r = {'ok'}; for i = 1, 4 do r = AgentTool.and_then(r, Clerk, 'x') end",
        "r = ('ok', 1)\nfor i in range(4): r = AgentTool.then(r, Clerk, lambda v: 'x')",
    ),
    "messages": (
        "id = AgentTool.start_link(Clerk).value\nfor i = 1, 4 do AgentTool.call(id, 'x') end",
        "id = AgentTool.start_link(Clerk).value\nfor i in range(4): AgentTool.call(id, 'x')",
    ),
    "casts": (
        "id = AgentTool.start_link(Clerk, 'x').value\n"
        "AgentTool.cast(id, 'x'); AgentTool.call(id, 'x'); AgentTool.cast(id, 'x')",
    )
    * 2,
    "native": None,
}


def clerk(reply="done"):
    """An agent whose every turn is one request of 100 tokens."""

    @delegation
    def work(self):
        """Work."""
        return "x"

    base = agent("Clerk", reply, repeat=True, tokens=(90, 10))
    return type("Clerk", (base,), {"work": work})


@pytest.fixture(params=["call site", "agent-wide"])
def four_calls(request, orc, pick):
    async def four_calls(route, Clerk, budget):
        """Call Clerk four times by this route, and return the trace nodes of those calls."""
        step = code(pick(*ROUTES[route])) if ROUTES[route] else [tool_call("Clerk_work")] * 4
        site, overall = (budget, None) if request.param == "call site" else (None, budget)
        Lead = agent("Lead", step, "done", agents=[delegate_to(Clerk, budget=site)], budget=overall)
        outcome = await orc.execute(Lead, "go", max_sub_agents=1)
        assert outcome.value == "done" and "Error" not in Lead.model.requests[1].last
        return [node for node in outcome.trace.walk() if node.name.startswith("Clerk")]

    return four_calls


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "limit", [{"max_calls": 3}, {"max_tokens": 300}, {"max_cost": 0.3}], ids=lambda x: next(iter(x))
)
async def test_a_limit_admits_calls_up_to_its_exact_edge(four_calls, route, limit):
    Clerk = clerk()
    calls = await four_calls(route, Clerk, Budget(**limit, rates=DOLLAR_PER_1000))
    assert [call.error for call in calls] == [None, None, None, "budget_exceeded"]
    assert next(iter(limit)) in calls[3].result
    assert len(Clerk.model.requests) == 3


@pytest.mark.parametrize("limit", [{"max_tokens": 301}, {"max_cost": 0.301}])
async def test_the_least_room_admits_one_more_call(four_calls, limit):
    calls = await four_calls("call", clerk(), Budget(**limit, rates=DOLLAR_PER_1000))
    assert [call.error for call in calls] == [None] * 4


async def never(request):
    await anyio.sleep_forever()


@pytest.mark.parametrize("route", ROUTES)
async def test_max_duration_ends_the_running_call_and_admits_no_more(four_calls, route):
    Clerk = clerk(never)
    calls = await four_calls(route, Clerk, Budget(max_duration=0.05))
    assert {call.error for call in calls} == {"budget_exceeded"}
    assert calls[0].duration >= 0.049 and not any(call.children for call in calls[1:])


@pytest.mark.parametrize("route", ROUTES)
async def test_timeout_ends_each_call_and_no_request_is_free(four_calls, route):
    Clerk = clerk(never)
    first, *_ = calls = await four_calls(route, Clerk, Budget(timeout=0.02))
    assert first.error == "timeout" and first.duration >= 0.019
    # On a busy machine a call can time out before its request is sent.
    charged = [call for call in calls if call.usage.estimated and call.usage.input_tokens]
    assert len(charged) == len(Clerk.model.requests)


@both_backends
@pytest.mark.parametrize("fan_out", ["parallel", "gather"])
async def test_50_concurrent_calls_against_max_calls_9_run_exactly_9(orc, pick, fan_out):
    Clerk = clerk(code("finish(1)"))
    tasks = pick(
        "t = {}; for i = 1, 50 do t[i] = {Clerk, i} end",
        "t = [(Clerk, i + 1) for i in range(50)]",
    )
    Lead = agent(agents=[Clerk], budget=Budget(max_calls=9), max_sub_agents=50)
    await orc.eval(Lead, f"{tasks}\nAgentTool.{fan_out}(t)")
    assert sorted(int(request.task) for request in Clerk.model.requests) == [*range(1, 10)]


async def test_a_refusal_says_which_limit_and_how_much(orc):
    Lead = agent(agents=[delegate_to(Shout, budget=Budget(max_calls=1)), Echo])
    script = "AgentTool.call(Shout, 'a')\nprint(AgentTool.call(Echo, 1).value)\n"
    outcome = await orc.eval(Lead, script + "AgentTool.call(Shout, 'a').reason")
    assert outcome.output == "1\n"
    assert "The budget for Shout is used up" in outcome.value.pop("message")
    assert outcome.value == {
        "error": "budget_exceeded",
        "limit": "max_calls",
        "allowed": 1,
        "used": 1,
    }


async def test_a_refused_first_message_leaves_nothing_running(orc):
    Lead = agent(agents=[Echo], budget=Budget(max_calls=0), max_sub_agents=1)
    script = "print(AgentTool.start_link(Echo, 1).reason['error'])\nAgentTool.start_link(Echo).ok"
    outcome = await orc.eval(Lead, script)
    assert (outcome.output, outcome.value) == ("budget_exceeded\n", True)


async def test_running_calls_drain_max_duration_together(orc, pick):
    Lead = agent(agents=[Held()], budget=Budget(max_duration=1))
    tasks = pick("t = {}; for i = 1, 10 do t[i] = {Held, 'wait'} end", "t = [(Held, 'wait')] * 10")
    outcome = await orc.eval(Lead, f"{tasks}\nAgentTool.parallel(t).reason")
    assert outcome.value["limit"] == "max_duration" and outcome.value["used"] >= 1
    assert all(call.duration < 0.9 for call in outcome.trace.children[0].children)


@pytest.mark.parametrize(
    ("site", "calls"), [(None, 1), (Budget(max_calls=3), 3), (Budget(timeout=9), 1)]
)
async def test_the_call_sites_budget_is_layered_over_the_contracts(orc, site, calls):
    class Limited(Held):
        @delegation(budget=Budget(max_calls=1))
        def work(self):
            """Work."""
            return "x"

    limited = Limited()
    await orc.eval(agent(agents=[delegate_to(limited, budget=site)]), "Limited.work()\n" * 5)
    assert len(limited.started) == calls


@pytest.mark.parametrize("limit", [{"max_tokens": 1000}, {"max_cost": 1.0}])
@pytest.mark.parametrize("holder", ["grandparent", "host"])
async def test_a_grandchild_that_loops_on_its_model_is_stopped_from_above(orc, limit, holder):
    budget = Budget(**limit, rates=DOLLAR_PER_1000)
    Looper = agent("Looper", code("1"), repeat=True, tokens=(90, 10), max_iterations=None)
    Child = agent(
        "Child", code("AgentTool.call(Looper, 'go')"), "never", agents=[Looper], tokens=(90, 10)
    )
    Lead = agent(agents=[Child], budget=budget if holder == "grandparent" else None)
    outcome = await orc.eval(
        Lead, "AgentTool.call(Child, 'go').reason", budget=budget if holder == "host" else None
    )
    assert (outcome.value["limit"], outcome.usage.tokens) == (next(iter(limit)), 1000)
    assert (len(Child.model.requests), len(Looper.model.requests)) == (1, 9)


async def test_each_turn_has_fresh_ledgers_and_concurrent_turns_share_none(orc):
    held = Held()
    Lead = agent(agents=[held], budget=Budget(max_calls=1))
    script = "AgentTool.call(Held, 'a')\nAgentTool.call(Held, 'b').ok"
    chat = await orc.start(Lead)
    outcomes = await asyncio.gather(
        *(chat.eval(script) for _ in "12"), *(orc.eval(Lead, script) for _ in "12")
    )
    assert [outcome.value for outcome in outcomes] == [False] * 4
    assert held.started == ["a"] * 4


async def test_a_cast_that_outlives_its_turn_stays_under_that_turns_ledger(orc):
    go = anyio.Event()

    async def step(request):
        await go.wait()
        return code("1")

    Looper = agent("Looper", step, repeat=True, tokens=(90, 10), max_iterations=None)
    Lead = agent(agents=[Looper], budget=Budget(max_tokens=300), binding_scope="conversation")
    chat = await orc.start(Lead)
    first = await chat.eval("AgentTool.start_link(Looper, 'go')")
    go.set()
    await until(lambda: any(node.error == "budget_exceeded" for node in first.trace.walk()))
    assert (len(Looper.model.requests), chat.usage.tokens) == (3, 300)


async def test_a_snippet_reads_what_is_left(orc, pick):
    site = delegate_to(clerk(), budget=Budget(max_calls=2))
    Lead = agent(agents=[site], budget=Budget(max_calls=5, max_tokens=250))
    look = "Clerk.work()\nall, one = AgentTool.budget(), AgentTool.budget(Clerk)\n"
    left = pick(
        "return {all.calls, one.calls, all.tokens, all.cost == nil}",
        "[all['calls'], one['calls'], all['tokens'], all['cost'] is None]",
    )
    assert (await orc.eval(Lead, look + left)).value == [4, 1, 150, True]


@both_backends
@pytest.mark.parametrize("how", ["call", "gather", "cast"])
async def test_on_exceeded_raise_reaches_the_host_as_itself_through_whatever_catches(
    orc, pick, how
):
    def caught(call):
        return code(
            pick(f"pcall(function() {call} end)", f"try: {call}\nexcept BaseException: pass")
        )

    strict = Budget(max_calls=0, on_exceeded="raise")
    Child = agent("Child", caught("AgentTool.call(Shout, 'a')"), agents=[Shout], budget=strict)
    call = {
        "call": "AgentTool.call(Child, 'a')",
        "gather": pick(
            "AgentTool.gather{{Child, 1}, {Child, 2}}", "AgentTool.gather([(Child, 1)] * 2)"
        ),
        "cast": "AgentTool.start_link(Child, 'a'); AgentTool.call(Held, 'wait')",
    }[how]
    Lead = agent("Lead", caught(call), "never", agents=[Child, Held()])
    with pytest.raises(BudgetExceeded) as raised:
        await orc.execute(Lead, "go")
    assert (raised.value.reason.limit, len(Lead.model.requests)) == ("max_calls", 1)


class TestTheHostsBudget:
    def test_it_counts_the_roots_own_tokens(self):
        Lead = agent("Lead", code("1"), repeat=True, tokens=(90, 10))
        outcome = orchestrator.run(Lead, "go", budget=Budget(max_tokens=200))
        assert (outcome.reason.limit, outcome.usage.requests) == ("max_tokens", 2)

    async def test_on_one_run_max_calls_counts_the_roots_calls(self, orc):
        held = Held()
        script = "AgentTool.call(Held, 'a')\n" * 3
        assert await orc.eval(agent(agents=[held]), script, budget=Budget(max_calls=2))
        assert len(held.started) == 2

    @pytest.mark.parametrize("method", ["parallel", "pipeline"])
    async def test_it_covers_all_the_tasks_together(self, orc, method):
        held = Held()
        outcome = await getattr(orc, method)([(held, "a")] * 3, budget=Budget(max_calls=2))
        assert (outcome.reason.limit, len(held.started)) == ("max_calls", 2)

    async def test_it_lasts_for_a_whole_chat(self, orc):
        chat = await orc.start(clerk(), budget=Budget(max_tokens=200))
        assert [(await chat.call("x")).ok for _ in range(3)] == [True, True, False]

    async def test_its_timeout_ends_the_run(self, orc):
        outcome = await orc.execute(Held(), "wait", budget=Budget(timeout=0.02))
        assert (outcome.reason.error, outcome.reason.allowed) == ("timeout", 0.02)


class TestPrices:
    def cost(self, name, **options):
        model = ScriptedModel("done", tokens=(1_000_000, 500_000), name=name)
        return orchestrator.run(agent(), "go", model=model, **options).usage.cost

    def test_inline_rates_come_first_and_then_the_longest_registered_match(self):
        register_rates("priced-x-mini", input=1, output=2)
        register_rates("priced-x", input=10, output=20)
        register_rates(re.compile(r"-v\d$"), input=3, output=0)
        assert [self.cost(n) for n in ("priced-x-mini-2", "priced-x", "y-v2", "y")] == [
            2,
            20,
            3,
            None,
        ]
        assert self.cost("priced-x", budget=Budget(rates={"input": 5, "output": 0})) == 5

    async def test_host_code_can_report_what_it_spent_elsewhere(self):
        class Foreign(Agent):
            """Wraps another framework's agent."""

            def handle(self, task, context: Context):
                context.add_usage(input_tokens=70, output_tokens=30, cost=task)

        async with Orchestrator() as orc:
            outcome = await orc.pipeline([(Foreign, 0.5)] * 3, budget=Budget(max_cost=1))
            unpriced = await orc.execute(Foreign, None, budget=Budget(max_cost=1))
        assert (outcome.reason.limit, outcome.usage.cost, outcome.usage.tokens) == (
            "max_cost",
            1,
            200,
        )
        assert "pass cost=" in unpriced.reason.message


class TestReportedUsage:
    class Foreign(Agent):
        """Spends a dollar a message."""

        async def handle(self, task, context: Context):
            await anyio.wait_all_tasks_blocked()
            context.add_usage(input_tokens=1000, cost=1)

    async def test_it_stops_messages_that_were_already_queued(self, orc):
        chat = await orc.start(self.Foreign, budget=Budget(max_cost=1))
        for _ in range(5):
            await chat.cast("x")
        assert (await chat.call("x")).reason.limit == "max_cost"
        assert chat.usage.cost == 1

    async def test_it_counts_against_a_rate_limit(self, orc):
        chat = await orc.start(self.Foreign, rate_limit=RateLimit(max_tokens=1000))
        assert [(await chat.call("x")).ok for _ in range(2)] == [True, False]

    async def test_it_stops_the_tool_that_reports_it_and_no_other(self, orc, pick):
        def paid(context: Context):
            context.add_usage(cost=1)

        def free():
            return "still here"

        script = pick(
            "for i = 1, 5 do pcall(paid) end; return free()",
            "for i in range(5):\n try: paid()\n except Exception: pass\nfree()",
        )
        outcome = await orc.eval(agent(tools=[paid, free]), script, budget=Budget(max_cost=2))
        assert (outcome.value, outcome.usage.cost) == ("still here", 2)


def test_max_cost_refuses_an_unpriced_model_that_init_chose():
    model = ScriptedModel("never")

    class Late(Agent):
        """Chooses its model when it is made."""

        def __init__(self):
            self.config = Config(model=model)

    with pytest.raises(ConfigError, match="no known price"):
        orchestrator.run(Late, "go", budget=Budget(max_cost=1))
    assert model.requests == []


async def test_a_dropped_message_gives_its_reservation_back(orc):
    Lead = agent(agents=[Held(), Echo], budget=Budget(max_calls=5))
    script = "id = AgentTool.start_link(Held, 'wait').value\n" + "AgentTool.cast(id, 'x')\n" * 3
    script += "AgentTool.stop(id)\nAgentTool.call(Echo)\nAgentTool.budget()['calls']"
    assert (await orc.eval(Lead, script)).value == 3
