"""A guest is kept while it is healthy. One that replaces it runs no finished snippet again."""

import anyio
import pytest

from sandbox import Limits, Sandbox
from sandbox.embedding import MemoryAccount, Suspended, mark, pack_inputs
from tests.processes import SPIN, alive, guests, no_guests, until
from tests.recording import Recorder
from tests.sandbox.losses import unsavable
from tests.stalls import no_stall

COUNTER = {
    "lua": "do local n = echo(10); function count() n = n + 1; return n end end; print('hi')",
    "python": """
import math
class Counter:
    def __init__(self, n): self.n = n
    def count(self):
        self.n += math.floor(1.5)
        return self.n
count = Counter(echo(10)).count
print('hi')
""",
}
F = {"lua": "function f() return 1 end", "python": "def f(): return 1"}


@pytest.fixture
def kill(language):
    async def kill(session, code="", **options):
        """Have a run end its own guest after `code`, by running out of memory."""
        bomb = "local x = ('x'):rep(2e9)" if language == "lua" else "'x' * 10**10"
        result = await session.run(f"{code}\n{bomb}", Recorder(), **options)
        assert result.error.kind == "memory"
        return result

    return kill


@pytest.fixture
def append(pick):
    return lambda name, text: pick(
        f"do local f = io.open('{name}', 'a'); f:write('{text}'); f:close() end",
        f"open('{name}', 'a').write('{text}')",
    )


async def value(session, code, **options):
    result = await session.run(code, Recorder(), **options)
    assert (result.error, result.lost) == (None, [])
    return result.value


async def test_functions_are_back_as_they_were_before_the_killed_run(sessions, language, kill):
    session, handler = sessions.new(), Recorder()
    await session.run(COUNTER[language], handler)
    for expected in (11, 12, 13):
        result = await session.run("count()", handler)
        assert (result.value, result.output, result.lost) == (expected, "", [])
        assert (await kill(session, "count()")).lost == []
    assert len(handler.calls) == 1


async def test_parking_stops_a_guest_and_keeps_all_that_it_has(sessions, language):
    await no_guests()
    session = sessions.new()
    await value(session, f"{F[language]}\n{unsavable(language, 'g')}")
    [process] = guests()
    await session.park()
    await until(lambda: process.status() == "stopped")
    assert 100_000 < session.idle_memory < 20_000_000 and not session.is_whole
    result = await session.run("g and f()", Recorder())
    assert (result.value, result.replaced, guests(), session.idle_memory) == (
        1,
        False,
        [process],
        0,
    )
    await session.evict()  # it has been used since it was parked
    assert alive(process)


async def test_an_eviction_is_reported_as_a_kill_is(sessions, language):
    session, interface = sessions.new(), Recorder().interface
    await value(session, f"{F[language]}\n{unsavable(language, 'g')}")
    assert await session.prepare(interface) is None
    await session.park()
    await session.evict()
    assert await session.prepare(interface) == (["g"], [])
    first, second = [await session.run("f()", Recorder()) for _ in range(2)]
    assert (first.value, first.lost, first.replaced) == (1, ["g"], True)
    assert (second.lost, second.replaced, await session.prepare(interface)) == ([], False, None)


async def test_a_seeded_generator_outlives_an_eviction(sessions, pick):
    seed, draw = pick(
        ("math.randomseed(1)", "math.random()"),
        ("__import__('random').seed(1)", "__import__('random').random()"),
    )
    session, unparked = sessions.new(), sessions.new()
    for each in (session, unparked):
        await value(each, seed)
        await value(each, draw)
    await session.park()
    await session.evict()
    assert await value(session, draw) == await value(unparked, draw)


async def test_runs_that_failed_or_were_ended_are_saved_as_far_as_they_got(sessions, pick, kill):
    session = sessions.new()
    define = pick("function {}() return {} end", "def {}(): return {}").format
    for name, stop in (("f", "nope()"), ("g", "finish()")):
        await session.run(f"{define(name, 1)}\n{stop}\n{define(name, 2)}", Recorder())
    await session.run("(", Recorder())
    await kill(session)
    assert await value(session, "f() + g()") == 2


