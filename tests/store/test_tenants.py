"""Conversations are labelled, listed and erased."""

import re
from datetime import UTC, datetime

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from temporalio.client import Client

from orchestrator import ConfigError, ConversationBusy, Orchestrator, RateLimit, needs_approval
from orchestrator._store.store import Store
from orchestrator.testing import code
from tests.agents import Broken, Echo, Held, Shout, agent
from tests.processes import alive, guests, until
from tests.store import archive
from tests.store.helpers import child, command, everything_in, kill, runs, sql

ACME = {"tenant": "acme"}


def pay(what: str):
    return f"paid {what}"


def payer(**settings):
    return agent("Payer", code("finish(pay('it'))"), tools=[needs_approval(pay)], **settings)


async def tasks(orc, **filters):
    return [run.task for run in await orc.conversations(**filters)]


def tables_with(store, text):
    return {table for table, rows in everything_in(store).items() if text in repr(rows)}


async def test_a_list_has_the_runs_with_all_the_labels_and_the_latest_first(store):
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Shout, labels=ACME)
        await orc.execute(Shout, "ann's", labels=ACME | {"user": "ann"})
        await orc.execute(Shout, "another ann's", labels={"tenant": "☃'%", "user": "ann"})
        await orc.eval(agent(agents=[Shout]), "AgentTool.call(Shout, 'below')")
        await chat.call("chat")
        assert len(await tasks(orc)) == 4
        assert await tasks(orc, labels=ACME) == ["chat", "ann's"]
        assert await tasks(orc, labels={"user": "ann", "tenant": "☃'%"}) == ["another ann's"]
        assert await tasks(orc, labels={"user": "acme"}) == []
        [first] = await orc.conversations(limit=1)
    assert (first.id, first.agent, first.labels, first.in_use) == (chat.id, "Shout", ACME, True)


async def test_pages_skip_nothing_even_among_equal_times_and_deletions(store):
    async with Orchestrator(store=store) as orc:
        for n in range(7):
            await orc.execute(Shout, str(n), labels=ACME)
        third = (await orc.conversations())[2]
        assert await tasks(orc, before=third.updated) == list("3210")
        assert await tasks(orc, before=datetime(2020, 1, 1, tzinfo=UTC)) == []
        sql(store, "UPDATE orchestrator_listing SET updated = 5")
        seen, last = [], None
        while page := await orc.conversations(labels=ACME, before=last, limit=3):
            seen += [run.task for run in page]
            await orc.delete((last := page[-1]).id)
    assert sorted(seen) == list("0123456")


async def test_a_run_is_listed_under_its_present_state_only(store):
    states = ["no turn", "running", "paused", "ok", "failed", "cancelled", "interrupted", "queued"]

    async def listed():
        return [state for state in states if await orc.conversations(labels=ACME, state=state)]

    held = Held()
    lead = agent(agents=[held], tools=[needs_approval(pay)])
    async with Orchestrator(store=store) as orc:
        await orc.execute(Broken, "x")
        assert await tasks(orc, state="failed") == ["x"]
        chat = await orc.start(lead, labels=ACME)
        assert await listed() == ["no turn"]
        async with anyio.create_task_group() as group:
            group.start_soon(chat.eval, "AgentTool.call(Held, 'wait')")
            await held.until_waiting()
            assert await listed() == ["running"]
            group.cancel_scope.cancel()
        assert await listed() == ["cancelled"]
        await chat.eval("pay('it')")
        assert await listed() == ["paused"]
        await chat.approve(chat.pending[0].id)
        assert await listed() == ["ok"]


async def test_a_run_whose_process_died_is_interrupted_and_can_be_deleted(store):
    async with Orchestrator(store=store) as orc:
        with child(archive.get_stuck, store) as process:
            await anyio.to_thread.run_sync(process.pipe.recv)
            [run] = await orc.conversations(state="running")
            assert await orc.conversations(state="interrupted") == []
            with pytest.raises(ConversationBusy, match="is in use"):
                await orc.delete(run.id)
            kill(process)
        await (await orc.resume(archive.Shop, run.id, wait=60)).stop()
        assert await orc.conversations(state="running") == []
        assert await tasks(orc, state="interrupted") == ["Sell."]
        await orc.delete(run.id)
        assert await orc.conversations() == []


async def test_a_summary_has_the_usage_and_the_pending_requests_of_the_whole_tree(store):
    lead = agent("Lead", code("AgentTool.call(Payer, 1)"), agents=[payer(tokens=(4, 1))])
    async with Orchestrator(store=store) as orc:
        outcome = await orc.execute(lead, "Go.")
        [run] = await orc.conversations(state="paused")
    assert (run.usage, run.pending) == (outcome.usage, outcome.pending)
    assert run.usage.requests == 2 and not run.in_use
    [data] = await runs(store, "list", "--state", "paused")
    assert data["pending"][0]["arguments"] == {"what": "it"}


