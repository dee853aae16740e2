"""A worker's events reach its caller while the call runs."""

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator.events import (
    ApprovalRequested,
    CodeDelta,
    Ended,
    OutputDelta,
    Started,
    TextDelta,
    ToolStarted,
)
from tests.store.helpers import sql
from tests.streams import assert_is_a_tree, events_of, shown
from tests.temporal.fleet import QUICK_TO_MISS, call, long_lived, workers_on
from tests.temporal.team import Puppet

WAIT = "print('working'); wait_for('go')"


@pytest.mark.parametrize(
    ("script", "depth"),
    [(call("East", WAIT), 1), (call("East", long_lived("West", WAIT)), 2)],
    ids=["one queue", "two queues"],
)
async def test_a_stream_has_a_workers_events_before_its_call_ends(orc, fleet, notes, script, depth):
    events = []
    async with orc.stream(Puppet, script, context=notes.context) as stream:
        async for event in stream:
            events.append(event)
            if isinstance(event, ToolStarted):  # the call cannot end before this
                assert (event.depth, shown(events, OutputDelta)) == (depth, ["working\n"])
                notes.release("go")
    assert_is_a_tree(events)
    assert shown(events, CodeDelta)[-1] == WAIT
    assert shown(events, TextDelta) == [stream.outcome.value] == ["Output:\nworking"]
    assert {event.node for event in events} == set(stream.outcome.trace.walk())
    assert stream.outcome.usage.requests == depth + 2
    assert sql(fleet.servers["store"], "SELECT * FROM orchestrator_events") == []


async def test_a_plain_listener_hears_starts_and_ends_early_and_nothing_else(fleet, notes):
    events = []

    def on_event(event):
        events.append(event)
        if isinstance(event, ToolStarted):
            notes.release("go")

    async with Orchestrator(**fleet.servers, on_event=on_event) as orc:
        assert (await orc.execute(Puppet, call("East", WAIT), context=notes.context)).ok
    assert all(isinstance(event, Started | Ended) for event in events)
    assert_is_a_tree(events)


async def test_a_request_for_approval_comes_from_a_worker(orc, notes):
    stream = orc.stream(Puppet, call("East", "wire('Ada')"), context=notes.context)
    events, outcome = await events_of(stream)
    assert [e.request for e in events if isinstance(e, ApprovalRequested)] == outcome.pending != []
    assert_is_a_tree(events)


async def test_leaving_the_stream_stops_the_worker(orc, notes):
    async with orc.stream(Puppet, call("East", WAIT), context=notes.context) as stream:
        await notes.until("waiting for go")
    await notes.until("gave up on go")
    assert "running" not in {node.status for node in stream.outcome.trace.walk()}


async def test_the_work_of_a_worker_that_dies_ends_in_the_stream(temporal, tmp_path, notes):
    servers = {"temporal": temporal, "store": f"sqlite:///{tmp_path}/agents.db"}
    script, events = call("Pool", "finish(wait_again('go'))"), []
    with (
        workers_on(*servers.values(), "pool", "pool", options=QUICK_TO_MISS) as workers,
        anyio.fail_after(60),
    ):
        async with (
            Orchestrator(**servers) as orc,
            orc.stream(Puppet, script, context=notes.context) as stream,
        ):
            async for event in stream:
                events.append(event)
                if isinstance(event, ToolStarted) and all(each.poll() is None for each in workers):
                    pid = await notes.until("waiting for go")
                    [busy] = [each for each in workers if each.pid == pid]
                    busy.kill()
                    busy.wait()
                    notes.release("go")
    assert stream.outcome.value == "go"
    assert_is_a_tree(events)
    ends = [e.node.error for e in events if isinstance(e, Ended) and e.node.kind == "tool"]
    assert ends == ["interrupted", None]
