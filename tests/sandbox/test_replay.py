"""What a replay brings back after a guest is gone, and what happens when it cannot."""

import anyio
import pytest

from sandbox import Limits, Sandbox, SandboxError
from sandbox.embedding import MemoryAccount, Suspended, mark, pack_inputs
from tests.processes import SPIN, alive, guests, no_guests, until
from tests.recording import UNREPLAYABLE, Recorder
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
    assert len(handler.calls) == 1 and "count" in session.variables.unsaved


async def test_parking_ends_a_guest_that_has_functions(sessions, language):
    session = sessions.new()
    await session.run(COUNTER[language], Recorder())
    await session.park()
    await no_guests()
    assert await value(session, "count()") == 11
    assert await value(sessions.copy(session), "count()") == 12


async def test_parking_keeps_a_guest_that_the_log_cannot_bring_back(sessions, language):
    await no_guests()
    session = sessions.new()
    for code in (F[language], UNREPLAYABLE[language], "1"):
        await session.run(code, Recorder())
        [process] = guests()
    await session.park()
    assert guests() == [process] and await value(session, "f()") == 1


async def test_a_seeded_generator_outlives_parking(sessions, pick):
    seed, draw = pick(
        ("math.randomseed(1)", "math.random()"),
        ("__import__('random').seed(1)", "__import__('random').random()"),
    )
    session, unparked = sessions.new(), sessions.new()
    for each in (session, unparked):
        await value(each, seed)
        await value(each, draw)
    await session.park()
    assert await value(session, draw) == await value(unparked, draw)


async def test_concurrent_calls_are_replayed_in_the_order_they_ended(sessions, pick, kill):
    async def slow(n):
        await anyio.sleep(0.03 - n / 100)
        return n

    session, handler = sessions.new(), Recorder(slow=slow)
    code = pick(
        """local seen = {}; function order() return seen end
        parallel_map(function(n) local got = slow(n); seen[#seen + 1] = got end, {1, 2, 3})
        parallel_find(slow, {1, 3}); return order()""",
        "def make(): seen = []; return lambda: seen\norder = make()\n"
        "parallel_map(lambda n: order().append(slow(n)), [1, 2, 3])\n"
        "parallel_find(slow, [1, 3]); order()",
    )
    before = (await session.run(code, handler)).value
    await kill(session)
    assert await value(session, "order()") == before and sorted(before) == [1, 2, 3]


@pytest.mark.parametrize("language", ["python"])
async def test_a_long_run_with_imports_and_answers_of_all_sizes_is_replayed(sessions, kill):
    session = sessions.new()
    code = """
sizes = []
for n in range(300):
    sizes.append(len(echo('x' * (300_000 if n % 100 == 7 else n * 10))))
    if n == 150: import doctest
total = lambda total=sum(sizes): total
total()
"""
    before = await value(session, code)
    await kill(session)
    assert await value(session, "total()") == before


async def test_runs_that_failed_or_were_ended_are_replayed_as_far_as_they_got(sessions, pick, kill):
    session = sessions.new()
    define = pick("function {}() return {} end", "def {}(): return {}").format
    for name, stop in (("f", "nope()"), ("g", "finish()")):
        await session.run(f"{define(name, 1)}\n{stop}\n{define(name, 2)}", Recorder())
    await session.run("(", Recorder())
    await kill(session)
    assert await value(session, "f() + g()") == 2


async def test_each_run_is_replayed_with_the_functions_that_it_had(sessions, pick, kill):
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
    await value(session, F[language] + "\n" + F[language].replace("f()", "h()"))
    await value(session, UNREPLAYABLE[language])
    await value(
        session, F[language].replace("f()", "g()") + "\n" + F[language].replace("f()", "h()")
    )
    assert sessions.copy(session).lost_after_restore == ["f"]
    assert (await kill(session)).lost == ["f"]
    assert await value(session, "g() + h()") == 2


async def test_a_difference_falls_back_to_the_snapshot_and_begins_the_log_anew(sessions, language):
    session = sessions.new(setup="rate = 1")
    await value(session, f"{F[language]}\nx = rate + 0")
    other = sessions.copy(session, setup="rate = 2")
    assert other.lost_after_restore == []
    result = await other.run("x", Recorder())
    assert (result.value, result.lost) == (1, ["f"]) and other.log.id != session.log.id
    with pytest.raises(Suspended):
        await other.run("x + ask(1)", Recorder())
    result = await sessions.copy(other, setup="rate = 2").continue_run(Recorder())
    assert (result.value, result.lost) == (2, [])


async def test_nothing_is_replayed_if_the_snapshot_has_everything(sessions, kill):
    session = sessions.new()
    await value(session, "x = echo(1)")
    await kill(session)
    before = session.log
    assert await value(session, "x") == 1 and session.log.id != before.id


async def test_a_view_of_the_log_never_changes(sessions):
    session = sessions.new()
    assert session.log is None
    await value(session, "echo(1)")
    view = session.log
    entries = list(view.entries)
    await value(session, "echo(2)")
    assert session.log.id == view.id and session.log.entries[: view.length] == entries
    session.reset()
    assert session.log is None and view.entries[: view.length] == entries


@pytest.mark.parametrize("language", ["python"])
async def test_a_replay_does_not_count_against_the_timeout(sessions, kill):
    session = sessions.new()
    await value(session, "import time\ntime.sleep(0.2)\nf = lambda n=sum(range(3 * 10**7)): 1")
    await kill(session)
    result = await session.run("f()", Recorder(), timeout=0.15)
    assert (result.value, result.lost) == (1, [])


