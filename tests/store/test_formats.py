"""A store from any earlier release still opens, and one from a later release is left alone."""

import hashlib
import shutil

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from temporalio.client import Client

from orchestrator import Orchestrator, OutcomeError, RateLimit, StoreError
from orchestrator._store import format, tables
from orchestrator.testing import ScriptedModel
from tests.agents import Shout
from tests.store import archive
from tests.store.helpers import command, connected, everything_in, runs, said, sql, walk
from tests.temporal.fleet import workers_on


@pytest.fixture
def database(new_database):
    return new_database


@pytest.fixture(params=format.VERSIONS)
def old(request, store, tmp_path, monkeypatch):
    """The URL of a store in each released format, with the data that its release wrote."""
    file = shutil.copy(archive.FORMATS / f"{request.param}.db", tmp_path / "agents.db")
    if not store.startswith("sqlite"):
        with connected(f"sqlite:///{file}") as source, connected(store) as copy:
            with monkeypatch.context() as then:
                then.setattr(format, "VERSIONS", (request.param,))
                format.migrate(copy)
            (found := sqlalchemy.MetaData()).reflect(source)
            for table in found.sorted_tables:
                rows = source.execute(table.select()).mappings().all()
                if rows and table.name != format.VERSION_TABLE:
                    copy.execute(table.insert(), rows)
    return store


async def id_of(store, agent, state="ok"):
    listed = await runs(store, "list")
    [id] = (run["id"] for run in listed if (run["agent"], run["state"]) == (agent.__name__, state))
    return id


async def test_messages_usage_budget_and_trace(old):
    id = await id_of(old, archive.LuaKeeper)
    trace = (await runs(old, "show", id))["trace"]
    assert [node["kind"] for node in walk(trace)].count("model") == 3
    async with Orchestrator(store=old) as orc:
        chat = await orc.resume(
            archive.LuaKeeper, id, model=ScriptedModel("Yes.", repeat=True, tokens=(20, 0))
        )
        (words, image), snippet, _, answer = said(chat.messages)
        assert (words, image.data, answer) == ("Keep this.", archive.IMAGE.data, "Kept.")
        assert snippet == {"code": archive.LUA}
        assert (chat.usage.tokens, chat.usage.cost) == (25, pytest.approx(30e-6))
        assert (await chat.call("Still there?")).value == "Yes."
        assert (await chat.call("And now?")).reason.used == 45


async def test_lua_variables_and_sub_agents(old):
    script = """return {
        data, alias == data, json.encode(map), ring.next == ring, tool == charge, named == Counter,
        outcome:unwrap(), AgentTool.call(id, "Two.").value,
    }"""
    async with Orchestrator(store=old) as orc:
        chat = await orc.resume(archive.LuaKeeper, await id_of(old, archive.LuaKeeper))
        data, *rest = (await chat.eval(script)).unwrap()
    assert data == [1, 2.5, "☃", True, False, None, {"key": b"\xff"}]
    assert rest == [True, "{}", True, True, True, "turn 1", "turn 2"]


@pytest.mark.parametrize("old", format.VERSIONS[1:], indirect=True)
async def test_lua_null_fields(old):
    async with Orchestrator(store=old) as orc:
        chat = await orc.resume(archive.LuaKeeper, await id_of(old, archive.LuaKeeper))
        assert (await chat.eval("return record")).value == {"gone": None}


@pytest.mark.parametrize("old", format.VERSIONS[1:], indirect=True)
async def test_inputs_and_files(old):
    async with Orchestrator(store=old) as orc:
        chat = await orc.resume(archive.Holder, await id_of(old, archive.Holder, "no turn"))
        outcome = await chat.eval("return {n, #text, io.open('a.txt'):read('a')}")
    assert outcome.value == [7, 1000, "given"]


async def test_python_variables(old):
    exec(archive.PYTHON_IMPORTS, names := {})
    async with Orchestrator(store=old) as orc:
        chat = await orc.resume(archive.PythonKeeper, await id_of(old, archive.PythonKeeper))
        found = (await chat.eval("repr(data), alias is data, outcome.unwrap()")).unwrap()
        assert (await chat.eval("AgentTool.call(adder, {'a': 1, 'b': 2}).value")).value == 3
    assert found == [repr(eval(archive.PYTHON_DATA, names)), True, 1]


@pytest.mark.parametrize("old", format.VERSIONS[1:], indirect=True)
async def test_large_variables(old):
    scripts = {
        "lua": "return {rows, tags[true] == rows[7].tags, tags.first}",
        "python": "rows, tags[True] is rows[6]['tags'], tags['first']",
    }
    rows = [{"id": i, "half": i / 2, "tags": [f"t{i}"]} for i in range(1, 501)]
    stored = sql(
        old,
        "SELECT conversation, language FROM orchestrator_variables WHERE conversation IN "
        "(SELECT conversation FROM orchestrator_attachments WHERE kind = 'part')",
    )
    assert sorted(language for _, language in stored) == list(scripts)
    async with Orchestrator(store=old) as orc:
        for id, language in stored:
            chat = await orc.resume(archive.RowKeeper, id, language=language)
            assert (await chat.eval(scripts[language])).unwrap() == [rows, True, {"id": 0}]


async def test_an_interrupted_turn(old):
    model = ScriptedModel("Sorry.", repeat=True)
    async with Orchestrator(store=old) as orc:
        id = await id_of(old, archive.Shop, "interrupted")
        await (await orc.resume(archive.Shop, id, model=model)).call("Well?")
    report = said(model.requests[0].messages)[2]
    assert "- charge [5] -> receipt 17\n" in report and "had effect:\n- hang" in report


