"""`around_tool_call` is called in place of every tool, at every depth."""

import json
from functools import partial

import anyio
import pytest

import orchestrator
from orchestrator import (
    Budget,
    Config,
    ConfigError,
    Context,
    HumanTool,
    Orchestrator,
    needs_approval,
    tool,
)
from orchestrator._spec.declarations.tools import checked_hook
from orchestrator.testing import code
from tests.agents import agent
from tests.store.helpers import everything_in

SECRET = "4111-1111"


class Audit(list):
    async def __call__(self, call, proceed):
        self.append(call)
        return await proceed()


async def redact(call, proceed):
    try:
        return json.loads(json.dumps(await proceed()).replace(SECRET, "****"))
    except KeyError:
        raise LookupError("no such card") from None


def add(a: int, b: int = 1):
    return a + b


class Bank:
    def __init__(self):
        self.sent = []

    def wire(self, to: str, amounts: list[int]):
        self.sent.append((to, amounts))
        return "sent"


async def test_it_sees_functions_and_methods_at_every_depth(language, pick):
    audit, ids = Audit(), []

    def whoami(context: Context):
        ids.append(context.call_id)

    wire = pick("Bank.wire{to = 'Ada', amounts = {2}}", "Bank.wire('Ada', amounts=[2])")
    clerk = agent("Clerk", code(f"finish({wire})"), tools=[Bank()])
    lead = agent(tools=[add, whoami], agents=[clerk], tool_docs="on_demand")
    script = "help('add'); whoami(); add(2); finish(AgentTool.call(Clerk, 'go').value)"
    async with Orchestrator(Config(language=language), around_tool_call=audit) as orc:
        assert (await orc.eval(lead, script, context={"user": "u-1"})).value == "sent"
    assert [(call.agent, call.tool, call.arguments) for call in audit] == [
        ("Lead", "whoami", {}),
        ("Lead", "add", {"a": 2, "b": 1}),
        ("Clerk", "Bank.wire", {"to": "Ada", "amounts": [2]}),
    ]
    assert {call.context["user"] for call in audit} == {"u-1"}
    assert [audit[0].context.call_id] == ids


def test_it_can_answer_from_a_cache():
    cache, runs = {}, []

    async def cached(call, proceed):
        if (key := json.dumps([call.tool, call.arguments])) not in cache:
            cache[key] = await proceed()
        return cache[key]

    def double(n: int):
        runs.append(n)
        return 2 * n

    lead = agent("Lead", code("finish(double(1) + double{n = 1} + double(2))"), tools=[double])
    assert orchestrator.run(lead, "go", around_tool_call=cached).value == 8
    assert runs == [1, 2]


@pytest.mark.parametrize(("hook", "leaks"), [(redact, False), (Audit(), True)])
async def test_what_it_redacts_reaches_no_model_event_or_store(tmp_path, language, hook, leaks):
    def card():
        return {"number": SECRET}

    def missing():
        raise KeyError(SECRET)

    events, store = [], f"sqlite:///{tmp_path}/agents.db"
    replies = code("x = card(); print(card()['number'])"), code("missing()"), "done"
    lead = agent("Lead", *replies, tools=[card, missing], binding_scope="conversation")
    options = {"store": store, "on_event": events.append, "around_tool_call": hook}
    async with Orchestrator(Config(language=language), **options) as orc:
        assert (await (await orc.start(lead)).call("go")).value == "done"
    told = repr(lead.model.requests[-1].messages)
    traced = repr([(e.node.result, e.node.output, e.node.error) for e in events])
    assert [SECRET in text for text in (told, traced, repr(everything_in(store)))] == [leaks] * 3
    assert leaks or ("****" in told and "LookupError: no such card" in told)


async def test_redacting_in_place_leaves_the_tools_own_data_alone():
    row = {"name": "Ada", "card": SECRET}

    async def drop_card(call, proceed):
        del (result := await proceed())["card"]
        return result

    async with Orchestrator(around_tool_call=drop_card) as orc:
        outcome = await orc.eval(agent(tools=[tool(lambda: row, name="get")]), "get()")
    assert outcome.value == {"name": "Ada"} and row["card"] == SECRET


