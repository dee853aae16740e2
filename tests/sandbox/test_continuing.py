"""A run that was suspended, or whose host crashed, goes on with no call made twice."""

import anyio
import pytest

from sandbox import Limits, SandboxError
from sandbox.embedding import (
    CallFailed,
    Interface,
    MemoryAccount,
    SuspendCall,
    Suspended,
    pack_inputs,
)
from tests.processes import alive, both_backends, guests, no_guests, until
from tests.recording import UNREPLAYABLE, Recorder, state_of
from tests.sandbox.losses import unsavable

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture(params=["live", "parked", "evicted", "copied"])
def later(request, sessions):
    """Gives the session that goes on: with the same guest, with a new one, or as a new session."""

    async def later(session, **options):
        if request.param in ("parked", "evicted"):
            await session.park()
        if request.param == "evicted":
            await session.evict()
        return sessions.copy(session, **options) if request.param == "copied" else session

    return later


async def suspend(run):
    with pytest.raises(Suspended) as caught:
        await run
    return caught.value


async def test_a_suspended_run_resumes_where_it_was(sessions, later, pick):
    session, first, second = sessions.new(), Recorder(), Recorder()
    await session.run(pick("function twice(n) return 2 * n end", "twice = lambda n: 2 * n"), first)
    code = (
        "a = echo(1)\nprint('before')\nb = ask(20)\nprint('after')\nc = twice(a + b + echo(0))\nc"
    )
    suspended = await suspend(session.run(code, first))
    assert (suspended.calls, suspended.output, first.kills) == ([2], "before\n", 0)
    session = await later(session)
    assert session.unfinished_code == code
    result = await session.continue_run(second)
    assert (result.value, result.output, result.lost) == (42, "after\n", [])
    assert second.made == [(2, "ask", 20, True), (3, "echo", 0, False)]
    assert (first.answered, second.answered, session.unfinished_code) == ([1], [2, 3], None)


async def test_a_run_can_be_suspended_many_times(sessions, later, pick):
    session = sessions.new()
    code = pick(
        "n = 0; for i = 1, 3 do print(i); n = n + ask(i) end; return n",
        "n = 0\nfor i in (1, 2, 3):\n    print(i)\n    n += ask(i)\nn",
    )
    seen = [await suspend(session.run(code, Recorder()))]
    for _ in range(2):
        session = await later(session)
        seen.append(await suspend(session.continue_run(Recorder())))
    assert [(each.calls, each.output) for each in seen] == [([n], f"{n}\n") for n in (1, 2, 3)]
    result = await (await later(session)).continue_run(Recorder())
    assert (result.value, result.output) == (6, "")


@both_backends
async def test_other_calls_end_before_the_run_is_suspended(sessions, later, pick):
    async def slow(value):
        await anyio.sleep(0.02)
        return value

    session, second = sessions.new(), Recorder(slow=slow)
    code = pick(
        "parallel_map(function(n) return n % 2 == 0 and ask(n) or slow(n) end, {1, 2, 3, 4})",
        "parallel_map(lambda n: slow(n) if n % 2 else ask(n), [1, 2, 3, 4])",
    )
    first = Recorder(slow=slow)
    assert (await suspend(session.run(code, first))).calls == [2, 4]
    assert sorted(first.answered) == [1, 3]
    assert (await (await later(session)).continue_run(second)).value == [1, 2, 3, 4]
    assert second.made == [(2, "ask", 2, True), (4, "ask", 4, True)]


async def test_some_calls_can_be_answered_while_others_stay_suspended(sessions, later, pick):
    def only(wanted):
        def ask(value):
            if value != wanted:
                raise SuspendCall
            return value

        return Recorder(ask=ask)

    session = sessions.new()
    await suspend(
        session.run(pick("parallel_map(ask, {1, 2})", "parallel_map(ask, [1, 2])"), only(0))
    )
    session = await later(session)
    assert (await suspend(session.continue_run(only(2)))).calls == [1]
    assert (await (await later(session)).continue_run(only(1))).value == [1, 2]


async def test_a_suspended_call_takes_a_place(sessions, pick):
    session, handler = sessions.new(limits=Limits(max_concurrent_calls=2)), Recorder()
    code = pick("parallel_map(ask, {1, 2, 3})", "parallel_map(ask, [1, 2, 3])")
    assert (await suspend(session.run(code, handler))).calls == [1, 2]
    assert len(handler.calls) == 2