async def test_resume_adds_labels_and_changes_none(store):
    async with Orchestrator(store=store) as orc:
        await (chat := await orc.start(Shout, labels=ACME)).stop()
        with pytest.raises(ConfigError, match="another value than 'globex' for the label 'tenant'"):
            await orc.resume(Shout, chat.id, labels={"tenant": "globex"})
        for labels in ({"plan": "free"}, ACME, None):
            await (await orc.resume(Shout, chat.id, labels=labels)).stop()
        with pytest.raises(ConfigError, match="the label 'plan'"):
            await orc.resume(Shout, chat.id, labels={"plan": "paid"})
        [run] = await orc.conversations(labels={"plan": "free"}, state="no turn")
    assert run.labels == ACME | {"plan": "free"}


async def test_labels_go_on_every_span_of_their_run_also_after_a_resume(store):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    lead = agent("Lead", code("finish(AgentTool.call(Payer, 1).value)"), agents=[payer()])
    async with Orchestrator(store=store, tracer_provider=provider) as orc:
        [request] = (await orc.execute(lead, "Go.", labels=ACME)).pending
        assert await (await orc.resume(lead, request.conversation)).approve(request.id)
        await orc.execute(Shout, "a")
    *labelled, last = (
        span.attributes.get("orchestrator.label.tenant") for span in exporter.get_finished_spans()
    )
    assert (set(labelled), last) == ({"acme"}, None) and len(labelled) > 10


async def test_after_a_deletion_the_store_is_as_it_was(store, language):
    script = "id = AgentTool.start_link(Echo).value; kept = AgentTool.call(id, n).value; pay(kept)"
    lead = agent("Lead", code(script), agents=[Echo], tools=[needs_approval(pay)])
    async with Orchestrator(store=store) as orc:
        await orc.execute(Shout, "another tenant's")
        before = everything_in(store)
        given = {"inputs": {"n": "PRIVATE"}, "files": {"a": b"PRIVATE"}, "labels": {"a": "PRIVATE"}}
        chat = await orc.start(lead, language=language, **given)
        assert (await chat.call("PRIVATE")).pending
        with pytest.raises(ConversationBusy, match="is in use"):
            await orc.delete(chat.id)
        await chat.stop()
        assert len(tables_with(store, "PRIVATE")) >= 6
        [(below,)] = sql(store, "SELECT id FROM orchestrator_conversations WHERE id <> run")
        with pytest.raises(ConfigError, match="is a sub-agent"):
            await orc.delete(below)
        await orc.delete(chat.id)
        assert everything_in(store) == before
        with pytest.raises(ConfigError, match="has no conversation"):
            await orc.delete(chat.id)


async def test_a_deletion_ends_the_guests_that_any_orchestrator_kept_for_a_pause(store):
    async def pause():
        before = set(guests())
        [request] = (await orc.execute(payer(), "Go.")).pending
        [kept] = await until(lambda: [g for g in set(guests()) - before if g.status() == "stopped"])
        return request.conversation, kept

    async with Orchestrator(store=store) as orc, Orchestrator(store=store) as other:
        await orc.eval(agent(), "return 1")
        (first, one), (second, two), (_, three) = [await pause() for _ in range(3)]
        await orc.delete(first)
        await other.delete(second)
        await until(lambda: not alive(one) and not alive(two))
        assert alive(three)


async def test_a_run_that_is_deleted_while_it_is_being_resumed_stays_deleted(store, monkeypatch):
    usage_of = Store.usage_of

    async def delete_first(self, id):
        await self.delete(id)
        return await usage_of(self, id)

    monkeypatch.setattr(Store, "usage_of", delete_first)
    async with Orchestrator(store=store) as orc:
        await (chat := await orc.start(Shout)).stop()
        with pytest.raises(ConfigError, match="has no conversation"):
            await orc.resume(Shout, chat.id)
    assert tables_with(store, chat.id) == set()


async def test_a_submitted_run_is_listed_and_is_deleted_from_its_queue(store, temporal):
    async with Orchestrator(store=store, temporal=temporal) as orc:
        waiting = await orc.submit(Shout, "PRIVATE", queue="unserved", labels=ACME)
        cancelled = await orc.submit(Shout, "other", queue="unserved", labels=ACME)
        await cancelled.cancel()
        assert await tasks(orc, labels=ACME, state="queued") == ["PRIVATE"]
        assert await tasks(orc, state=(await cancelled.result()).reason.error) == ["other"]
        with pytest.raises(ConversationBusy, match="was submitted"):
            await orc.resume(Shout, waiting.id, wait=0.1)
        await orc.delete(waiting.id)
        workflow = (await Client.connect(temporal)).get_workflow_handle(waiting.id)
        assert (await workflow.describe()).status.name == "TERMINATED"
    assert tables_with(store, "PRIVATE") == set()