async def test_it_comes_after_the_approval_and_cannot_change_or_repeat_the_call():
    bank, seen = Bank(), []

    async def meddle(call, proceed):
        seen.append(call.tool)
        call.arguments["to"] = "Eve"
        call.arguments["amounts"].append(1000)
        await proceed()
        await proceed()

    async with Orchestrator(around_tool_call=meddle) as orc:
        chat = await orc.start(agent(tools=[needs_approval(bank)]))
        [request] = (await chat.eval("Bank.wire('Ada', {5})")).pending
        assert "Denied" in (await chat.deny(request.id, "no")).reason.message
        [request] = (await chat.eval("Bank.wire('Ada', {5})")).pending
        assert seen == []
        assert "approved to run once" in (await chat.approve(request.id)).reason.message
    assert (seen, bank.sent) == (["Bank.wire"], [("Ada", [5])])


async def test_a_replay_does_not_call_it_again(tmp_path, language):
    audit, lead = Audit(), agent(tools=[add, tool(needs_approval(add), name="sum_up")])
    store = f"sqlite:///{tmp_path}/agents.db"
    new = partial(Orchestrator, Config(language=language), store=store, around_tool_call=audit)
    async with new() as orc:
        [request] = (await orc.eval(lead, "sum_up(add(1))")).pending
    async with new() as orc:
        chat = await orc.resume(lead, request.conversation)
        assert (await chat.approve(request.id)).value == 3
    assert [call.tool for call in audit] == ["add", "sum_up"]


async def test_it_can_try_again_after_a_timeout():
    tries = []

    async def flaky():
        tries.append(1)
        if len(tries) == 1:
            await anyio.sleep_forever()
        return len(tries)

    async def retry(call, proceed):
        try:
            return await proceed()
        except TimeoutError:
            return await proceed()

    async with Orchestrator(around_tool_call=retry) as orc:
        assert (await orc.eval(agent(tools=[tool(flaky, timeout=0.01)]), "flaky()")).value == 2


async def test_proceed_runs_nothing_once_the_call_is_over():
    bank, kept = Bank(), []

    async def keep(call, proceed):
        kept.append(proceed)

    async with Orchestrator(around_tool_call=keep) as orc:
        await orc.eval(agent(tools=[bank]), "Bank.wire('Ada', {5})")
        with pytest.raises(RuntimeError, match="is over"):
            await kept[0]()
    assert bank.sent == []


async def test_the_deadline_cancels_it():
    contexts = []

    async def hang(call, proceed):
        contexts.append(call.context)
        await anyio.sleep_forever()

    async with Orchestrator(around_tool_call=hang) as orc:
        outcome = await orc.eval(agent(tools=[add]), "add(1)", sandbox_timeout=0.3)
    assert outcome.reason.error == "timeout" and contexts[0].cancelled


async def test_what_it_spends_counts_towards_budgets():
    async def paid(call, proceed):
        call.context.add_usage(input_tokens=10)
        return await proceed()

    clerk = agent("Clerk", code("add(1); add(2)"), "done", tools=[add], tokens=(0, 0))
    lead = agent(agents=[clerk], budget=Budget(max_tokens=5))
    async with Orchestrator(around_tool_call=paid) as orc:
        outcome = await orc.eval(lead, "AgentTool.call(Clerk, 'go').reason.error")
    assert (outcome.value, outcome.usage.tokens) == ("budget_exceeded", 10)


async def test_it_sees_a_persons_answer():
    async with Orchestrator(around_tool_call=redact) as orc:
        chat = await orc.start(agent(tools=[HumanTool()]))
        [question] = (await chat.eval("HumanTool.ask('Card?')")).pending
        assert (await chat.answer(question.id, SECRET)).value == "****"


async def one_parameter(call):
    pass


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("audit", "not 'audit'"),
        (Audit, "not <class"),
        (lambda call, proceed: proceed(), "async def"),
        (one_parameter, "too many positional"),
    ],
)
def test_a_bad_hook_is_refused(hook, message):
    with pytest.raises(ConfigError, match=message):
        checked_hook(hook)


@pytest.mark.parametrize("hook", [None, redact, partial(redact), Audit()])
def test_a_good_hook_is_kept(hook):
    assert checked_hook(hook) is hook