async def test_results_outlive_the_functions_that_gave_them(sessions, pick, kill):
    session = sessions.new()
    keep = pick(
        "do local v = {0}(); function get_{0}() return v end end", "get_{0} = lambda v={0}(): v"
    )
    await session.run(keep.format("one"), Recorder(one=lambda: 1))
    await session.run(keep.format("two"), Recorder(two=lambda: 2))
    await kill(session)
    assert await value(session, "get_one() + get_two()") == 3
    assert "'one' is not defined" in (await session.run("one()", Recorder())).error.message


async def test_a_known_loss_is_reported_with_the_kill_and_only_once(sessions, language, kill):
    session = sessions.new()
    await value(session, f"{unsavable(language)}\n{unsavable(language, 'g')}")
    await value(session, "g = 2")
    assert sessions.copy(session).lost_after_restore == ["f"]
    assert (await kill(session)).lost == ["f"]
    assert await value(session, "g") == 2


async def test_a_view_of_the_log_never_changes(sessions):
    session = sessions.new()
    assert session.log is None
    await value(session, "echo(1)")
    view = session.log
    entries = list(view.entries)
    await value(session, "echo(2)")
    assert session.log.id != view.id
    session.reset()
    assert session.log is None and view.entries[: view.length] == entries


async def test_a_finished_snippet_is_not_run_again(sessions, pick, kill):
    await no_guests()
    session = sessions.new()
    clock = pick("os.clock()", "__import__('time').process_time()")
    spin = pick(f"while {clock} < 0.5 do end", f"while {clock} < 0.5: pass")
    await value(session, f"{spin}\n{pick('function f() return 1 end', 'f = lambda: 1')}")
    await kill(session)
    assert await value(session, "f()") == 1
    [process] = guests()
    assert sum(process.cpu_times()[:2]) < 0.25


async def test_a_cancelled_restore_loses_nothing(sessions, language, kill, append):
    session = sessions.new(files={})
    await value(session, f"{F[language]}\n{append('a', 1)}")
    await kill(session)
    for seconds in (0, 0.001, 0.002, 0.004, 0.008, 0.016):
        with anyio.move_on_after(seconds):
            await session.run(SPIN[language], Recorder())
    assert await value(session, "f()") == 1 and session.files == {"a": b"1"}


async def test_functions_outlive_any_amount_of_results(sessions, language, kill):
    session, big = sessions.new(), Recorder(big=lambda: "x" * 12_000_000)
    await value(session, F[language])
    await session.run("big()\n" * 4 + "x = 1", big)
    assert sum(map(len, session.log.entries)) < 10_000
    assert (await kill(session)).lost == [] and await value(session, "f()") == 1


async def test_the_log_holds_no_more_than_two_runs(sessions):
    session, big = sessions.new(), Recorder(big=lambda: "x" * 400_000)
    for _ in range(20):
        await session.run("big()\nx = 1", big)
    assert sum(map(len, session.log.entries)) < 810_000


async def test_the_log_is_evicted_for_a_call_that_needs_the_memory(sessions, language, pick, kill):
    session, memory = sessions.new(), MemoryAccount(limit=10_000_000)
    handler = Recorder(big=lambda size: "x" * size)
    await session.run(f"{F[language]}\nbig(4000000)\nx = 1", handler, memory=memory)
    assert memory.used > 4_000_000
    result = await session.run(pick("#big(8000000)", "len(big(8000000))"), handler, memory=memory)
    assert result.value == 8_000_000 and memory.used < 100_000
    assert (await kill(session, memory=memory)).lost == []


@pytest.mark.parametrize("language", ["lua"])
async def test_a_long_log_does_not_stall_the_event_loop(sessions, kill):
    session = sessions.new(limits=Limits(timeout=None))
    await value(session, "function f() return 1 end")
    await session.run(
        "for i = 1, 10000 do echo(i) end; big()", Recorder(big=lambda: [*range(10**6)])
    )
    async with no_stall():
        assert await value(sessions.copy(session), "#last_calls() + f()") == 10_002
        await session.dump()


