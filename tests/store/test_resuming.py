import anyio
import pytest
from pydantic_ai.messages import BinaryContent

import orchestrator
from orchestrator import (
    Agent,
    Budget,
    Config,
    ConfigError,
    Orchestrator,
    OutcomeError,
    RateLimit,
    StoreError,
)
from orchestrator.testing import ScriptedModel, code
from tests.agents import Echo, Held, Shout, agent
from tests.processes import UNSAVED, both_backends, no_guests, until
from tests.store.archive import Mirror, count_turns
from tests.store.helpers import everything_in, runs, said, sql, walk

LASTING = {"binding_scope": "conversation"}


async def begun(store, subject, *scripts, **options):
    """Start a conversation, run the scripts in it, close its orchestrator, and return its id."""
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(subject, **options)
        for script in scripts:
            (await chat.eval(script)).unwrap()
        return chat.id


@both_backends
async def test_messages_variables_and_usage_come_back(store, language, pick):
    script = pick("kept = {1, {a = 2}}", "kept = [1, {'a': 2}]")
    lead = agent("Lead", code(script), "Kept.", tokens=(10, 2), language=language, **LASTING)
    async with Orchestrator(store=store) as orc:
        first = await orc.start(lead)
        await first.call("Keep something.")
    async with Orchestrator(store=store) as orc:
        again = await orc.resume(lead, first.id, model=ScriptedModel(count_turns, tokens=(5, 1)))
        assert (again.id, again.messages, again.usage) == (first.id, first.messages, first.usage)
        assert (await again.eval("kept")).value == [1, {"a": 2}]
        assert (await again.call("And now?")).value == "turn 3"
        assert again.usage.tokens == 30
    await no_guests()


async def test_variables_that_last_a_turn_are_not_brought_back(store):
    lead = agent()
    id = await begun(store, lead, "gone = 1")
    async with Orchestrator(store=store) as orc:
        assert not await (await orc.resume(lead, id)).eval("return gone + 1")


async def test_functions_come_back_and_the_model_is_told_of_what_cannot(store):
    lead = agent("Lead", code("return twice(n)"), lambda request: request.last, **LASTING)
    definitions = f"n = 7; function twice(x) return 2 * x end; {UNSAVED['lua'].make}"
    id = await begun(store, lead, definitions)
    async with Orchestrator(store=store) as orc:
        assert (await (await orc.resume(lead, id)).call("Go on.")).value == "Value: 14"
    assert "define them again: unsaved." in said(lead.model.requests[0].messages)[0]


async def test_a_large_variable_is_stored_with_its_step(store, language, pick):
    lead = agent(language=language, **LASTING)
    id = await begun(store, lead, pick("big = ('x'):rep(5000000)", "big = 'x' * 5000000"))
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, id)
        assert (await chat.eval(pick("#big", "len(big)"))).value == 5_000_000


async def test_long_lived_sub_agents_keep_their_ids_and_histories_at_any_depth(store):
    counter = agent("Counter", count_turns, repeat=True)
    relay = """
        inner = inner or AgentTool.start_link(Counter).value
        finish(AgentTool.call(inner, 'x').value)
    """
    middle = agent("Middle", code(relay), repeat=True, agents=[counter], **LASTING)
    lead = agent(agents=[middle, Echo], **LASTING)
    start = "id = AgentTool.start_link(Middle).value; AgentTool.call(id, 'go'):unwrap()"
    stop = "old = AgentTool.start_link(Echo).value; AgentTool.stop(old)"
    id = await begun(store, lead, start, stop)
    for expected in ("turn 2", "turn 3"):
        async with Orchestrator(store=store) as orc:
            chat = await orc.resume(lead, id)
            assert (await chat.eval("AgentTool.call(id, 'go').value")).value == expected
            assert "not one of" in (await chat.eval("AgentTool.call(old, 1)")).reason.message


async def test_a_long_lived_contract_is_still_one(store):
    lead = agent(agents=[Mirror], **LASTING)
    id = await begun(store, lead, "id = AgentTool.start_link(Mirror.add).value")
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, id)
        assert (await chat.eval("AgentTool.call(id, {a = 1, b = 2}).value")).value == 3


async def test_coming_back_is_not_starting(store):
    lead, link = agent(agents=[Echo], **LASTING), "id = AgentTool.start_link(Echo):unwrap()"
    limits = {"max_tree_agents": 1, "rate_limit": RateLimit(max_agents=3)}
    id = await begun(store, lead, link, link, **limits)
    async with Orchestrator(store=store) as orc:
        assert (await (await orc.resume(lead, id)).eval("AgentTool.call(id, 5).value")).value == 5


