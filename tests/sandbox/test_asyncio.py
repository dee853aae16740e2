import pytest

from sandbox import Limits, Sandbox
from sandbox.embedding import EndSnippet, Interface, Session
from tests.sandbox.overlap import Host, value_of


@pytest.fixture
async def host():
    return Host()


@pytest.fixture
async def box(host):
    async with host.sandbox(limits=Limits(timeout=10)) as box:
        await box.run("import asyncio, time; ids = [1, 2, 3]")
        yield box


OVERLAPPING = {
    "a comprehension": "await asyncio.gather(*[meet(n) for n in ids])",
    "a generator": "await asyncio.gather(*(meet(n) for n in ids))",
    "arguments": "await asyncio.gather(meet(1), meet(n=2), meet(3))",
    "map": "await asyncio.gather(*map(meet, ids))",
    "a partial": """
from functools import partial
await asyncio.gather(*[partial(meet, parties=3)(n) for n in ids])""",
    "an imported gather": "from asyncio import gather\nawait gather(*[meet(n) for n in ids])",
    "a variable": "calls = [meet(n) for n in ids]\nawait asyncio.gather(*calls)",
    "three variables": "a = meet(1)\nb, c = meet(2), meet(3)\nawait asyncio.gather(a, b, c)",
    "append": """
calls = []
for n in ids:
    calls.append(meet(n))
await asyncio.gather(*calls) if len(calls) else []""",
    "a dict": "calls = {n: meet(n) for n in ids}\nawait asyncio.gather(*calls.values())",
    "a slice": "calls = [meet(n) for n in ids]\nawait asyncio.gather(*calls[:3])",
    "a loop variable": """
calls = [meet(n) for n in ids]
tasks = [asyncio.create_task(call) for call in calls]
[await task for task in tasks]""",
    "a parameter": """
async def limited(call):
    async with asyncio.Semaphore(): return await call
await asyncio.gather(*[limited(meet(n)) for n in ids])""",
    "parameters with a star": """
async def all_of(limit, *calls):
    async def one(call): return await call
    return await asyncio.gather(*(one(call) for call in calls))
await all_of(3, *[meet(n) for n in ids])""",
    "coroutines that await": """
async def one(n): return await meet(n)
await asyncio.gather(*map(one, ids))""",
    "run": """
async def main():
    calls = [meet(n) for n in ids]
    return await asyncio.gather(*calls)
calls = asyncio.run(main())
calls""",
    "run of a gather": "asyncio.run(asyncio.gather(*[meet(n) for n in ids]))",
    "run beside await": """
async def main(): return await asyncio.gather(*[meet(n) for n in ids])
await get(0)
asyncio.run(main())""",
    "run_until_complete": """
loop = asyncio.new_event_loop()
asyncio.set_event_loop(loop)
values = loop.run_until_complete(asyncio.gather(*[meet(n) for n in ids]))
loop.close()
values""",
    "a runner": """
async def main(): return await asyncio.gather(*[meet(n) for n in ids])
with asyncio.Runner() as runner:
    values = runner.run(main())
values""",
    "a task group": """
async with asyncio.TaskGroup() as group:
    tasks = [group.create_task(meet(n)) for n in ids]
[task.result() for task in tasks]""",
    "as_completed": "sorted([await f for f in asyncio.as_completed([meet(n) for n in ids])])",
    "wait": "sorted(t.result() for t in (await asyncio.wait([meet(n) for n in ids]))[0])",
    "wait_for": "await asyncio.gather(*[asyncio.wait_for(meet(n), 60) for n in ids])",
    "shield": "await asyncio.gather(*[asyncio.shield(meet(n)) for n in ids])",
    "to_thread": "await asyncio.gather(*[asyncio.to_thread(meet, n) for n in ids])",
    "run_in_executor": """
loop = asyncio.get_running_loop()
await asyncio.gather(*[loop.run_in_executor(None, meet, n) for n in ids])""",
    "an async function in parallel_map": """
async def one(n): return await meet(n)
parallel_map(one, ids)""",
    "parallel_map in a coroutine": """
async def some(ns): return parallel_map(meet, ns)
await some(ids)""",
    "a queue": """
queue, values = asyncio.Queue(), []
async def work():
    while True:
        values.append(await meet(await queue.get()))
        queue.task_done()
workers = [asyncio.create_task(work()) for _ in ids]
for n in ids: queue.put_nowait(n)
await queue.join()
for worker in workers: worker.cancel()
sorted(values)""",
    "a coroutine as the value": """
async def main(): return await asyncio.gather(*[meet(n) for n in ids])
main()""",
}