async def test_time_and_random_numbers_are_the_same_after_a_replay(sessions, later, pick):
    session, first = sessions.new(), Recorder()
    await session.run(pick("math.random()", "import random, time, uuid; random.random()"), first)
    make = pick(
        "x = {os.time(), os.clock(), math.random()} for k in pairs{a=1,b=2,c=3} do x[#x+1] = k end",
        "x = [time.time(), random.random(), str(uuid.uuid4()), *{'a', 'b', 'c'}]",
    )
    await suspend(session.run(f"{make}\nask(x)\nx", first))
    assert (await (await later(session)).continue_run(Recorder())).value == first.calls[0].args[0]


@pytest.mark.parametrize("language", ["python"])
async def test_asyncio_resumes_with_its_timeouts_and_cancellations(sessions, later):
    code = """
import asyncio
async def call(function, *args): return await function(*args)
try:
    await asyncio.wait_for(call(hang), 0.02)
except TimeoutError:
    print("gave up")
await asyncio.sleep(0.01)
await asyncio.wait_for(asyncio.gather(call(echo, 1), call(ask, 2)), 10)
"""
    session, second = sessions.new(), Recorder(hang=anyio.sleep_forever)
    suspended = await suspend(session.run(code, Recorder(hang=anyio.sleep_forever)))
    result = await (await later(session)).continue_run(second)
    assert (suspended.output, result.output, result.value) == ("gave up\n", "", [1, 2])
    assert second.made == [(3, "ask", 2, True)]


@pytest.mark.parametrize("language", ["python"])
async def test_the_snippets_clock_stands_still_while_it_is_suspended(sessions, later):
    session = sessions.new()
    code = "import time\nstart = time.monotonic()\nask(1)\ntime.monotonic() - start"
    await suspend(session.run(code, Recorder()))
    await anyio.sleep(0.5)
    assert (await (await later(session)).continue_run(Recorder())).value < 0.4


async def test_an_image_is_reported_once(sessions, later):
    session, inputs = sessions.new(), {"a": PNG + b"\xff1", "b": PNG + b"\xff2"}
    suspended = await suspend(session.run("show(a)\nask(1)\nshow(b)", Recorder(), inputs))
    result = await (await later(session)).continue_run(Recorder())
    assert [[i.data for i in each.images] for each in (suspended, result)] == [
        [inputs["a"]],
        [inputs["b"]],
    ]


async def test_output_resumes_after_a_flood_before_the_suspension(sessions, later, pick):
    session = sessions.new()
    flood = pick("print(('x'):rep(2e6))", "print('x' * 2_000_000)")
    await suspend(session.run(f"{flood}\nask(1)\nprint('after')", Recorder()))
    assert (await (await later(session)).continue_run(Recorder())).output == "after\n"


async def test_parking_keeps_a_suspended_guest_and_an_eviction_ends_it(sessions):
    await no_guests()
    session = sessions.new()
    await suspend(session.run("ask(1)", Recorder()))
    [guest] = guests()
    await session.park()
    await until(lambda: guest.status() == "stopped")
    assert not session.is_whole
    await session.evict()
    assert not alive(guest) and session.unfinished_code == "ask(1)"


@pytest.mark.parametrize("is_concurrent", [False, True])
async def test_a_run_resumes_from_every_moment_that_a_store_could_save(
    sessions, is_concurrent, pick
):
    session, saved = sessions.new(), []

    class Saving(Recorder):
        async def call(self, call):
            saved.append((state_of(session), set(self.answered), call.number))
            await anyio.sleep(0.001 * (call.number % 3))
            return await super().call(call)

        async def on_answered(self, number):
            self.answered.append(number)
            saved.append((state_of(session), set(self.answered), number))

    code = pick(
        "print('hi'); parallel_map(echo, {1, 2, 3, 4})",
        "print('hi')\nparallel_map(echo, [1, 2, 3, 4])",
    )
    if not is_concurrent:
        code = pick(
            "print('hi'); return {echo(1), echo(2), echo(3), (echo(4))}",
            "print('hi')\n[echo(n) for n in (1, 2, 3, 4)]",
        )
    await session.run(code.replace("; parallel", "; return parallel"), Saving())
    assert len(saved) == 8
    for state, answered, begun in saved:
        handler = Recorder()
        result = await sessions.new(**state).continue_run(handler)
        assert (result.value, result.output) == ([1, 2, 3, 4], "hi\n")
        assert [call.number for call in handler.calls] == sorted({1, 2, 3, 4} - answered)
        assert all(call.again for call in handler.calls if call.number <= begun)


