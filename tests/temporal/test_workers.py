"""Workers that are killed, frozen, full or told to stop."""

import signal
import sys
import time
from contextlib import asynccontextmanager, closing

import anyio
import psutil
import pytest
from temporalio.client import Client

from orchestrator import (
    Budget,
    ConfigError,
    Orchestrator,
    OrchestratorError,
    RateLimit,
    delegate_to,
)
from tests import preloaded, servers
from tests.agents import agent
from tests.processes import SPIN, alive, guests, until
from tests.store.helpers import child, kill, runs, sql
from tests.temporal import team
from tests.temporal.fleet import QUICK_TO_MISS, TEAM, call, workers_on
from tests.temporal.team import Puppet


@asynccontextmanager
async def pool(temporal, store, size=2, options=QUICK_TO_MISS):
    """Start workers on the queue `pool`. Yield an orchestrator, and the workers by process id."""
    with workers_on(temporal, store, *["pool"] * size, options=options) as started:
        async with Orchestrator(temporal=temporal, store=store) as orc:
            yield orc, {worker.pid: worker for worker in started}


async def test_a_run_moves_when_its_worker_is_killed_and_repeats_nothing(temporal, store, notes):
    steps = ["n = 40", "n = n + 1; note('paid'); wait_for('ever')", "note('then'); finish(n + 1)"]
    limits = {"queue": "pool", "context": notes.context, "budget": Budget(max_tokens=30)}
    limits["rate_limit"] = RateLimit(max_agents=1, max_running_agents=1)
    async with pool(temporal, store) as (orc, members):
        handle = await orc.submit(team.Stepper, steps, **limits)
        first = members.pop(await notes.until("waiting for ever"))
        [sandbox] = guests(first)
        first.kill()
        outcome = await handle.result()
        assert (outcome.value, outcome.usage.tokens, alive(sandbox)) == (42, 30, False)
        [second] = members
        assert notes.all() == [
            (first.pid, "paid"),
            (first.pid, "waiting for ever"),
            (second, "then"),
        ]
        told = [node.input for node in outcome.trace.children if node.kind == "model"][-1]
        assert "during this call to wait_for. It may or may not have had effect" in told
        chat = await orc.resume(team.Stepper, handle.id)
        assert (await chat.call("More.")).reason.used == 30
    turns = (await runs(store, "show", handle.id))["trace"]["children"]
    assert [turn["error"] for turn in turns[:2]] == ["interrupted", None]


async def test_what_else_a_killed_worker_had(temporal, database, notes):
    """Four cases share one kill, because Temporal takes five seconds to notice a dead worker.

    They are a long-lived agent, host code, a model's turn, and a submitted run with a timeout.
    """
    lead = agent(
        agents=[delegate_to(each, queue="pool") for each in (Puppet, team.Slow, team.Stepper)]
    )
    options, outcomes = {"context": notes.context, "binding_scope": "conversation"}, {}

    async def run(name, script):
        outcomes[name] = await orc.eval(lead, script, **options)

    async with pool(temporal, database, 1) as (orc, members), anyio.create_task_group() as tasks:
        chat = await orc.start(lead, **options)
        await chat.eval("id = AgentTool.start_link(Puppet).value; AgentTool.call(id, 'n = 41')")
        tasks.start_soon(run, "host code", "AgentTool.call(Slow, 'code').reason.error")
        tasks.start_soon(
            run, "model", """AgentTool.call(Stepper, {"wait_for('model')", "finish(7)"})"""
        )
        waits = ["wait_for('timed')", "wait_for('the rest')"]
        timed = await orc.submit(
            team.Stepper, waits, queue="pool", context=notes.context, budget=Budget(timeout=12)
        )
        for name in ("code", "model", "timed"):
            await notes.until(f"waiting for {name}")
        with workers_on(temporal, database, "pool") as [heir]:
            members.popitem()[1].kill()
            moved = await chat.eval("AgentTool.call(id, 'finish{n + 1, pid()}').value")
            timed_out = await timed.result()
            await until(lambda: len(outcomes) == 2)
    assert moved.value == [42, heir.pid]
    assert (outcomes["model"].value, outcomes["model"].usage.requests) == (["ok", 7], 2)
    assert outcomes["host code"].value == "interrupted"
    assert notes.texts().count("waiting for code") == 1
    assert timed_out.reason.error == "timeout"
    if "waiting for the rest" in notes.texts():
        assert timed_out.usage.requests == 2
        assert timed_out.trace.duration < 12 + 3, "the timeout began anew"
    else:  # on a busy machine, the second worker gets the run too late, and must do nothing
        assert timed_out.usage.requests == 1
        assert timed_out.trace.duration > 12 - 1, "the run was given up while it had time"


