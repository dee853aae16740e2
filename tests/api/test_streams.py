"""A stream gives a tree's events as they happen, to a reader who may be slow or may leave."""

import asyncio
import json
import threading
import time
from contextlib import closing

import anyio
import pytest

from orchestrator import (
    Budget,
    BudgetExceeded,
    ConfigError,
    Orchestrator,
    OrchestratorError,
    Stream,
    needs_approval,
)
from orchestrator.events import (
    ApprovalRequested,
    CodeDelta,
    Ended,
    EventsDropped,
    OutputDelta,
    Started,
    TextDelta,
    ToolStarted,
)
from orchestrator.testing import code, tool_call
from tests.agents import Held, Shout, agent
from tests.processes import SPIN, no_guests
from tests.streams import assert_is_a_tree, events_of, shown


def team():
    helper = agent("Helper", code("print('deep')"), "From below.")
    script = "print('top'); AgentTool.call(Helper, 'help')"
    return agent("Lead", ["I will ask.", code(script)], "From the top.", agents=[helper])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_events_come_from_every_depth_and_say_whose_they_are(orc):
    events, outcome = await events_of(orc.stream(team(), "go"))
    deltas = [(type(e), e.agent, e.depth, e.text) for e in events if hasattr(e, "text")]
    assert deltas == [
        (TextDelta, "Lead", 0, "I will ask."),
        (CodeDelta, "Lead", 0, "print('top'); AgentTool.call(Helper, 'help')"),
        (OutputDelta, "Lead", 0, "top\n"),
        (CodeDelta, "Helper", 1, "print('deep')"),
        (OutputDelta, "Helper", 1, "deep\n"),
        (TextDelta, "Helper", 1, "From below."),
        (TextDelta, "Lead", 0, "From the top."),
    ]
    assert_is_a_tree(events)
    assert {event.node for event in events} == set(outcome.trace.walk())


async def test_text_has_only_the_roots_words(orc):
    async with orc.stream(team(), "go") as stream:
        assert "".join([text async for text in stream.text()]) == "I will ask.\n\nFrom the top."


@pytest.mark.parametrize(
    ("lead", "expected"),
    [
        (Shout, "GO"),
        (agent("Lead", ["Wait.", code("finish('Done.')")]), "Wait.\n\nDone."),
        (agent("Lead", tool_call("final_result", value=3), returns=int), ""),
    ],
)
async def test_text_ends_with_an_answer_that_no_model_wrote_as_words(orc, lead, expected):
    async with orc.stream(lead, "go") as stream:
        assert "".join([text async for text in stream.text()]) == expected


async def test_an_answer_that_is_rejected_is_discarded(orc):
    class Checked(agent("Lead", "Refunded!", "I cannot refund that.")):
        def check_result(self, result):
            return "No refund was made." if result == "Refunded!" else None

    events, _ = await events_of(orc.stream(Checked, "go"))
    assert shown(events, TextDelta) == ["I cannot refund that."]
    async with orc.stream(Checked, "go") as stream:
        text = "".join([text async for text in stream.text(discarded=" (no)")])
    assert text == "Refunded! (no)\n\nI cannot refund that."


async def test_each_event_is_plain_json_in_the_documented_form(orc, pick):
    def wire(data: bytes, amount: float, note: str = "\udc80") -> None: ...

    script = pick("print('hi'); wire('\\xff', 0/0)", "print('hi'); wire(b'\\xff', float('nan'))")
    lead = agent("Lead", ["Paying.", code(script)], tools=[needs_approval(wire)])
    events, outcome = await events_of(orc.stream(lead, "go"))
    forms = {}
    for event in events:
        data = event.to_dict()
        assert json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode()) == data
        assert list(data)[:5] == ["type", "node", "parent", "agent", "depth"]
        forms[data["type"]] = " ".join(list(data)[5:])
    kinds = ("agent", "model", "snippet", "tool")
    assert forms == {
        **{f"{kind}_started": "kind name input time" for kind in kinds},
        **{f"{k}_ended": "kind name status error result output duration usage" for k in kinds},
        **{f"{kind}_delta": "text" for kind in ("text", "code", "output")},
        "approval_requested": "request",
    }
    [asked] = [event.to_dict() for event in events if isinstance(event, ApprovalRequested)]
    assert asked["request"]["id"] == outcome.pending[0].id
    assert asked["request"]["arguments"]["data"] == "base64:/w=="