async def test_an_error_is_replayed_too(sessions, pick):
    def fail():
        raise CallFailed(KeyError("k"))

    session = sessions.new()
    code = pick(
        "_, e = pcall(fail); ask(1); return e",
        "try: fail()\nexcept KeyError as error: e = f'KeyError: {error}'\nask(1)\ne",
    )
    await suspend(session.run(code, Recorder(fail=fail)))
    result = await sessions.copy(session).continue_run(Recorder(fail=None))
    assert result.value == "KeyError: 'k'"


@pytest.mark.parametrize("is_concurrent", [False, True])
async def test_a_logged_finish_reaches_the_handler_again(sessions, is_concurrent, pick):
    session, handler = sessions.new(), Recorder(hang=None)
    code = "x = 1\nfinish(7)\nx = 2"
    if is_concurrent:
        code = pick(
            "x = 1; parallel_map(function(f) f(7) end, {hang, finish}); x = 2",
            "x = 1\nparallel_map(lambda f: f(7), [hang, finish])\nx = 2",
        )
    await session.run(code, Recorder(hang=anyio.sleep))
    before_its_end = session.log._replace(length=session.log.length - 1)
    other = sessions.new(log=before_its_end)
    assert (await other.continue_run(handler)).error is None
    assert handler.made == [(1 + is_concurrent, "finish", 7, True)]
    assert (await other.run("x", handler)).value == 1


async def test_a_new_run_abandons_the_unfinished_one(sessions, later, pick):
    session, handler = sessions.new(), Recorder()
    await session.run(pick("x = 1; function f() return x end", "x = 1\nf = lambda: x"), handler)
    await suspend(session.run("x = 2\nask(1)", handler))
    session = await later(session)
    result = await session.run("f()", handler)
    assert (result.value, result.lost, len(handler.calls)) == (1, [], 1)


async def test_an_abandoned_run_cannot_be_continued(sessions):
    session, handler = sessions.new(), Recorder()
    await suspend(session.run("ask(1)", handler))
    await session.abandon_run()
    assert session.unfinished_code is sessions.copy(session).unfinished_code is None
    assert (await session.continue_run(handler)).error.kind == "crashed"
    assert len(handler.calls) == 1


async def test_a_run_does_not_resume_without_a_function_that_it_uses(sessions, later):
    session, fewer = sessions.new(), Recorder()
    fewer.interface = Interface({"ask": None})
    await session.run("x = 1", Recorder())
    await suspend(session.run("x = 2\nask(1)\necho(2)", Recorder()))
    session = await later(session)
    error = (await session.continue_run(fewer)).error
    assert (error.kind, fewer.calls) == ("crashed", [])
    assert "echo is no longer provided" in error.message and "ask (call 1)" in error.message
    assert (await session.run("x", fewer)).value == 1


async def test_a_run_resumes_without_a_function_that_it_does_not_use(sessions, later):
    session = sessions.new()
    await suspend(session.run("ask(1)", Recorder(other=None)))
    assert (await (await later(session)).continue_run(Recorder())).value == 1


@pytest.mark.parametrize(
    ("observed", "problem"),
    [
        ("echo(read())", "went differently at call 1"),
        ("print(read())", "printed something else"),
        ("print(('x'):rep(6e5) .. read())", "printed something else"),
        ("show(png .. read())", "went differently at call 1"),
    ],
)
async def test_a_difference_is_noticed_before_any_call(sessions, pick, observed, problem):
    session, handler = sessions.new(files={"a": b"1"}), Recorder()
    read = pick(
        "function read() return io.open('a'):read('a') end", "read = lambda: open('a').read()"
    )
    await session.run(f"x = 1\n{read}", handler, {"png": PNG + b"\xff"})
    in_python = observed.replace("('x'):rep(6e5)", "'x' * 600_000").replace("..", "+")
    observed = pick(observed, in_python.replace("png + read()", "png + read().encode()"))
    await suspend(session.run(f"x = 2\n{observed}\nask(1)", Recorder()))
    other = sessions.copy(session, files={"a": b"2"})
    error = (await other.continue_run(handler)).error
    assert (error.kind, handler.calls) == ("crashed", [])
    assert problem in error.message and "not ended: ask (call" in error.message
    assert (await other.run("x", handler)).value == 1