async def test_a_worker_that_wakes_after_being_replaced_does_no_more(temporal, database, notes):
    steps = ["AgentTool.call(Here, 1)", "wait_for('go'); note('stale')", "finish(pid())"]
    async with pool(temporal, database) as (orc, members):
        handle = await orc.submit(team.Stepper, steps, queue="pool", context=notes.context)
        frozen = members.pop(await notes.until("waiting for go"))
        frozen.suspend()
        outcome = await handle.result()
        assert [outcome.value] == list(members)
        told = [node.input for node in outcome.trace.children if node.kind == "model"][-1]
        assert "during this call to wait_for. It may or may not have had effect" in told
        notes.release("go")
        frozen.resume()
        await until(lambda: not guests(frozen))
        assert "stale" not in notes.texts()
        assert [(await handle.result()).value] == list(members)


async def test_a_run_and_a_call_outlast_an_outage_of_the_store(temporal, notes):
    lead, values = agent(agents=[delegate_to(team.Stepper, queue="pool")]), []

    async def delegate():
        script = """AgentTool.call(Stepper, {"wait_for('go')", "finish(8)"}).value"""
        values.append((await orc.eval(lead, script, context=notes.context)).value)

    with servers.Postgres() as postgres:
        async with (
            pool(temporal, postgres.new_database(), 1) as (orc, members),
            anyio.create_task_group() as tasks,
        ):
            steps, [worker] = ["wait_for('go')", "finish(7)"], members.values()
            handle = await orc.submit(team.Stepper, steps, queue="pool", context=notes.context)
            tasks.start_soon(delegate)
            await until(lambda: len(notes.texts()) == 2)
            postgres.crash()
            notes.release("go")
            await until(lambda: worker.output().count("cannot be used") >= 4)
            postgres.start()
            values.append((await handle.result()).value)
    assert sorted(values) == [7, 8]


async def test_a_call_that_ten_workers_have_failed_at_is_given_up(temporal, database):
    async with Orchestrator(temporal=temporal, store=database) as orc:
        handle = await orc.submit(team.Here, queue="last")
        sql(database, "UPDATE orchestrator_calls SET takes = 10")
        with workers_on(temporal, database, "last"):
            assert (await handle.result()).reason.error == "interrupted"


async def test_a_call_sends_a_heartbeat_every_five_seconds_and_is_cancelled_between_two(
    orc, fleet, notes
):
    client = await Client.connect(fleet.servers["temporal"])
    run = await orc.submit(Puppet, "wait_for('ever')", queue="east", context=notes.context)
    await notes.until("waiting for ever")
    workflow = client.get_workflow_handle(run.id)
    with anyio.fail_after(30):
        while True:
            [activity] = (await workflow.describe()).raw_description.pending_activities
            if activity.HasField("last_heartbeat_time"):
                break
            await anyio.sleep(0.05)
    assert activity.last_heartbeat_time.ToSeconds() - activity.last_started_time.ToSeconds() >= 5
    await run.cancel()
    await notes.until("gave up on ever")
    await workflow.result()  # it would be cancelled, had a heartbeat brought the news


async def test_asking_the_wrong_temporal_does_a_run_no_harm(orc, fleet, notes):
    script = "wait_for('go'); finish(7)"
    handle = await orc.submit(Puppet, script, queue="east", context=notes.context)
    with servers.temporal() as other:
        async with Orchestrator(**fleet.servers | {"temporal": other.address}) as lost:
            with pytest.raises(OrchestratorError, match="no record of that call"):
                await (await lost.attach(Puppet, handle.id)).result()
    notes.release("go")
    assert (await handle.result()).value == 7


async def call_and_wait(pipe, temporal, store, script, options):
    async with Orchestrator(temporal=temporal, store=store) as orc:
        await orc.eval(Puppet, script, **options)


async def test_a_worker_that_is_cut_off_stops_at_the_deadline_by_itself(tmp_path, notes):
    script, store = call("Pool", "note('on'); " + SPIN["lua"]), f"sqlite:///{tmp_path}/agents.db"
    options = {"sandbox_timeout": 3, "context": notes.context}
    with (
        servers.temporal() as server,
        workers_on(server.address, store, "pool") as [worker],
        child(call_and_wait, server.address, store, script, options) as caller,
    ):
        await notes.until("on")
        cut_off = time.monotonic()
        server.kill()
        # A suspended caller still looks alive to the store, but it cannot cancel the call.
        psutil.Process(caller.pid).suspend()
        await until(lambda: not guests(worker))
        assert time.monotonic() - cut_off < 3 + 1