async def test_a_replay_that_never_ends_is_stopped(sessions, language, pick):
    session = sessions.new(setup="stuck = 0")
    await value(session, F[language] + pick("\nwhile stuck > 0 do end", "\nwhile stuck: pass"))
    result = await sessions.copy(session, setup="stuck = 1").run("1", Recorder())
    assert (result.value, result.lost) == (1, ["f"])


async def test_a_cancelled_replay_loses_nothing(sessions, language, kill, append):
    session = sessions.new(files={})
    await value(session, f"{F[language]}\n{append('a', 1)}")
    await kill(session)
    for seconds in (0, 0.001, 0.002, 0.004, 0.008, 0.016):
        with anyio.move_on_after(seconds):
            await session.run(SPIN[language], Recorder())
    assert await value(session, "f()") == 1 and session.files == {"a": b"1"}


async def test_functions_are_lost_past_the_bound_in_bytes(sessions, language, kill):
    session, big = sessions.new(), Recorder(big=lambda: "x" * 12_000_000)
    await value(session, F[language])
    for _ in range(4):
        await session.run("big()\nx = 1", big)
    assert sum(map(len, session.log.entries)) < 32 * 2**20
    assert (await kill(session)).lost == ["f"]


async def test_functions_are_lost_past_the_bound_in_cpu_time(sessions, language, kill, monkeypatch):
    monkeypatch.setattr("sandbox._host.log.session_log.REPLAY_CPU_TIME", 0.01)
    session = sessions.new()
    await value(session, F[language])
    await value(session, "for i = 1, 2e7 do end" if language == "lua" else "sum(range(10**7))")
    assert (await kill(session)).lost == ["f"]


async def test_a_killed_run_that_overflows_the_log_does_not_cost_the_functions(sessions, language):
    session = sessions.new()
    await value(session, F[language])

    async def cancel():
        scope.cancel()

    for count in (2, 2, 3, 2):
        with anyio.CancelScope() as scope:
            big = Recorder(big=lambda: "x" * 12_000_000, cancel=cancel)
            await session.run("big()\n" * count + "cancel()\n" + SPIN[language], big)
    assert await value(session, "f()") == 1
    assert sum(map(len, session.log.entries)) < 10_000


async def test_a_log_that_brings_back_nothing_stays_short(sessions):
    session, big = sessions.new(), Recorder(big=lambda: "x" * 400_000)
    for _ in range(20):
        await session.run("big()\nx = 1", big)
    assert sum(map(len, session.log.entries)) < 2_000_000


async def test_the_log_gives_way_to_a_call_that_needs_the_memory(sessions, language, pick, kill):
    session, memory = sessions.new(), MemoryAccount(limit=10_000_000)
    handler = Recorder(big=lambda size: "x" * size)
    await session.run(f"{F[language]}\nbig(4000000)\nx = 1", handler, memory=memory)
    assert memory.used > 4_000_000
    result = await session.run(pick("#big(8000000)", "len(big(8000000))"), handler, memory=memory)
    assert result.value == 8_000_000 and memory.used < 100_000
    assert (await kill(session, memory=memory)).lost == ["f"]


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


async def test_closing_stops_a_replay(sessions, language, pick):
    session = sessions.new(setup="stuck = 0")
    await value(session, F[language] + pick("\nwhile stuck > 0 do end", "\nwhile stuck: pass"))
    copy = sessions.copy(session, setup="stuck = 1")
    await session.close()

    async def run():
        with pytest.raises(SandboxError, match="closed"):
            await copy.run("1", Recorder())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await until(lambda: any(guest.cpu_times().user > 0.05 for guest in guests()))
        [guest] = guests()
        await copy.close()
    assert not alive(guest)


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


async def test_the_folder_is_the_hosts_copy_after_a_replay(sessions, language, pick, kill, append):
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


async def test_a_replayed_run_reads_the_files_as_it_did(sessions, pick, kill, append):
    session = sessions.new(files={"a": b"0"})
    await value(session, pick("function f() end", "f = lambda: 0"))
    await kill(session, append("a", "K"))
    read = pick(
        "do local t = io.open('a'):read('a'); function g() return t end end",
        "g = lambda t=open('a').read(): t",
    )
    await value(session, read)
    session.add_files({"a": b"new"})
    assert await value(sessions.copy(session), "g()") == "0K"


async def test_what_a_cancelled_run_wrote_outlives_the_replay(sessions, language, append):
    async def cancel():
        scope.cancel()

    session = sessions.new(files={})
    await value(session, F[language])
    with anyio.CancelScope() as scope:
        await session.run(f"{append('a', 1)}\ncancel()\n{SPIN[language]}", Recorder(cancel=cancel))
    result = await session.run("f()", Recorder())
    assert (result.value, result.files) == (1, {"a": b"1"})


@pytest.mark.parametrize("language", ["python"])
async def test_an_open_file_is_still_the_one_in_the_folder(sessions, kill):
    session = sessions.new(files={})
    await value(session, "log = open('log', 'a'); log.write('1')")
    await kill(session, "log.write('K'); log.flush()")
    await value(session, "log.write('2')")
    assert session.files == {"log": b"1K2"}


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
    await value(session, UNREPLAYABLE["python"])
    await value(session, "df.loc[len(df)] = 3\ntotal = lambda: int(df.a.sum())")
    assert (await kill(session, "df.loc[len(df)] = 100")).lost == ["pd"]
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