async def test_a_sub_agent_that_was_idle_too_long_stays_stopped(store):
    lead = agent(agents=[Echo], sub_agent_idle_timeout=0.3, **LASTING)
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead, rate_limit=RateLimit(max_running_agents=2))
        await chat.eval("id = AgentTool.start_link(Echo):unwrap()")
        await until(lambda: sql(store, "SELECT agents FROM orchestrator_running_agents") == [(1,)])
        await chat.stop()
        chat = await orc.resume(lead, chat.id)
        assert "not one of" in (await chat.eval("AgentTool.call(id, 1)")).reason.message


async def test_an_executed_run_can_be_resumed(store):
    lead = agent("Lead", count_turns, repeat=True)
    async with Orchestrator(store=store) as orc:
        outcome = await orc.execute(lead, "First.")
        chat = await orc.resume(lead, outcome.trace.details["conversation"])
        assert (await chat.call("Second.")).value == "turn 2"


async def test_any_text_and_media_are_stored_as_they_were(store):
    lead = agent("Lead", "NUL \0, ☃ and '); DROP TABLE x; --", "a lone \ud800")
    image = BinaryContent(bytes(range(256)), media_type="image/png")
    async with Orchestrator(store=store) as orc:
        first = await orc.start(lead)
        await first.call(["See \0 this.", image])
        await first.call("More.")
        await first.stop()
        again = await orc.resume(lead, first.id)
    assert said(again.messages)[0][1].data == image.data
    assert said(again.messages)[1:] == [said(first.messages)[1], "More.", "a lone \ufffd"]


async def test_an_id_belongs_to_one_class(store):
    id = await begun(store, Shout)
    async with Orchestrator(store=store) as orc:
        with pytest.raises(ConfigError, match="a conversation with Shout, not with Echo"):
            await orc.resume(Echo, id)
        assert (await (await orc.resume(Shout, id)).call("still")).value == "STILL"


@pytest.mark.parametrize("id", ["agent_0", "", "a\0b", "\ud800", None])
async def test_an_unknown_id_is_named(store, id):
    async with Orchestrator(store=store) as orc:
        with pytest.raises(ConfigError, match=r"the store at .+ has no conversation"):
            await orc.resume(Shout, id)


async def test_a_sub_agent_is_resumed_only_with_its_root(store):
    lead = agent(agents=[Echo], **LASTING)
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        sub_agent = (await chat.eval("AgentTool.start_link(Echo, 1).value")).value
        with pytest.raises(ConfigError, match=f"goes with its root: use {chat.id}"):
            await orc.resume(Echo, sub_agent)


async def test_a_conversation_is_free_once_its_chat_stops(store):
    async with Orchestrator(store=store) as one, Orchestrator(store=store) as other:
        chat = await one.start(Shout)
        for orc in (one, other):
            with pytest.raises(StoreError, match="is in use"):
                await orc.resume(Shout, chat.id)
        assert (await chat.call("mine")).value == "MINE"
        await chat.stop()
        assert (await other.resume(Shout, chat.id)).id == chat.id


async def test_a_budget_is_not_renewed_by_resuming(store):
    lead = agent("Lead", "Yes.", repeat=True, tokens=(60, 0))
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead, budget=Budget(max_tokens=100))
        await chat.call("One.")
        await chat.stop()
        chat = await orc.resume(lead, chat.id)
        assert await chat.call("Two.")
        assert (await chat.call("Three.")).reason.used == 120
        await chat.stop()
        chat = await orc.resume(lead, chat.id, budget=Budget(max_tokens=121))
        assert await chat.call("Three.")


async def test_narrowing_and_rate_limits_hold_after_resuming(store):
    lead = agent(agents=[Echo, Shout])
    id = await begun(store, lead, "1", delegations=["Echo"], rate_limit=RateLimit(max_evals=2))
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, id)
        assert "not one of" in (await chat.eval("AgentTool.call('Shout', 'x')")).reason.message
        assert (await chat.eval("1")).reason.error == "rate_limited"


async def test_a_resume_that_is_refused_loses_nothing(store):
    lead = agent(agents=[Echo], **LASTING)
    id = await begun(store, lead, "id = AgentTool.start_link(Echo).value")
    async with Orchestrator(store=store) as orc:
        with pytest.raises(ConfigError, match='resume it with language="lua"'):
            await orc.resume(lead, id, language="python")
        with pytest.raises(OutcomeError, match="rate_limited"):
            await orc.resume(lead, id, rate_limit=RateLimit(max_running_agents=1))
        chat = await orc.resume(lead, id)
        assert (await chat.eval("AgentTool.call(id, 5).value")).value == 5