@pytest.mark.parametrize("form", OVERLAPPING)
async def test_calls_overlap(box, form):
    assert await value_of(box, OVERLAPPING[form]) == [10, 20, 30]


async def test_a_semaphore_bounds_the_calls_also_in_a_later_snippet(box, host):
    code = "await asyncio.gather(*map(one, range(4)))"
    setup = """
two = asyncio.Semaphore(2)
async def one(n):
    async with two:
        return await meet(n, 2)
"""
    assert await value_of(box, setup + code) == await value_of(box, code) == [0, 10, 20, 30]
    assert host.most_at_once == 2


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("get(1) + await get(2)", 3),
        ("x = get(1)\n[x + 1, await x]", [2, 1]),
        ("x = get(1)\n[await x, await x]", [1, 1]),
        ("xs = [get(1), get(2)]\n[sum(xs), await asyncio.gather(*xs)]", [3, [1, 2]]),
        ("xs = ys = []\nxs.append(get(1))\nawait asyncio.gather(*xs)\nys", [1]),
        ("ys = []\nxs = ys\nxs.append(get(1))\nawait asyncio.gather(*xs)\nys", [1]),
        ("def f(n): return get(n)\nawait asyncio.gather(f(1), 2, get(get(3)))", [1, 2, 3]),
        ("async def f(x): return x + await x\nawait f(get(1))", 2),
        ("async def f(x): return await x\nf = abs\nf(get(1))", 1),
        ("await get({'a': 1})['a']", 1),
        ("await asyncio.gather()", []),
        ("def run(x): return x + 1\nawait asyncio.sleep(0)\nrun(get(1))", 2),
        ("def gather(*xs): return sum(xs)\nxs = [get(1), get(2)]\nawait gather(*xs)", 3),
        ("x = get(1)\nawait x\n(lambda x=x: x + 1)()", 2),
        (
            "d, xs = {}, []\nfor d['n'] in (1, 2): xs.append(get(d))\nawait asyncio.gather(*xs)",
            [{"n": 1}, {"n": 2}],
        ),
        (
            "[str(x) for x in await asyncio.gather(get(1), fail(2), return_exceptions=True)]",
            ["1", "no 2"],
        ),
    ],
)
async def test_plain_and_awaited_calls_mix(box, code, value):
    assert await value_of(box, code) == value


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("await asyncio.gather([get(n) for n in ids])", "with the star"),
        ("await asyncio.gather(get(n) for n in ids)", "with the star"),
        ("xs = [get(n) for n in ids]\nawait asyncio.gather(xs)", "with the star"),
        ("async def main(): pass\nasyncio.run(main)", "Call it: main(...)"),
        ("async def f(): pass\nget(f())", "Write `await` before it"),
        ("await asyncio.wait(asyncio.sleep(0))", "takes a list"),
        ("await asyncio.open_connection('localhost', 1)", "There is no network"),
        ("await asyncio.create_subprocess_shell('true')", "cannot start a process"),
    ],
)
async def test_what_cannot_work_says_what_to_write(box, host, code, advice):
    assert advice in (await box.run(code)).error.message
    assert host.made == []


async def test_a_deferred_call_is_never_taken_for_its_value(box, host):
    await value_of(box, "x = get(0)\nawait x")
    for use in ("bool(x)", "x == 0", "f'{x}'", "x['a']", "x.keys()"):
        assert "value = await call" in (await box.run(use)).error.message
    assert await value_of(box, "await x") == 0
    assert host.made == [0]


@pytest.mark.parametrize(
    ("code", "warning"),
    [
        ("x = get(1)\nif not ids: await x", "were not made: get() on line 1"),
        ("t = asyncio.create_task(hang())", "1 task(s) had not finished"),
        ("t = asyncio.gather(hang())", "1 task(s) had not finished"),
        ("async def f(): asyncio.create_task(hang())\nasyncio.run(f())", "had not finished"),
        ("async def f(): 1 / 0\nasyncio.create_task(f())\nawait get(1)", "ZeroDivisionError"),
    ],
)
async def test_work_that_is_dropped_is_reported(box, code, warning):
    result = await box.run(code)
    assert result.error is None and warning in result.output


@pytest.mark.parametrize("call", ["await hang(7)", "await (lambda: hang(7))()"])
async def test_cancelling_a_task_cancels_its_call_and_lets_it_clean_up(box, host, call):
    code = f"""
async def work():
    try:
        {call}
    except Exception:
        get("caught")
    finally:
        await get("cleaned up")
task = asyncio.create_task(work())
await after_hang()
task.cancel()
await asyncio.wait([task])
task.cancelled()"""
    assert await value_of(box, code) is True
    assert (host.cancelled, host.made) == ([7], ["cleaned up"])