@pytest.mark.parametrize("old", format.VERSIONS[:1], indirect=True)
async def test_a_turn_with_no_log_resumes_without_its_snippet(old):
    model = ScriptedModel(lambda request: request.last)
    async with Orchestrator(store=old) as orc:
        id = await id_of(old, archive.Shop, "interrupted")
        outcome = await (await orc.resume(archive.Shop, id, model=model)).continue_turn()
    assert outcome.value.startswith("Error (interrupted)")
    assert [node.kind for node in outcome.trace.children] == ["model"]


@pytest.mark.parametrize("old", format.VERSIONS[1:], indirect=True)
async def test_paused_trees(old):
    ids = [run["id"] for run in await runs(old, "list") if run["agent"] == "Manager"]
    async with Orchestrator(store=old) as orc:
        chats = [await orc.resume(archive.Manager, id) for id in ids]
        values = [(await chat.approve(chat.pending[0].id)).value for chat in chats]
    assert values == [[True, [1, "receipt 17"]]] * 2


async def test_every_run_is_listed_under_its_state(old):
    [(count,)] = sql(old, "SELECT count(*) FROM orchestrator_conversations WHERE id = run")
    async with Orchestrator(store=old) as orc:
        listed = await orc.conversations()
        states = {run.state for run in listed}
        for state in states:
            assert await orc.conversations(state=state) == [r for r in listed if r.state == state]
    assert len(listed) == count and {"ok", "queued", "interrupted"} <= states
    [keeper] = (run for run in listed if run.agent == "LuaKeeper")
    assert (keeper.usage.tokens, keeper.usage.cost) == (25, pytest.approx(30e-6))
    paused = [(run.state, run.pending[0].arguments) for run in listed if run.agent == "Manager"]
    assert paused in ([], [("paused", {"amount": 5})] * 2)  # format 1 had no pauses


@pytest.mark.parametrize("old", format.VERSIONS[2:], indirect=True)
async def test_labels(old):
    assert [run["agent"] for run in await runs(old, "list", "--label", "tenant=acme")] == [
        "LuaKeeper"
    ]


async def test_runs_can_be_labelled_and_deleted(old):
    id = await id_of(old, archive.PythonKeeper)
    async with Orchestrator(store=old) as orc:
        await (await orc.resume(archive.PythonKeeper, id, labels={"tenant": "new"})).stop()
        assert [run.id for run in await orc.conversations(labels={"tenant": "new"})] == [id]
        for run in await orc.conversations():
            await orc.delete(run.id)
    left = {table for table, rows in everything_in(old).items() if rows}
    assert left == {"orchestrator_rate_keys", "orchestrator_rate_events", format.VERSION_TABLE}


@pytest.mark.parametrize("old", format.VERSIONS[:2], indirect=True)
async def test_what_a_rate_limit_had_counted_still_counts(old):
    for at, amount in [(2, 30), (1, 10), (2, 20)]:
        sql(
            old,
            "INSERT INTO orchestrator_rate_events (key, at, counter, amount) "
            f"VALUES ('{hashlib.sha256(ascii('archive').encode()).hexdigest()}', {at}, "
            f"'max_tokens', {amount})",
        )
    async with Orchestrator(store=old) as orc:
        for allowed in (60, 61):
            limit = RateLimit(key="archive", window=1e10, max_tokens=allowed)
            assert (await orc.execute(Shout, "a", rate_limit=limit)).ok == (allowed > 60)


async def test_rate_counters(old):
    async with Orchestrator(store=old) as orc:
        with pytest.raises(OutcomeError, match="max_agents"):
            await orc.start(archive.Mirror, rate_limit=archive.ONCE_EVER)


async def test_submitted_runs_that_have_ended_or_still_wait(old, temporal):
    ended, waiting = await id_of(old, archive.Mirror), await id_of(old, archive.Counter, "queued")
    client = await Client.connect(temporal)
    await client.start_workflow("orchestrator.call", args=[waiting, ""], id=waiting, task_queue=old)
    async with Orchestrator(store=old, temporal=temporal) as orc:
        assert (await (await orc.attach(archive.Mirror, ended)).result()).value == {"a": b"\xff"}
        with workers_on(temporal, old, old, file=archive.__file__):
            assert (await (await orc.attach(archive.Counter, waiting)).result()).value == "turn 1"


async def test_the_migrations_give_the_tables_that_the_code_expects(old):
    async with Orchestrator(store=old):
        pass
    with connected(old) as connection:
        options = {"version_table": format.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []


async def test_a_newer_format_is_refused_untouched_also_by_a_process_that_is_running(store):
    refusal = "has format '99', which is newer"
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Shout)
        await chat.call("before")
        sql(store, f"UPDATE {format.VERSION_TABLE} SET version_num = '99'")
        before = everything_in(store)
        with pytest.raises(StoreError, match=refusal):
            await chat.call("after")
    with pytest.raises(StoreError, match=refusal):
        await Orchestrator(store=store).__aenter__()
    assert refusal in (await command("runs", "list", "--store", store)).stderr
    assert everything_in(store) == before


async def test_a_store_shares_a_database_with_other_tables(store):
    sql(store, "CREATE TABLE alembic_version (version_num TEXT)", "CREATE TABLE messages (n INT)")
    sql(store, "INSERT INTO alembic_version VALUES ('theirs')")
    async with Orchestrator(store=store) as orc:
        assert await orc.execute(Shout, "x")
    assert sql(store, "SELECT * FROM alembic_version") == [("theirs",)]