@pytest.mark.parametrize("changed", [{"setup": "rate = 2"}, {"modules": {"extra": ""}}])
async def test_a_snippet_does_not_resume_under_other_helper_code(sessions, changed):
    session, handler = sessions.new(setup="rate = 1"), Recorder()
    await suspend(session.run("x = rate\nask(1)\necho(x)", Recorder()))
    error = (
        await sessions.copy(session, **{"setup": "rate = 1"} | changed).continue_run(handler)
    ).error
    assert "setup or its modules have changed" in error.message and handler.calls == []


@pytest.mark.parametrize("is_before_the_call", [True, False])
async def test_a_snippet_cannot_catch_the_loss_of_a_variable(
    sessions, language, pick, is_before_the_call
):
    session, handler = sessions.new(), Recorder()
    await session.run(unsavable(language), handler)
    use = pick(
        "ok = pcall(function() assert(f) end)",
        "try: ok = bool(f)\nexcept BaseException: ok = False",
    )
    steps = [use, "ask(1)"] if is_before_the_call else ["ask(1)", use]
    await suspend(session.run("\n".join([*steps, "echo(ok)"]), Recorder()))
    result = await sessions.copy(session).continue_run(handler)
    assert "it needs f, which was lost" in result.error.message and result.lost == ["f"]
    assert [call.name for call in handler.calls] == ([] if is_before_the_call else ["ask"])


async def test_a_snippet_resumes_beside_a_lost_variable_that_it_only_sets(sessions, language):
    session = sessions.new()
    await session.run(f"{unsavable(language)}\n{unsavable(language, 'g')}", Recorder())
    await suspend(session.run("f = 1\nf = f + ask(1)\nf", Recorder()))
    assert (await sessions.copy(session).continue_run(Recorder())).value == 2


async def test_files_and_inputs_that_come_during_a_suspension_are_for_the_next_run(
    sessions, later, pick
):
    session = sessions.new(files={"a": b"old"})
    session.add_inputs(pack_inputs({"n": 1}))
    read = pick("{n, io.open('a'):read('a')}", "[n, open('a').read()]")
    await suspend(session.run(f"seen = {read}\nask(1)\nseen", Recorder()))
    session.add_files({"a": b"new"})
    session.add_inputs(pack_inputs({"n": 2}))
    session = await later(session)
    assert (await session.continue_run(Recorder())).value == [1, "old"]
    assert (await session.run(read, Recorder())).value == [2, "new"]


@pytest.mark.parametrize("before", ["UNREPLAYABLE", "big()\nbig()\nbig()"])
async def test_open_calls_are_made_although_their_snippet_cannot_resume(
    sessions, language, pick, before
):
    def only(wanted):
        def ask(value):
            if value != wanted:
                raise SuspendCall
            made.append(value)
            return value * 10

        return Recorder(ask=ask, big=lambda: "x" * 12_000_000)

    session, made = sessions.new(), []
    both = pick("parallel_map(ask, {1, 2})", "parallel_map(ask, [1, 2])")
    before = before.replace("UNREPLAYABLE", UNREPLAYABLE[language])
    await suspend(session.run(f"{before}\n{both}\necho(0)", only(0)))
    session = sessions.copy(session)
    assert len((await suspend(session.continue_run(only(2), make_open_calls=True))).calls) == 1
    session, last = sessions.copy(session), only(1)
    error = (await session.continue_run(last, make_open_calls=True)).error
    assert (error.kind, made, len(last.calls)) == ("crashed", [2, 1], 1)
    assert "carried out without it: ask" in error.message and session.unfinished_code is None
    calls = (await session.run("last_calls()", Recorder())).value
    assert [(call["args"], call["answer"]) for call in calls] == [([1], 10), ([2], 20)]


@pytest.mark.parametrize("language", ["python"])
async def test_an_open_call_whose_arguments_outgrow_the_log_is_made(sessions):
    pytest.importorskip("pyarrow")
    session = sessions.new(dataframes=True)
    await suspend(session.run("import numpy\nask(numpy.ones(5_000_000))", Recorder()))
    handler = Recorder(ask=lambda array: int(array.sum()))
    other = sessions.copy(session, dataframes=True)
    await other.continue_run(handler, make_open_calls=True)
    assert (await other.run("last_calls()[0]['answer']", handler)).value == 5_000_000