async def test_a_turn_resumes_in_a_stream_after_an_approval(language, store):
    def wire():
        return "sent"

    script = "print('before'); print(wire())"
    lead = agent("Lead", code(script), "Paid.", tools=[needs_approval(wire)], language=language)
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        before, _ = await events_of(chat.stream("go"))
        after, outcome = await events_of(Stream(chat.approve, chat.pending[0].id))
    assert (shown(before, OutputDelta), shown(after, OutputDelta)) == (["before\n"], ["sent\n"])
    assert shown(after, TextDelta) == [outcome.value] == ["Paid."]


async def test_output_arrives_while_the_snippet_runs_and_leaving_kills_the_tree(orc, language):
    sub = agent("Sub", code(f"print('busy')\n{SPIN[language]}"), "never")
    lead = agent("Lead", code("AgentTool.call(Sub, 'go')"), "never", agents=[sub])
    async with orc.stream(lead, "go") as stream:
        async for event in stream:
            if isinstance(event, OutputDelta):
                break
    assert stream.outcome.reason.error == "stopped"
    assert {node.status for node in stream.outcome.trace.walk()} == {"ok", "cancelled"}
    await no_guests()
    assert len(lead.model.requests) == len(sub.model.requests) == 1


async def test_a_chat_goes_on_after_its_stream_was_cancelled(orc):
    chat = await orc.start(held := Held())

    async def read():
        await events_of(chat.stream("wait"))

    reading = asyncio.create_task(read())
    await held.until_waiting()
    reading.cancel()
    await asyncio.wait([reading])
    assert held.cancelled == ["wait"] and (await chat.call("next")).value == "next"


async def test_a_generator_can_yield_inside_the_block_and_be_closed_by_another_task(orc):
    held = Held()

    async def body():
        async with orc.stream(held, "wait") as stream:
            async for event in stream:
                yield event

    events = body()
    await anext(events)
    await held.until_waiting()
    await asyncio.create_task(events.aclose())
    assert held.cancelled == ["wait"]


async def test_a_reader_that_blocks_its_own_loop_delays_no_deadline(language):
    ended = threading.Event()
    with closing(Orchestrator(on_event=lambda e: e.node.error and ended.set())) as orc:
        flood = "while true do print('x') end" if language == "lua" else "while True: print('x')"
        script = Stream(orc.eval, agent(), flood, language=language, sandbox_timeout=0.5)
        async with script:
            started = time.monotonic()
            assert ended.wait(10) and time.monotonic() - started < 2
            events = [event async for event in script]
    assert script.outcome.reason.error == "timeout"
    assert_is_a_tree(events)


async def test_a_reader_who_falls_behind_gets_a_smaller_tree_and_all_the_roots_words(language):
    def tick():
        pass

    async def quick():
        pass

    script = {
        "lua": "for i = 1, 7000 do quick() end; tick()",
        "python": "for i in range(7000): quick()\ntick()",
    }[language]
    lead = agent("Lead", code(script), "The end.", tools=[quick, needs_approval(tick)])
    done = anyio.Event()

    def on_event(event):
        if isinstance(event, Ended) and not event.node.parent:
            done.set()

    async with (
        Orchestrator(on_event=on_event, on_approval=lambda request: True) as orc,
        orc.stream(lead, "go", language=language) as stream,
    ):
        await done.wait()
        events = [event async for event in stream]
    assert len(events) < 10_100
    [dropped] = [event for event in events if isinstance(event, EventsDropped)]
    kept = sum(isinstance(event, ToolStarted) for event in events)
    assert dropped.count >= 2 * (7001 - kept) > 0
    assert_is_a_tree(events)
    assert shown(events, TextDelta) == ["The end."]
    assert sum(isinstance(event, ApprovalRequested) for event in events) == 1