async def test_an_agent_may_have_lost_tools_and_sub_agents_since(store, language, pick, caplog):
    def old_tool(): ...

    before = agent(tools=[old_tool], agents=[Echo], language=language, **LASTING)
    script = "id = AgentTool.start_link(Echo).value; n = 3; " + pick(
        "t = {old_tool}", "t = [old_tool]"
    )
    id = await begun(store, before, script)
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(agent(language=language, **LASTING), id)
        assert (await chat.eval("n")).value == 3
    assert "no longer lists Echo" in caplog.text


async def test_context_and_model_settings_are_never_stored(store):
    secret = {"context": {"key": "hunter2"}, "model_settings": {"extra_headers": {"k": "hunter2"}}}
    async with Orchestrator(store=store) as orc:
        assert await orc.execute(agent("Lead", "Done."), "Go.", **secret)
    stored = repr(everything_in(store))
    assert "Done." in stored
    assert "hunter2" not in stored


async def test_the_stored_trace_is_the_one_that_the_outcome_has(store):
    def add(a: int, b: int):
        return a + b

    helper = agent("Helper", "Helped.", tokens=(7, 1))
    script = "print(add(1, 2)); return AgentTool.gather{{Helper, 'a'}, {Shout, 'b'}, {Helper, 'c'}}"
    lead = agent("Lead", code(script), "Done.", tools=[add], agents=[helper, Shout], tokens=(3, 2))
    async with Orchestrator(store=store) as orc:
        trace = (await orc.execute(lead, "Go.")).trace
    stored = await runs(store, "show", trace.details["conversation"])
    fields = ("kind", "name", "input", "result", "output", "status", "started", "ended", "details")
    assert [
        [n[f] for f in fields] + [n["usage"]["input_tokens"]] for n in walk(stored["trace"])
    ] == [[getattr(n, f) for f in fields] + [n.usage.input_tokens] for n in trace.walk()]
    assert stored["usage"]["input_tokens"] == 20


async def test_each_agent_of_a_parallel_is_a_run_of_its_own(store):
    async with Orchestrator(store=store) as orc:
        await orc.parallel([(Shout, "a"), (Echo, "b")])
        await orc.pipeline([(Shout, "c"), (Echo, lambda last: last)])
        listed = await runs(store, "list")
    assert sorted((run["task"], run["state"], run["in_use"]) for run in listed) == [
        (task, "ok", False) for task in "Cabc"
    ]


async def test_a_cancelled_turn_is_stored_as_cancelled(store):
    held = Held()
    lead = agent("Lead", code("AgentTool.call(Held, 'wait')"), agents=[held])
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat.call, "Go.")
            await held.until_waiting()
            assert [run["state"] for run in await runs(store, "list")] == ["running"]
            tasks.cancel_scope.cancel()
        await chat.stop()
        assert [run["state"] for run in await runs(store, "list")] == ["cancelled"]
        assert (await orc.resume(lead, chat.id)).messages == chat.messages


async def test_an_owner_that_has_been_replaced_writes_nothing_and_runs_no_tool(store):
    called = []

    def effect():
        called.append(1)

    lead = agent(tools=[effect])
    async with Orchestrator(store=store) as old, Orchestrator(store=store) as new:
        stale = await old.start(lead)
        # Changing the owner makes it look as if the old orchestrator had lost its connection.
        sql(store, "UPDATE orchestrator_conversations SET owner = 1")
        await new.resume(lead, stale.id)
        before = everything_in(store)
        with pytest.raises(StoreError, match="taken over"):
            await stale.eval("effect()")
        assert (everything_in(store), called) == (before, [])


def test_the_blocking_call_takes_a_store(store):
    assert orchestrator.run(Shout, "x", store=store).value == "X"
    assert [run["agent"] for run in anyio.run(runs, store, "list")] == ["Shout"]


async def test_a_cast_is_stored_though_nobody_waits_for_it(store):
    lead = agent("Lead", count_turns, repeat=True)
    ended = anyio.Event()

    def on_event(event):
        if event.node.kind == "agent" and event.node.ended:
            ended.set()

    async with Orchestrator(store=store, on_event=on_event) as orc:
        chat = await orc.start(lead)
        await chat.cast("Hello.")
        await ended.wait()
    async with Orchestrator(store=store) as orc:
        assert said((await orc.resume(lead, chat.id)).messages) == ["Hello.", "turn 1"]


async def test_resume_needs_a_store():
    class Plain(Agent):
        """Does nothing."""

    async with Orchestrator(Config()) as orc:
        with pytest.raises(ConfigError, match="resume needs a store"):
            await orc.resume(Plain, "agent_0")
