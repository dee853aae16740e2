"""A worker's part of a trace keeps its failures when it is folded."""

from orchestrator._records import folding
from tests.temporal.fleet import call
from tests.temporal.team import Puppet


async def test_a_workers_failures_are_kept_or_counted(orc, fleet, notes, monkeypatch):
    # The caller folds what it reads. Real limits would take 11,000 of the store's transactions.
    monkeypatch.setattr(folding, "MAX_CHILDREN", 5)
    monkeypatch.setattr(folding, "_MAX_EXTRA", 2)
    script = "for i = 1, 8 do note('fine') end; for i = 1, 6 do pcall(note) end; finish(1)"
    outcome = await orc.execute(Puppet, call("East", script), context=notes.context)
    first, second = outcome.trace.failures()
    snippet = first.parent
    assert snippet.children[5:] == [first, second] and snippet.omitted == 7
    assert [(each["name"], each["count"]) for each in snippet.omitted_failures] == [("note", 4)]
