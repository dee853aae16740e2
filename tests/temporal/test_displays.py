"""The parts of a turn that pauses on a worker are shown as one tree."""

from orchestrator import Orchestrator
from orchestrator._display.joining import joined
from tests.display.test_decisions import rows_of, stored_trace
from tests.temporal.fleet import call
from tests.temporal.team import Puppet

SCRIPT = call("East", call("West", "wire('Ada'); finish(pcall(wire, 'Eve'))"))


async def test_a_persons_decisions(fleet, notes):
    async with Orchestrator(**fleet.servers) as orc:
        chat = await orc.start(Puppet, context=notes.context)
        parts = [await chat.call(SCRIPT), await chat.approve(chat.pending[0].id)]
        parts.append(await chat.deny(chat.pending[0].id))
    stored = await stored_trace(fleet.servers["store"], chat.id)
    for trace in (joined([part.trace for part in parts]), stored):
        assert rows_of(trace, "agent") == [("ok", "")] * 3
        assert rows_of(trace, "tool") == [
            ("ok", "approved by a person"),
            ("denied", "denied by a person"),
        ]


async def test_the_decisions_of_the_callers_on_approval(fleet, notes):
    def decide(request):
        return request.arguments["to"] == "Ada"

    async with Orchestrator(**fleet.servers, on_approval=decide) as orc:
        trace = (await orc.execute(Puppet, SCRIPT, context=notes.context)).trace
    assert rows_of(trace, "agent") == [("ok", "")] * 3
    assert rows_of(trace, "tool") == [
        ("ok", "approved by on_approval"),
        ("denied", "denied by on_approval"),
    ]