async def test_open_calls_that_are_made_without_their_snippet_have_its_timeout(sessions, language):
    session, handler = sessions.new(), Recorder(ask=lambda _: anyio.sleep_forever())
    await suspend(session.run(f"{UNREPLAYABLE[language]}\nask(1)", Recorder()))
    result = await sessions.copy(session).continue_run(handler, timeout=0.05, make_open_calls=True)
    assert (result.error.kind, handler.kills) == ("timeout", 1)
    assert "begun and not ended: ask (call 1)" in result.error.message


async def test_a_cancelled_replay_leaves_the_run_unfinished(sessions, pick):
    session = sessions.new(files={"stuck": b""})
    wait = pick(
        "while io.open('stuck'):read('a') ~= '' do collectgarbage() end",
        "while open('stuck').read(): pass",
    )
    await suspend(session.run(f"{wait}\nx = ask(1)\nx", Recorder()))
    copy = sessions.copy(session, files={"stuck": b"yes"})
    await session.close()
    await no_guests()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(copy.continue_run, Recorder())
        await until(lambda: any(sum(guest.cpu_times()[:2]) > 0.05 for guest in guests()))
        tasks.cancel_scope.cancel()
    await no_guests()
    assert copy.unfinished_code

    async def resume():
        with pytest.raises(SandboxError, match="closed"):
            await copy.continue_run(Recorder())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(resume)
        await until(lambda: any(sum(guest.cpu_times()[:2]) > 0.05 for guest in guests()))
        [guest] = guests()
        await copy.close()
    assert not alive(guest)


@pytest.mark.parametrize("language", ["python"])
async def test_a_long_run_with_imports_and_answers_of_all_sizes_is_replayed(sessions):
    session = sessions.new()
    code = """
sizes = []
for n in range(300):
    sizes.append(len(echo('x' * (300_000 if n % 100 == 7 else n * 10))))
    if n == 150: import doctest
ask(0) + sum(sizes)
"""
    await suspend(session.run(code, Recorder()))
    assert (await sessions.copy(session).continue_run(Recorder())).value == 1_345_290


async def test_code_can_be_checked_while_a_run_is_suspended(sessions):
    session, handler = sessions.new(), Recorder()
    await suspend(session.run("ask(1)", handler))
    assert [error.kind for error in await session.check("(", handler.interface)] == ["syntax"]
    assert (await session.continue_run(handler)).value == 1


async def test_an_append_is_made_once(sessions, later, pick):
    def append(text):
        return pick(
            f"do local f = io.open('a', 'a'); f:write('{text}'); f:close() end",
            f"_ = open('a', 'a').write('{text}')",
        )

    session = sessions.new(files={"a": b"0"})
    await session.run(append(1), Recorder())
    await suspend(session.run(f"{append(2)}\nask(1)\n{append(3)}", Recorder()))
    session.add_files({"b": b"added meanwhile"})
    session = await later(session)
    assert (await session.continue_run(Recorder())).files == {"a": b"0123"}
    assert session.files == {"a": b"0123", "b": b"added meanwhile"}


async def test_a_run_that_overflows_the_log_resumes_only_in_its_own_guest(sessions):
    session = sessions.new()
    big = Recorder(big=lambda: "x" * 12_000_000)
    await suspend(session.run("big()\nbig()\nbig()\nx = ask(1)\nx", big))
    assert sum(map(len, session.log.entries)) < 10_000
    error = (await sessions.copy(session).continue_run(big)).error
    assert "limit of 32 MB" in error.message and error.message.endswith("ended: ask (call 4)")
    await session.park()
    assert (await session.continue_run(big)).value == 1


async def test_earlier_runs_do_not_use_up_a_runs_room_in_the_log(sessions, pick):
    session = sessions.new()
    big = Recorder(big=lambda: "x" * 12_000_000)
    await session.run(pick("function f() end; big(); big()", "def f(): pass\nbig(); big(); 0"), big)
    await suspend(session.run("big()\nx = ask(1)\nx", big))
    assert (await sessions.copy(session).continue_run(big)).value == 1


async def test_all_memory_is_given_back(sessions, later, pick):
    session, memory = sessions.new(), MemoryAccount(limit=10**8)
    code = pick(
        "parallel_map(ask, {('x'):rep(1e5)})[2]", "parallel_map(ask, ['x' * 100_000]); None"
    )
    await suspend(session.run(code, Recorder(), memory=memory))
    assert memory.used > 200_000
    other = await later(session)
    assert (await other.continue_run(Recorder(), memory=memory)).error is None
    await session.close()
    await other.close()
    assert memory.used == 0
