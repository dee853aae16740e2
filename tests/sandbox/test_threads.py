"""Sync functions share idle threads, and no call can tell."""

import gc
import subprocess
import sys
import threading
import weakref
from contextvars import ContextVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from sandbox import Limits, Sandbox
from sandbox.embedding import run_in_thread
from tests.processes import both_backends


@both_backends
async def test_calls_in_a_row_share_threads_and_no_context():
    user, threads = ContextVar("user", default="nobody"), set()

    def visit():
        threads.add(threading.current_thread())
        found = user.get()
        user.set("an earlier call")
        return found

    async with Sandbox("python", functions={"visit": visit}) as box:
        assert (await box.run("{visit() for _ in range(50)}")).value == ["nobody"]
        user.set("Ada")
        assert (await box.run("{visit() for _ in range(50)}")).value == ["Ada"]
    assert len(threads) < 50


@both_backends
async def test_functions_that_wait_for_each_other_all_get_threads():
    barrier = threading.Barrier(100)
    for _ in range(2):  # the second round finds idle threads
        arrivals = []

        async def meet(arrivals=arrivals):
            arrivals.append(await run_in_thread(lambda: barrier.wait(60)))

        async with anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(meet)
        assert sorted(arrivals) == list(range(100))


async def test_an_abandoned_thread_gets_no_other_call(language):
    release = threading.Event()
    functions = {"wait": lambda: release.wait(), "quick": lambda: 7}
    async with Sandbox(language, functions=functions, limits=Limits(timeout=60)) as box:
        assert (await box.run("quick()")).value == 7
        assert (await box.run("wait()", timeout=0.2)).error.kind == "timeout"
        assert (await box.run("quick() + quick()")).value == 14
    release.set()


async def test_an_idle_thread_ends():
    thread = await run_in_thread(threading.current_thread)
    await anyio.to_thread.run_sync(thread.join, 60)
    assert not thread.is_alive()
    assert await run_in_thread(lambda: 7) == 7


async def test_an_idle_thread_keeps_no_result_in_memory(monkeypatch):
    class Rows:
        pass

    monkeypatch.setattr("sandbox._host.base.threads._IDLE_SECONDS", 30)
    freed = threading.Event()
    weakref.finalize(await run_in_thread(Rows), freed.set)
    await anyio.lowlevel.checkpoint()
    gc.collect()
    assert await anyio.to_thread.run_sync(freed.wait, 20)


def test_a_forked_child_does_not_wait_for_its_parents_idle_thread():
    program = """
import os, signal, anyio
from sandbox.embedding import run_in_thread
for _ in range(3):
    parent = anyio.run(run_in_thread, os.getpid)
if os.fork() == 0:
    signal.alarm(30)
    print(anyio.run(run_in_thread, os.getppid) == parent)
else:
    os.wait()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100)
    assert result.stdout == b"True\n", result.stderr