async def test_a_deletion_gives_back_nothing_of_a_rate_limit(store):
    limit = RateLimit(key="PRIVATE", max_agents=1)
    async with Orchestrator(store=store) as orc:
        await (chat := await orc.start(Shout, rate_limit=limit)).stop()
        await orc.delete(chat.id)
        assert tables_with(store, "PRIVATE") == set()
        assert not await orc.execute(Shout, "a", rate_limit=limit)


async def test_the_command_labels_lists_and_deletes(store, tmp_path):
    (script := tmp_path / "a.lua").write_text("return 1")
    for tenant in ("a=b", "other"):
        ran = await command("eval", script, "--store", store, "--label", f"tenant={tenant}")
        assert ran.exit_code == 0
    [run] = await runs(store, "list", "--label", "tenant=a=b")
    assert run["labels"] == {"tenant": "a=b"}
    assert (await command("runs", "delete", run["id"], "--store", store)).exit_code == 0
    again = await command("runs", "delete", run["id"], "--store", store)
    assert again.exit_code == 2 and "has no conversation" in again.stderr
    assert [run["labels"] for run in await runs(store, "list")] == [{"tenant": "other"}]


async def test_prune_keeps_what_is_recent_in_use_or_another_tenants(store, monkeypatch):
    async def prune(*more):
        return (await command("runs", "prune", "--store", store, "--older-than", *more)).stdout

    monkeypatch.setattr("orchestrator._cli.runs._RUNS_PER_TRANSACTION", 2)
    async with Orchestrator(store=store) as orc:
        for _ in range(5):
            await orc.execute(Shout, "old", labels=ACME)
        await orc.execute(Shout, "another's")
        await (await orc.start(Shout, labels=ACME)).call("in use")
        for table in ("listing", "conversations"):
            sql(store, f"UPDATE orchestrator_{table} SET updated = updated - 2 * 86400")
        await orc.execute(Shout, "recent", labels=ACME)
        assert await prune("49h") == "Deleted 0 runs.\n"
        assert (await prune("1.5d", "--label", "tenant=acme")).startswith("Deleted 5 runs. Kept 1,")
        assert await tasks(orc) == ["recent", "in use", "another's"]
    assert await prune("0s") == "Deleted 3 runs.\n"
    assert [name for name, rows in everything_in(store).items() if rows] == [
        "orchestrator_alembic_version"
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prune", "--older-than", "30"], "a number and one of s, m, h and d"),
        (["prune", "--older-than", "-1d"], "a number and one of s, m, h and d"),
        (["prune", "--older-than", "0s", "--label", "acme"], "takes NAME=VALUE"),
        (["prune", "--older-than", "0s", "--label", "="], "a label's name"),
        (["list", "--label", "a=1", "--label", "a=2"], "two values for 'a'"),
    ],
)
async def test_the_command_refuses_bad_filters(tmp_path, arguments, message):
    result = await command("runs", *arguments, "--store", f"sqlite:///{tmp_path}/agents.db")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": "acme"}, "labels must be a map"),
        ({"labels": dict.fromkeys(map(str, range(33)), "")}, "up to 32 names"),
        ({"labels": {"tenant": 7}}, "the label 'tenant' must be a str"),
        ({"labels": {"tenant": None}}, "the label 'tenant' must be a str"),
        ({"labels": {"tenant": "a\0"}}, "printable"),
        ({"labels": {"tenant": "a" * 257}}, "up to 256"),
        ({"labels": {"": "a"}}, "a label's name"),
        ({"state": 1}, "state must be a name"),
        ({"before": "agent_1"}, "before must be the last item"),
        ({"before": float("nan")}, "before must be the last item"),
        ({"limit": 0}, "limit must be a number from 1"),
    ],
)
async def test_bad_arguments_are_named(tmp_path, arguments, message):
    async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
        with pytest.raises(ConfigError, match=re.escape(message)):
            await orc.conversations(**arguments)
        if "labels" in arguments:
            with pytest.raises(ConfigError, match=re.escape(message)):
                await orc.execute(Shout, "a", **arguments)


async def test_the_largest_labels_fit_in_the_index(store):
    wide = "".join(chr(0x20000 + n * 97) for n in range(256))
    async with Orchestrator(store=store) as orc:
        await orc.execute(Shout, "a", labels={wide[-64:]: wide})
        assert await tasks(orc, labels={wide[-64:]: wide}) == ["a"]


async def test_listing_and_deleting_need_a_store():
    async with Orchestrator() as orc:
        assert await orc.execute(Shout, "a", labels=ACME)
        with pytest.raises(ConfigError, match="conversations needs a store"):
            await orc.conversations()
        with pytest.raises(ConfigError, match="delete needs a store"):
            await orc.delete("agent_1")