async def test_a_large_input_comes_back_as_snippets_left_it(sessions, pick, kill):
    session = sessions.new()
    session.add_inputs(pack_inputs({"big": ["x" * 11_000_000], "small": 1}))
    await value(session, pick("big[2] = small", "big.append(small)"))
    await session.wait_for_snapshot()
    assert sum(map(len, session.log.entries)) < 10_000
    session.add_inputs(pack_inputs({"late": 5}))
    copy = sessions.copy(session)
    assert (await kill(session)).reset == []
    for each in (session, copy):
        result = await each.run(pick("big[2] + late", "big[1] + late"), Recorder())
        assert (result.value, result.reset) == (6, [])


async def test_the_folder_is_the_hosts_copy_in_a_new_guest(sessions, language, pick, kill, append):
    session = sessions.new(files={"a": b"0", "gone": b"", "big": bytes(10**6)})
    await value(session, f"{F[language]}\n{append('a', 1)}\n{append('made', 1)}")
    session.add_files({"b": b"host"})
    await value(session, append("b", 2))
    remove = pick("os.remove('made')", "__import__('os').remove('made')")
    await kill(session, f"{append('a', 'K')}\n{remove}")
    await value(session, append("a", 3))
    expected = {"a": b"01K3", "b": b"host2", "gone": b"", "big": bytes(10**6)}
    copy = sessions.copy(session)
    await kill(session)
    for each in (session, copy):
        result = await each.run("f()", Recorder())
        assert (result.value, result.files, each.files) == (1, {}, expected)
    assert sum(map(len, session.log.entries)) < 10_000


async def test_what_a_cancelled_run_wrote_is_kept(sessions, language, append):
    async def cancel():
        scope.cancel()

    session = sessions.new(files={})
    await value(session, F[language])
    with anyio.CancelScope() as scope:
        await session.run(f"{append('a', 1)}\ncancel()\n{SPIN[language]}", Recorder(cancel=cancel))
    result = await session.run("f()", Recorder())
    assert (result.value, result.files) == (1, {"a": b"1"})


@pytest.mark.parametrize("language", ["python"])
async def test_a_kill_leaves_a_database_with_all_that_was_committed(sessions, kill):
    session = sessions.new(files={})
    connect = "import sqlite3\ndb = sqlite3.connect('a.db')\n"
    insert = "db.execute('insert into t values ({})'); db.commit()".format
    await value(session, f"{connect}db.executescript('pragma journal_mode=wal; create table t(v)')")
    await value(session, insert(1))
    assert (await kill(session, insert(2))).lost == ["db"]
    await value(session, connect + insert(3))
    rows = await sessions.copy(session).run(
        connect + "[*db.execute('select * from t')]", Recorder()
    )
    assert rows.value == [[1], [2], [3]]


async def test_functions_outlive_getting_a_folder(sessions, language):
    session = sessions.new()
    await value(session, F[language])
    session.add_files({"a": b"1"})
    assert await value(session, "f()") == 1 and session.files == {"a": b"1"}


@pytest.mark.parametrize("language", ["python"])
async def test_dataframes_come_out_right(sessions, kill):
    pd = pytest.importorskip("pandas")
    limits = Limits(memory=2**30)
    session = sessions.new(dataframes=True, limits=limits)
    await value(session, "import pandas as pd\ndf = echo(pd.DataFrame({'a': [1, 2]}))")
    await value(session, "df.loc[len(df)] = 3\ntotal = lambda: int(df.a.sum())")
    assert (await kill(session, "df.loc[len(df)] = 100")).lost == []
    assert await value(session, "echo(df); total()") == 6
    with pytest.raises(Suspended):
        await session.run("ask(df)", Recorder())
    result = await sessions.copy(session, dataframes=True, limits=limits).continue_run(Recorder())
    pd.testing.assert_frame_equal(result.value, pd.DataFrame({"a": [1, 2, 3]}))


async def test_a_sandbox_refuses_a_function_that_needs_approval():
    with pytest.raises(ValueError, match="approvals need an agent"):
        Sandbox(functions={"Bank": {"wire": mark(lambda: None, approval=True)}})


def test_a_sandbox_refuses_options_that_it_would_not_apply():
    with pytest.raises(ValueError, match="only an agent applies"):
        Sandbox(functions={"slow": mark(lambda: None, options={"timeout": 1})})
