import pytest

from sandbox import Limits, Sandbox
from tests.sandbox.overlap import Host, value_of

IMPORTS = """
import queue, threading, time
from concurrent.futures import *
ids = [1, 2, 3]
"""


@pytest.fixture
async def host():
    return Host()


@pytest.fixture
async def box(host):
    async with host.sandbox(limits=Limits(timeout=10)) as box:
        await value_of(box, IMPORTS)
        yield box


@pytest.mark.parametrize(
    "code",
    [
        "with ThreadPoolExecutor() as pool: values = list(pool.map(meet, ids))",
        "pool = ThreadPoolExecutor(3)\n"
        "values = sorted(f.result() for f in as_completed([pool.submit(meet, n) for n in ids]))",
        "pool = ThreadPoolExecutor(3)\n"
        "values = sorted(f.result() for f in wait([pool.submit(meet, n) for n in ids]).done)",
        "fs = [ThreadPoolExecutor().submit(meet, n) for n in (2, 3)]\n"
        "values = [meet(1), *(f.result() for f in fs)]",
        "fs = [ThreadPoolExecutor().submit(meet, n) for n in ids]\n"
        "while not all(f.done() for f in fs): pass\n"
        "values = [f.result() for f in fs]",
        "import asyncio\n"
        "async def one(n): return await meet(n)\n"
        "values = list(ThreadPoolExecutor().map(lambda n: asyncio.run(one(n)), ids))",
        "import concurrent.futures as cf\n"
        "class Pool(cf.ThreadPoolExecutor): pass\n"
        "values = list(Pool().map(lambda n: parallel_map(meet, [n])[0], ids))",
    ],
)
async def test_jobs_overlap_their_calls(box, code):
    assert await value_of(box, f"{code}\nvalues") == [10, 20, 30]


async def test_max_workers_bounds_the_jobs(box, host):
    code = "list(ThreadPoolExecutor(max_workers=2).map(lambda n: meet(n, 2), range(6)))"
    assert await value_of(box, code) == [0, 10, 20, 30, 40, 50]
    assert host.most_at_once == 2


async def test_an_error_points_into_the_job(box):
    code = "def job(n):\n    return fail(n)\nlist(ThreadPoolExecutor().map(job, ids))"
    error = (await box.run(code)).error
    assert error.line == 2
    assert error.message == "ValueError: no 1\nStack, innermost first:\n  line 2, in job\n  line 3"


@pytest.mark.parametrize("lock", ["Lock()", "RLock()", "Semaphore(1)", "Condition()"])
async def test_a_lock_that_is_held_across_a_call_keeps_other_jobs_out(box, lock):
    code = f"""
lock, total = threading.{lock}, 0
def add(n):
    global total
    with lock:
        total = total + get(n)
list(ThreadPoolExecutor().map(add, ids))
total"""
    assert await value_of(box, code) == 6


@pytest.mark.parametrize("kind", ["Queue(1)", "SimpleQueue()"])
async def test_jobs_can_wait_for_queues_events_and_barriers(box, kind):
    code = f"""
items, go, both = queue.{kind}, threading.Event(), threading.Barrier(2)
def consume():
    both.wait()
    return list(iter(items.get, None))
def produce():
    both.wait(), go.wait()
    for n in ids: items.put(get(n))
    items.put(None)
with ThreadPoolExecutor() as pool:
    consumed = pool.submit(consume)
    pool.submit(produce)
    go.set()
consumed.result()"""
    assert await value_of(box, code) == [1, 2, 3]


async def test_a_sleeping_job_lets_the_others_run(box):
    code = """
pool = ThreadPoolExecutor()
first = next(as_completed([pool.submit(time.sleep, 3600), pool.submit(get, 1)]))
pool.shutdown(wait=False)
first.result()"""
    result = await box.run(code)
    assert result.value == 1 and "1 job(s) of an executor were stopped" in result.output


async def test_a_wait_can_time_out_and_a_waiting_job_can_be_cancelled(box, host):
    code = """
pool = ThreadPoolExecutor(1)
running, waiting = pool.submit(hang, 1), pool.submit(get, 2)
after_hang()
try: running.result(timeout=0.01)
except TimeoutError: states = [running.cancel(), waiting.cancel()]
pool.shutdown(wait=False)
states"""
    assert (await box.run(code)).value == [False, True]
    assert (host.cancelled, host.made) == ([1], [])


@pytest.mark.parametrize(
    "code",
    [
        "queue.Queue().get()",
        "lock = threading.Lock(); lock.acquire(); lock.acquire()",
        "with ThreadPoolExecutor(1) as p: p.submit(lambda: p.submit(get, 1).result()).result()",
        "parallel_map(lambda n: threading.Event().wait(), ids)",
    ],
)
async def test_a_deadlock_is_an_error_at_once(box, code):
    error = (await box.run(code)).error
    assert (error.kind, error.line) == ("runtime", 1) and "wait forever" in error.message
    assert await value_of(box, "parallel_map(get, ids)") == [1, 2, 3]


