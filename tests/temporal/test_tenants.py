"""Labels, cost limits, lists and deletions cover the parts of a tree that workers run."""

from pathlib import Path

import pytest

from orchestrator import Agent, Budget, ConversationBusy, Orchestrator, RateLimit, delegate_to
from tests.agents import agent
from tests.processes import until
from tests.store.helpers import everything_in
from tests.temporal.fleet import call, workers_on
from tests.temporal.team import Puppet


class Reader(Agent):
    """Stands for the agent in labelled.py, which would set this process's tracer if imported."""


async def test_labels_go_on_a_workers_spans(temporal, tmp_path):
    store, labels = f"sqlite:///{tmp_path}/agents.db", {"tenant": "acme"}
    lead = agent(agents=[delegate_to(Reader, queue="labelled")])
    with workers_on(temporal, store, "labelled", file=Path(__file__).with_name("labelled.py")):
        async with Orchestrator(store=store, temporal=temporal) as orc:
            below = await orc.eval(lead, "AgentTool.call(Reader, 1):unwrap()", labels=labels)
            submitted = await orc.submit(Reader, 1, queue="labelled", labels=labels)
            assert (below.unwrap(), (await submitted.result()).unwrap()) == ("acme", "acme")


async def test_a_submitted_run_is_listed_as_it_proceeds(orc, notes):
    labels = {"test": notes.context["folder"]}

    async def listed():
        states = ("queued", "running", "interrupted", "ok")
        return [state for state in states if await orc.conversations(labels=labels, state=state)]

    script = "wait_for('go'); finish(1)"
    run = await orc.submit(Puppet, script, queue="east", labels=labels, context=notes.context)
    await notes.until("waiting for go")
    assert await listed() == ["running"]
    with pytest.raises(ConversationBusy, match="is in use"):
        await orc.delete(run.id)
    notes.release("go")
    assert await run.result()
    assert await listed() == ["ok"]


async def test_deleting_a_paused_tree_erases_what_the_workers_had(orc, fleet, new_guests):
    script = call("East", call("West", "kept = 'PRIVATE'; wire(kept)"))
    [request] = (await orc.eval(Puppet, script)).pending
    assert len(new_guests()) == 2
    await orc.delete(request.conversation)
    assert "PRIVATE" not in repr(everything_in(fleet.servers["store"]))
    await until(lambda: not new_guests())


async def test_what_a_worker_spends_counts_towards_max_cost(orc, tmp_path):
    limits = {
        "budget": Budget(rates={"input": 10_000, "output": 10_000}),  # $0.10 a request
        "rate_limit": RateLimit(key=str(tmp_path), window=3600, max_cost=0.2),
    }
    outcomes = [await orc.eval(Puppet, call("East", "finish(1)"), **limits) for _ in range(3)]
    assert [outcome.ok for outcome in outcomes] == [True, True, False]
    assert outcomes[2].reason.violations == ["max_cost"]