@pytest.mark.parametrize(
    "code",
    ["await asyncio.wait_for(hang(), 0.01)", "async with asyncio.timeout(0.01): await hang()"],
)
async def test_a_timeout_ends_a_call(box, code):
    error = (await box.run(code)).error
    assert error.message.startswith("TimeoutError") and error.line == 1


async def test_sleepers_wake_in_the_order_of_their_deadlines(box):
    code = """
order = []
async def awaiting(s): await asyncio.sleep(s); order.append(s)
async def blocking(s): await asyncio.to_thread(time.sleep, s); order.append(s)
async def never(): await asyncio.sleep(3600)
start, sleeper = time.monotonic(), asyncio.create_task(never())
await asyncio.gather(blocking(0.1), awaiting(0))
sleeper.cancel()
[order, time.monotonic() - start >= 0.1]"""
    assert await value_of(box, code) == [[0, 0.1], True]


async def test_a_task_that_only_yields_does_not_starve_the_calls(box):
    code = "t = asyncio.create_task(get(1))\nwhile not t.done(): await asyncio.sleep(0)\nt.result()"
    assert await value_of(box, code) == 1


@pytest.mark.parametrize(
    "start",
    [
        "await asyncio.gather(work(), hang())",
        "asyncio.run(work())",
        "async with asyncio.TaskGroup() as g: g.create_task(work()); g.create_task(hang())",
    ],
)
async def test_an_error_points_into_the_task(box, start):
    error = (await box.run(f"async def work():\n    await fail(1)\n{start}")).error
    assert error.line == 2
    assert error.message == "ValueError: no 1\nStack, innermost first:\n  line 2, in work\n  line 3"


async def test_a_deadlock_is_an_error_at_the_line_that_waits(box):
    error = (await box.run("x = 1\nawait asyncio.Event().wait()")).error
    assert (error.kind, error.line) == ("runtime", 2) and "wait forever" in error.message


async def test_no_task_outlives_its_snippet(box, host):
    code = """
log = []
async def work():
    try:
        await hang(1)
    finally:
        log.append("unwound")
task = asyncio.create_task(work())
asyncio.get_running_loop().call_later(0.2, log.append, "timer")
await after_hang()
1 / 0"""
    await box.run(code)
    assert host.cancelled == [1]
    later = "await asyncio.sleep(0.25)\n[log, task.cancelled(), len(asyncio.all_tasks())]"
    assert await value_of(box, later) == [["unwound"], True, 1]


async def test_a_task_that_ignores_cancellation_is_stopped_all_the_same(box):
    code = """
import gc
turns = 0
async def stubborn():
    global turns
    while True:
        try: await asyncio.sleep(3600)
        except: turns += 1
asyncio.create_task(stubborn())
await get(1)"""
    assert (await box.run(code)).value == 1
    assert await value_of(box, "before = turns; gc.collect(); await get(1); turns == before")


class Finishing:
    def __init__(self):
        self.interface = Interface(functions={"finish": None, "get": None, "twice": "twice"})
        self.host = Host()

    async def call(self, call):
        if call.name == "finish":
            raise EndSnippet
        return await (self.host.meet if call.name == "twice" else self.host.get)(*call.args)

    async def on_answered(self, number):
        pass

    def on_kill(self):
        raise AssertionError("the guest was killed")


@pytest.fixture
async def session(tmp_path):
    prelude = tmp_path / "prelude.py"
    prelude.write_text("ADAPTERS = {'twice': lambda call, host: lambda n: 2 * call(n)}")
    session = Session("python", prelude=prelude, limits=Limits(timeout=10))
    yield session
    await session.close()


async def test_calls_through_an_adapter_overlap(session):
    code = "import asyncio\nawait asyncio.gather(*[twice(n) for n in (1, 2, 3)])"
    assert (await session.run(code, Finishing())).value == [20, 40, 60]


@pytest.mark.parametrize(
    "start",
    [
        "await asyncio.gather(waiting(), waiting(True), ending(), return_exceptions=True)",
        "async with asyncio.TaskGroup() as g: g.create_task(waiting()); g.create_task(ending())",
        "parallel_map(lambda f: f(), [waiting, ending])",
        "await asyncio.gather(waiting(), asyncio.to_thread(finish), return_exceptions=True)",
    ],
)
async def test_none_of_a_snippets_code_runs_once_it_is_halted(session, start):
    code = f"""
import asyncio, time
log = []
async def waiting(in_a_job=False):
    asyncio.current_task().add_done_callback(log.append)
    try: await (asyncio.to_thread(time.sleep, 3600) if in_a_job else asyncio.sleep(3600))
    finally: log.append("finally")
async def ending():
    try: await finish()
    except BaseException: log.append("except")
{start}
log.append("after")"""
    assert (await session.run(code, Finishing())).error is None
    assert (await session.run("await get(1)\nlog", Finishing())).value == []