async def test_much_output_is_bounded_too(orc, pick):
    script = pick(
        "for i = 1, 100 do print(('x'):rep(1e5)) end", "for i in range(100): print('x' * 10**5)"
    )
    held = Held()
    lead = agent(agents=[held])
    async with Stream(orc.eval, lead, f"{script}\nAgentTool.call(Held, 'wait')") as stream:
        await held.until_waiting()
        await held.release()
        events = [event async for event in stream]
    assert 3_000_000 < sum(map(len, shown(events, OutputDelta))) < 5_000_000
    assert any(isinstance(event, EventsDropped) for event in events)


async def test_a_listener_gets_the_new_events_only_if_it_asks():
    for deltas in (False, True):
        heard = []
        async with Orchestrator(on_event=heard.append, deltas=deltas) as orc:
            await events_of(orc.stream(team(), "go"))
        assert all(isinstance(event, Started | Ended) for event in heard) != deltas


async def test_streams_side_by_side_and_runs_inside_tools_do_not_mix(orc):
    async def nested():
        return (await orc.execute(agent("Inner", "Inside."), "go")).value

    async def words(name):
        lead = agent(name, code("nested()"), f"I am {name}.", tools=[nested])
        events, _ = await events_of(orc.stream(lead, "go"))
        return {event.agent for event in events}

    assert await asyncio.gather(words("A"), words("B")) == [{"A"}, {"B"}]


async def test_errors_are_raised_to_the_reader_once(orc):
    with pytest.raises(ConfigError, match="no setting 'timeot'"):
        await events_of(orc.stream(Shout, "go", timeot=1))
    budget = Budget(max_tokens=1, on_exceeded="raise")
    lead = agent("Lead", code("1"), "never", tokens=(5, 5))
    async with orc.stream(lead, "go", budget=budget) as stream:
        with pytest.raises(BudgetExceeded):
            async for _ in stream:
                pass


async def test_misuse_names_the_fix(orc):
    stream = orc.stream(Held(), "wait")
    with pytest.raises(OrchestratorError, match="inside its `async with`"):
        await anext(stream)
    async with stream:
        with pytest.raises(OrchestratorError, match="read the stream to its end"):
            stream.outcome  # noqa: B018
    with pytest.raises(OrchestratorError, match="only once"):
        await stream.__aenter__()
    with pytest.raises(ConfigError, match=r"Stream\(chat.approve, id\)"):
        Stream(orc.start, Shout)


async def test_closing_the_orchestrator_ends_a_stream():
    orc = Orchestrator()
    async with orc.stream(agent("Lead", code(SPIN["lua"])), "go") as stream:
        await anext(stream)
        await anyio.to_thread.run_sync(orc.close)
        assert [event async for event in stream]
    assert stream.outcome.reason.error == "stopped"


async def test_a_summary_is_not_among_the_words(orc):
    lead = agent("Lead", "Noted.", repeat=True)
    chat = await orc.start(lead, context_window=3000)
    while not lead.model.summary_requests:
        events, _ = await events_of(chat.stream("word " * 300))
        assert shown(events, TextDelta) == ["Noted."]


async def test_a_reader_who_catches_up_lets_other_work_run(orc):
    held, rounds = Held(), []
    script = "for i = 1, 50 do AgentTool.call(Held, 'go') end; AgentTool.call(Held, 'wait')"
    async with Stream(orc.eval, agent(agents=[held]), script, language="lua") as stream:
        await held.until_waiting()
        for number in range(100):
            asyncio.get_running_loop().call_soon(rounds.append, number)
            await anext(stream)
            assert rounds[-1] == number


async def test_a_group_is_streamed_as_one_tree(orc):
    tasks = [(agent(name, f"I am {name}."), "go") for name in "AB"]
    events, outcome = await events_of(Stream(orc.parallel, tasks))
    assert sorted(shown(events, TextDelta)) == outcome.value == ["I am A.", "I am B."]
    assert [event.to_dict()["type"] for event in (events[0], events[-1])] == ["started", "ended"]
    assert_is_a_tree(events)
