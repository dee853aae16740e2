"""Async code where CPython is no guide: errors and warnings, deadlines, pauses and adapters."""

import anyio
import pytest

from sandbox import Limits
from sandbox.embedding import Interface, Suspended
from tests.recording import Recorder, Sessions
from tests.sandbox.overlap import Host, value_of


@pytest.fixture
async def host():
    return Host()


@pytest.fixture
async def box(host):
    async with host.sandbox(limits=Limits(timeout=10)) as box:
        await box.run("import asyncio, time; ids = [1, 2, 3]; jobs = [(1, get(1))]")
        yield box


@pytest.mark.parametrize(
    "code",
    [
        "await asyncio.wait_for(jobs[0][1], 60)",
        "await asyncio.wait_for(asyncio.gather(*[job for _, job in jobs]), 60)",
        "async with asyncio.timeout(60): await jobs[0][1]",
        "async def wrapped(job): return await job\nawait asyncio.wait_for(wrapped(jobs[0][1]), 60)",
        "await asyncio.wait([job for _, job in jobs], return_when='FIRST_COMPLETED')",
        "[await each for each in asyncio.as_completed([job for _, job in jobs])]",
        "asyncio.create_task(jobs[0][1])",
        "def f():\n    try: return get(1)\n    finally: pass\nawait asyncio.wait_for(f(), 60)",
        "calls = {n: fail(n) for n in ids}\nfor n, call in calls.items(): await call",
        "calls = [(n, fail(n)) for n in ids]\nawait asyncio.gather(*[c for _, c in calls])",
        "class A:\n    async def one(self, call): await call\nawait A().one(fail(1))",
    ],
)
async def test_a_call_that_was_made_too_early_says_to_wrap_it(box, code):
    assert "Wrap the call in an `async def`" in (await box.run(code)).error.message


@pytest.mark.parametrize(
    "code",
    [
        "from concurrent.futures import wait\nwait([fail(1)])",
        "await jobs[0][1]\nawait fail(1)",
        "await jobs[0][1]\nawait asyncio.to_thread(fail, 1)",
        "async def one(n): return fail(1)\ncalls = [one(1)]\nawait asyncio.gather(*calls)",
    ],
)
async def test_other_errors_of_calls_get_no_such_advice(box, code):
    message = (await box.run(code)).error.message
    assert message.startswith("ValueError: no 1") and "async def" not in message


@pytest.mark.parametrize("items", ["calls", "calls.keys()", "calls.items()", "list(calls)"])
async def test_gathering_a_dict_is_an_error(box, items):
    code = f"calls = {{n: get(n) for n in ids}}\nawait asyncio.gather(*{items})"
    assert "gather(*calls.values())" in (await box.run(code)).error.message


async def test_another_gather_may_take_a_dict(box):
    code = "def gather(*keys): return keys\nawait get(1)\ngather(*{'a': 1})"
    assert await value_of(box, code) == ["a"]


async def test_a_timeout_that_a_plain_call_held_up_is_reported(box):
    # asyncio sets no timer if the time is up before the block begins, as it can be under load.
    result = await box.run("async with asyncio.timeout(1): time.sleep(1.01)")
    assert result.error is None and "a timeout could not interrupt a plain call" in result.output


@pytest.mark.parametrize(
    "code",
    [
        "def f(n): return meet(n)\nawait asyncio.gather(*[f(n) for n in ids])",
        "async def retry(make): return await make()\ndef f(n): return meet(n) if n else 0\n"
        "await asyncio.gather(*[retry(lambda n=n: f(n)) for n in ids])",
        "import asyncio as aio\naio.run(aio.gather(*[meet(n) for n in ids]))",
        "async def one(n): return meet(n)\nparallel_map(one, ids)",
    ],
)
async def test_calls_overlap_through_plain_functions(box, code):
    assert await value_of(box, code) == [10, 20, 30]


async def test_a_returned_call_is_plain_for_a_caller_that_uses_its_value(box):
    code = """
import functools
def f(n): return get(n)
def twice(n): return 2 * f(n)
cached = functools.cache(f)
[await twice(1), await cached(2), cached(2) + 1, sorted(ids, key=lambda n: f(-n))]"""
    assert await value_of(box, code) == [2, 2, 3, [3, 2, 1]]