async def test_a_snippet_that_ends_finishes_its_jobs_and_keeps_its_executor(box, host):
    await value_of(box, "pool = ThreadPoolExecutor(1)\nfor n in ids: pool.submit(get, n)")
    assert host.made == [1, 2, 3]
    assert await value_of(box, "pool.submit(get, 4).result()") == 4


async def test_a_snippet_that_fails_cancels_its_jobs(box, host):
    code = """
pool = ThreadPoolExecutor(1)
a, b = pool.submit(hang, 1), pool.submit(get, 2)
after_hang()
1 / 0"""
    assert "ZeroDivisionError" in (await box.run(code)).error.message
    assert await value_of(box, "[a.done(), b.cancelled()]") == [True, True]
    assert (host.cancelled, host.made) == ([1], [])


async def test_jobs_that_never_start_are_reported(box):
    code = "p = ThreadPoolExecutor(1); p.submit(hang); p.submit(get, 1); p.shutdown(wait=False)"
    assert "1 job(s) of an executor had not started" in (await box.run(code)).output


async def test_each_worker_has_its_own_thread_and_decimal_context(box):
    code = """
import decimal
local = threading.local()
def set_up(): local.name = threading.current_thread().name
def job(n):
    local.n = decimal.getcontext().prec = n
    meet(n)
    return [local.name, local.n, decimal.getcontext().prec]
[list(ThreadPoolExecutor(3, "w", set_up).map(job, ids)), decimal.getcontext().prec]"""
    assert await value_of(box, code) == [[["w_0", 1, 1], ["w_1", 2, 2], ["w_2", 3, 3]], 28]


async def test_an_initializer_that_fails_breaks_the_executor(box):
    code = "ThreadPoolExecutor(initializer=lambda: fail(1)).submit(get, 1).result()"
    assert (await box.run(code)).error.message.startswith("BrokenThreadPool")


async def test_a_cancelled_task_that_keeps_retrying_makes_no_more_calls(box, host):
    code = """
def job(n):
    if n == 2: return after_hang()
    while True:
        try: hang(1); get("went on")
        except: pass
parallel_find(job, [1, 2])"""
    assert await value_of(box, code) is True
    assert (host.cancelled, host.made) == ([1], [])


async def test_the_order_of_futures_does_not_depend_on_addresses(host):
    code = f"""{IMPORTS}
junk = [bytes(n * 7 % 300) for n in range(padding)][::3]
fs = [ThreadPoolExecutor().submit(int, n) for n in range(40)]
[f.result() for f in [*as_completed(fs), *wait(fs).done]]"""
    orders = []
    for padding in (0, 1000, 7777):
        async with host.sandbox() as box:
            orders.append((await box.run(code, inputs={"padding": padding})).value)
    assert orders[0] == orders[1] == orders[2] and len(orders[0]) == 80


async def test_a_process_pool_is_refused_with_the_alternative(box):
    error = (await box.run("ProcessPoolExecutor()")).error
    assert error.kind == "refused" and "Use ThreadPoolExecutor" in error.message


async def test_sleep_can_still_be_patched(box):
    code = """
from unittest import mock
with mock.patch("time.sleep") as sleep: time.sleep(3600)
[sleep.call_count, time.sleep(0), time.sleep is sleep]"""
    assert await value_of(box, code) == [1, None, False]
    wrapped = "usual = time.sleep\ntime.sleep = lambda seconds: usual(0)\ntime.sleep(3600)"
    assert await value_of(box, wrapped) is None


async def test_a_snippets_function_or_a_tool_comes_before_the_built_in_one():
    async with Sandbox("python", functions={"parallel_find": lambda: "the tool"}) as box:
        code = "def parallel_map(): return 'its own'\n[parallel_map(), parallel_find()]"
        assert await value_of(box, code) == ["its own", "the tool"]


async def test_a_package_keeps_its_real_threads_and_they_can_call_the_host(host):
    code = f"""{IMPORTS}
import _thread
# This looks the class up as a package would, from code that is not the snippet's.
import pkgutil
real_pool = pkgutil.resolve_name("concurrent.futures:ThreadPoolExecutor")(2)
def in_thread(n): return [meet(n, 1), _thread.get_ident() != main]
main, handed_over = _thread.get_ident(), queue.Queue()
threading.Thread(target=lambda: handed_over.put(parallel_map(get, ids))).start()
[parallel_map(lambda n: [real_pool.submit(in_thread, n).result(), get(n)], ids),
 ThreadPoolExecutor().submit(handed_over.get).result(),
 ThreadPoolExecutor().submit(_thread.get_ident).result() == main]"""
    async with host.sandbox(allow_imports=["anyio"], limits=Limits(timeout=20)) as box:
        assert await value_of(box, code) == [
            [[[n * 10, True], n] for n in (1, 2, 3)],
            [1, 2, 3],
            True,
        ]
