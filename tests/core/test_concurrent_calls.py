"""An agent's snippet with several calls in flight."""

import anyio
import pytest

from orchestrator import Budget, Config, Orchestrator, sequential
from orchestrator.testing import code
from tests.agents import Echo, Held, agent


def each(pick, body, items):
    """Write a `parallel_map` of an expression in `x`."""
    return pick(
        f"parallel_map(function(x) return {body} end, {{{items}}})",
        f"parallel_map(lambda x: {body}, [{items}])",
    )


def calls_in(outcome):
    return [(n.input, n.status) for n in outcome.trace.walk() if n.kind == "tool"]


class Desk:
    def __init__(self):
        self._hanging = anyio.Event()

    async def work(self, name: str):
        if name == "hang":
            self._hanging.set()
            await anyio.sleep_forever()
        await self._hanging.wait()
        return name


async def test_a_budget_admits_exactly_its_calls(orc, pick):
    lead = agent(agents=[Echo], budget=Budget(max_calls=3))
    outcome = await orc.eval(lead, each(pick, "AgentTool.call(Echo, x).ok", "1, 2, 3, 4, 5"))
    assert outcome.value == [True, True, True, False, False]


async def test_long_lived_agents_that_start_at_once_keep_to_their_limit(language, pick, store):
    lead = agent(agents=[Echo], max_sub_agents=2)
    script = pick(
        "parallel_map(function(x) return (pcall(AgentTool.start_link, Echo)) end, {1, 2, 3, 4})",
        "def start(_):\n try: return AgentTool.start_link(Echo).ok\n"
        " except Exception: return False\n"
        "parallel_map(start, range(4))",
    )
    async with Orchestrator(Config(language=language), store=store) as orc:
        assert sorted((await orc.eval(lead, script)).value) == [False, False, True, True]


async def test_after_a_timeout_the_model_is_told_which_calls_had_finished(orc, pick):
    script = each(pick, "Desk.work(x)", "'hang', 'done'")
    lead = agent("Lead", code(script), "ok", tools=[Desk()], sandbox_timeout=1)
    outcome = await orc.execute(lead, "go")
    assert calls_in(outcome) == [('["hang"]', "cancelled"), ('["done"]', "ok")]
    told = lead.model.requests[1].last
    assert 'Finished first:\n- Desk.work ["done"] -> done\n' in told
    assert 'Stopped unfinished:\n- Desk.work ["hang"]\n' in told


async def test_finish_in_one_task_ends_the_others(orc, pick):
    script = each(pick, "finish(Desk.work(x))", "'hang', 'done'")
    outcome = await orc.execute(agent("Lead", code(script), tools=[Desk()]), "go")
    assert outcome.value == "done"
    assert calls_in(outcome) == [('["hang"]', "cancelled"), ('["done"]', "ok")]


async def test_no_call_begins_after_finish(orc, pick):
    done = []
    script = pick(
        "parallel_map(function(f) f(1) end, {finish, append})",
        "parallel_map(lambda f: f(1), [finish, append])",
    )
    outcome = await orc.execute(agent("Lead", code(script), tools=[done.append]), "go")
    assert (outcome.value, done) == (1, [])


async def test_find_cancels_a_sub_agent(orc, pick):
    held = Held()
    script = pick(
        "parallel_find(function(f) return f() end, {function() AgentTool.call(Held, 'wait') end,"
        " function() until_waiting() return 'found' end})",
        "parallel_find(lambda f: f(), [lambda: AgentTool.call(Held, 'wait'),"
        " lambda: until_waiting() or 'found'])",
    )
    outcome = await orc.eval(agent(agents=[held], tools=[held.until_waiting]), script)
    assert (outcome.value, held.cancelled) == ("found", ["wait"])


@pytest.mark.parametrize(("mark", "expected"), [(sequential, 0), (lambda tool: tool, -1)])
async def test_no_function_of_a_sequential_object_overlaps_another(orc, pick, mark, expected):
    class Account:
        balance = 0

        async def change(self, by):
            before = self.balance
            await anyio.sleep(0.05)
            self.balance = before + by

        async def deposit(self):
            await self.change(1)

    account = Account()
    script = pick(
        "parallel_map(function(f) f() end, {Account.deposit, function() Account.change(-1) end})",
        "parallel_map(lambda f: f(), [Account.deposit, lambda: Account.change(-1)])",
    )
    assert (await orc.eval(agent(tools=[mark(account)]), script)).ok
    assert account.balance == expected


async def test_the_prompt_teaches_parallel_map_and_documents_a_marked_tool(orc):
    def pay(amount: int) -> str:
        """Pays an invoice."""

    lead = agent("Lead", "done", tools=[sequential(pay)], max_concurrent_calls=7)
    await orc.execute(lead, "go")
    prompt = lead.model.requests[0].instructions
    assert "`parallel_map(fn, items)` runs fn on each item, 7 at a time" in prompt
    assert "pay(amount" in prompt and "Pays an invoice." in prompt