async def test_asyncio_run_in_a_coroutine_lets_no_other_task_run(box):
    code = """
total = 0
async def inner(n): return await get(n)
async def add(n):
    global total
    total += asyncio.run(inner(n))
await asyncio.gather(*map(add, ids))
[total, asyncio.run(asyncio.gather(get(1), get(2)))]"""
    assert await value_of(box, code) == [6, [1, 2]]


async def test_a_semaphore_bounds_the_coroutines_of_several_loops(box, host):
    code = """
two = asyncio.Semaphore(2)
async def one(n):
    async with two: return await meet(n, 2)
parallel_map(one, range(6))"""
    assert await value_of(box, code) == [0, 10, 20, 30, 40, 50]
    assert host.most_at_once == 2


@pytest.mark.parametrize("call", ["await hang(1)", "hang(1)", "await asyncio.gather(hang(1))"])
async def test_a_cancelled_items_coroutine_cleans_up(box, host, call):
    code = f"""
async def job(n):
    if n == 2: return await after_hang()
    try: {call}
    finally: await get("cleaned up")
parallel_find(job, [1, 2])"""
    assert await value_of(box, code) is True
    assert (host.cancelled, host.made) == ([1], [1, "cleaned up"])


async def test_a_plain_call_that_cleans_up_for_too_long_is_stopped(box, host):
    code = """
async def work():
    try: await asyncio.Event().wait()
    finally: hang(1)
task = asyncio.create_task(work())
await get(2)"""
    assert (await box.run(code)).value == 2
    assert host.cancelled == [1]
    assert await value_of(box, "[task.done(), await get(3)]") == [True, 3]


async def test_a_job_that_is_stopped_half_way_is_reported(box):
    code = "from concurrent import futures\nfutures.ThreadPoolExecutor().submit(hang)\n1 / 0"
    assert "1 job(s) of an executor were stopped" in (await box.run(code)).output


@pytest.mark.parametrize(
    "code",
    [
        "async def work(): hang(1)\nawait asyncio.gather(work())",
        "try: await asyncio.wait_for(asyncio.to_thread(hang, 1), 0.01)\nexcept TimeoutError: pass",
    ],
)
async def test_the_deadline_ends_what_asyncio_cannot(host, code):
    async with host.sandbox(limits=Limits(timeout=0.5)) as box:
        assert (await box.run(f"import asyncio\n{code}")).error.kind == "timeout"
        assert host.cancelled == [1]


@pytest.mark.parametrize("call", ["ask(n)", "asyncio.run(awaiting(n))"])
async def test_no_update_is_lost_across_a_pause_and_a_replay(call):
    code = f"""
import asyncio
total = 0
async def awaiting(n): return await ask(n)
async def add(n):
    global total
    total += {call}
async with asyncio.timeout(60):
    await asyncio.gather(asyncio.to_thread(echo, 0), add(1), add(2))
total"""
    async with Sessions("python") as sessions:
        session = sessions.new()
        with pytest.raises(Suspended):
            await session.run(code, Recorder())
        with pytest.raises(Suspended):
            await (session := sessions.copy(session)).continue_run(Recorder())
        result = await sessions.copy(session).continue_run(last := Recorder())
    assert (result.value, result.output, [call.args for call in last.calls]) == (3, "", [[2]])


async def test_deferred_calls_through_an_adapter_are_cancelled_and_take_little_memory(tmp_path):
    prelude = tmp_path / "prelude.py"
    prelude.write_text("ADAPTERS = {'same': lambda call, host: lambda *args: call(*args)}")
    handler = Recorder(hang=anyio.sleep_forever)
    handler.interface = Interface({"echo": "same", "hang": "same"})
    code = """
import asyncio
try: await asyncio.wait_for(hang(), 0.01)
except TimeoutError: total = sum(await asyncio.gather(*[echo(n) for n in range(3000)]))
total"""
    async with Sessions("python") as sessions:
        session = sessions.new(prelude=prelude, limits=Limits(memory=64 * 2**20))
        assert (await session.run(code, handler)).value == sum(range(3000))


async def test_a_task_group_that_has_ended_says_so(box):
    code = "async with asyncio.TaskGroup() as group: pass\ngroup.create_task(get(2))"
    assert "is finished" in (await box.run(code)).error.message