async def test_each_task_has_its_own_context_and_the_top_level_keeps_its_own(box):
    code = """
import contextvars, decimal
name = contextvars.ContextVar("name")
async def one(n):
    inherited = name.get()
    name.set(n)
    with decimal.localcontext(prec=n):
        await meet(n)
        return [inherited, name.get(), str(decimal.Decimal(1) / 3)]
name.set("top")
await asyncio.gather(*map(one, ids))"""
    assert await value_of(box, code) == [["top", 1, "0.3"], ["top", 2, "0.33"], ["top", 3, "0.333"]]
    assert await value_of(box, "name.get()") == "top"


async def test_async_generators_are_closed(box):
    code = """
log = []
async def pages(name):
    try:
        for n in ids: yield await get(n)
    finally:
        log.append(await get(name))
async for page in pages("dropped"): break
kept = pages("kept")
await anext(kept)"""
    assert await value_of(box, code) == 1
    assert await value_of(box, "log") == ["dropped", "kept"]
    code = "async def f():\n    async for _ in pages('last'): break\nasyncio.run(f())\nlog[2:]"
    assert await value_of(box, code) == ["last"]


async def test_the_order_of_tasks_does_not_depend_on_addresses(host):
    code = """
import asyncio
junk, order = [bytes(n * 7 % 300) for n in range(padding)][::3], []
async def one(n): return n
async def stuck(n):
    try: await asyncio.Event().wait()
    finally: order.append(n)
async def main():
    order.extend([await f for f in asyncio.as_completed({one(n) for n in range(30)})])
    done, _ = await asyncio.wait([asyncio.gather(one(n)) for n in range(30)])
    order.extend(task.result() for task in done)
    async with asyncio.TaskGroup() as group:
        for n in range(30): group.create_task(stuck(n))
        group.create_task(fail(1))
try: asyncio.run(main())
except* ValueError: pass
order"""
    orders = []
    for padding in (0, 1000, 7777):
        async with host.sandbox() as box:
            orders.append((await box.run(code, inputs={"padding": padding})).value)
    assert orders[0] == orders[1] == orders[2] and len(orders[0]) == 90


@pytest.mark.parametrize("function", ["get", "plainly"])
async def test_thousands_of_calls_fit_in_little_memory(host, function):
    code = f"""
import asyncio
async def plainly(n): return get(n)
sum(await asyncio.gather(*[{function}(n) for n in range(4000)]))"""
    async with host.sandbox(limits=Limits(memory=64 * 2**20)) as box:
        assert await value_of(box, code) == sum(range(4000))


async def test_exit_in_a_coroutine_ends_the_snippet_quietly(box):
    assert await value_of(box, "await get(1)\nexit()\nget(2)") is None


@pytest.mark.parametrize(
    "code",
    [
        "async def f(): return f.__globals__",
        "async def f():\n    async with x as y: y.__builtins__",
        "async def f():\n    async for x in y.__globals__: pass",
        "await get.__call__.__globals__",
        "asyncio.sleep(0).cr_frame",
        "getattr(asyncio.sleep(0), 'cr_frame')",
        "async def f(): yield\nf().ag_frame",
        "await asyncio.sleep(0)\nasyncio.current_task().get_coro().cr_frame",
        "await asyncio.sleep(0)\nasyncio.current_task().get_stack()[0].f_globals",
        "async def f(): import socket\nawait f()",
        "async def f(): open('x')\nawait f()",
        "import asyncio.subprocess",
        "import greenlet",
    ],
)
async def test_the_policy_holds_in_async_code(box, code):
    assert (await box.run(code)).error.kind == "refused"


async def test_code_from_exec_defers_its_calls_too(box):
    source = "async def f(): return await asyncio.gather(meet(1), meet(2), meet(3))"
    assert await value_of(box, f"exec({source!r})\nawait f()") == [10, 20, 30]


async def test_a_function_in_a_namespace_is_deferred(host):
    async with Sandbox("python", functions={"Orders": {"find": host.meet}}) as box:
        code = "import asyncio\nawait asyncio.gather(*[Orders.find(n) for n in (1, 2, 3)])"
        assert await value_of(box, code) == [10, 20, 30]