async def test_the_work_of_a_caller_that_died_is_ended(fleet, notes, new_guests):
    script = call("East", call("West", "wait_for('ever')"))
    options = {"sandbox_timeout": None, "context": notes.context}
    with child(call_and_wait, *fleet.servers.values(), script, options) as caller:
        await notes.until("waiting for ever")
        kill(caller)
    await notes.until("gave up on ever")
    await until(lambda: not new_guests())


async def chat_and_wait(pipe, temporal, store, context):
    async with Orchestrator(temporal=temporal, store=store) as orc:
        chat = await orc.start(Puppet, context=context)
        await chat.eval("id = AgentTool.start_link(East).value")
        pipe.send(chat.id)
        await chat.eval("""AgentTool.call(id, "wait_for('ever')")""")


async def test_a_dead_callers_call_does_not_come_back_to_its_resumed_sub_agent(orc, fleet, notes):
    with child(chat_and_wait, *fleet.servers.values(), notes.context) as caller:
        id = caller.pipe.recv()
        await notes.until("waiting for ever")
    chat = await orc.resume(Puppet, id, context=notes.context)
    client = await Client.connect(fleet.servers["temporal"])
    [(old,)] = sql(fleet.servers["store"], f"SELECT id FROM orchestrator_calls WHERE run = '{id}'")

    async def release_once_the_old_call_is_over():
        await client.get_workflow_handle(old).result()
        notes.release("go")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(release_once_the_old_call_is_over)
        outcome = await chat.eval("""AgentTool.call(id, "wait_for('go'); finish(3)").value""")
    assert outcome.value == 3


async def test_slots_bound_the_work_but_not_the_waiting(temporal, database, notes):
    async with pool(temporal, database, 1, options=["--slots", "1"]) as (orc, _):
        options = {"queue": "pool", "context": notes.context}
        for _ in range(2):
            await orc.submit(team.Slow, "go", **options)
        await until(notes.texts)
        with anyio.move_on_after(1):
            await until(lambda: len(notes.texts()) == 2)
        assert len(notes.texts()) == 1
        notes.release("go")
        three_deep = call("Pool", call("Pool", "finish(1)"))
        trees = [await orc.submit(Puppet, three_deep, **options) for _ in range(4)]
        assert [(await tree.result()).value for tree in trees] == [1] * 4


async def test_sigterm_lets_a_running_call_finish(temporal, database, notes):
    async with pool(temporal, database, 1) as (orc, members):
        [worker] = members.values()
        script = "wait_for('go'); finish('\\27[2Jdone')"
        handle = await orc.submit(Puppet, script, queue="pool", context=notes.context)
        await notes.until("waiting for go")
        worker.send_signal(signal.SIGTERM)
        await until(lambda: "Stopping" in worker.output())
        notes.release("go")
        assert (await handle.result()).value == "\x1b[2Jdone"
        assert worker.wait(30) == 0
        assert [line.split()[:3] for line in worker.output().splitlines()[2:]] == [
            ["agent", "Puppet", "ok"]
        ]


def test_a_worker_says_why_it_cannot_start(temporal, tmp_path):
    (empty := tmp_path / "empty.py").write_text("from tests.agents import Shout")
    nowhere = f"127.0.0.1:{servers.free_port()}"
    for file, address, namespace, message in [
        (empty, temporal, "default", "empty.py defines no agent"),
        (TEAM, nowhere, "default", f"Temporal at {nowhere} cannot be used"),
        (TEAM, temporal, "unmade", "unmade"),
    ]:
        command = [sys.executable, "-m", "orchestrator", "worker", file, "--temporal", address]
        command += ["--queue", "unused", "--store", f"sqlite:///{tmp_path}/agents.db"]
        environment = servers.clean_environment() | {"TEMPORAL_NAMESPACE": namespace}
        done = preloaded.run(command, env=environment)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
        assert message in done.stderr


async def test_a_caller_says_what_is_wrong_with_its_servers(tmp_path, caplog):
    store, nowhere = f"sqlite:///{tmp_path}/agents.db", f"127.0.0.1:{servers.free_port()}"
    with pytest.raises(ConfigError, match="Temporal needs a store"):
        Orchestrator(temporal=nowhere)
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Orchestrator(temporal=f"http://{nowhere}", store=store)
    with pytest.raises(OrchestratorError, match=f"{nowhere} cannot be used: Connection refused$"):
        await Orchestrator(temporal=nowhere, store=store).__aenter__()
    orc = Orchestrator(temporal=nowhere, store=store)
    with closing(orc), pytest.raises(OrchestratorError, match="Connection refused"):
        await orc.eval(Puppet, "AgentTool.call(Here, 1)")
    assert "no worker took" not in caplog.text
