"""A guest that is between runs does not get to use the CPU."""

import gc

import anyio
import psutil

from sandbox import Sandbox
from sandbox._wire.messages import Done, Saved, frame
from tests.processes import SPIN, alive, guests, no_guests, until


async def until_paused(process):
    await until(lambda: process.status() == psutil.STATUS_STOPPED)


async def test_a_guest_that_says_it_is_done_and_spins_on_is_paused():
    await no_guests()
    lies = [frame(Done("done", saved=Saved(None, []))), frame(Done("done"))]
    boxes = [Sandbox("python", allow_imports=["os"]) for _ in lies]
    for box, lie in zip(boxes, lies, strict=True):
        code = "import os; os.write(63, lie)\n" + SPIN["python"]
        assert (await box.run(code, inputs={"lie": lie})).value == "done"
    first, second = guests()
    await until_paused(first)
    await until_paused(second)
    for box in boxes:
        box.close()
    await no_guests()


async def test_a_stopped_guest_resumes_with_all_that_it_had(language, pick):
    await no_guests()
    box = Sandbox(language)
    await box.run(pick("function f() return #big end", "def f(): return len(big)"))
    await box.run(pick("big = ('x'):rep(5e6)", "big = 'x' * 5_000_000"))
    await until_paused(*guests())
    result = await box.run("f()")
    assert (result.value, result.error, result.lost) == (5_000_000, None, [])
    box.close()


async def test_a_guest_that_waits_long_for_the_host_is_not_idle():
    await no_guests()

    async def outlast_an_idle_guest():
        async with Sandbox("python") as idle:
            await idle.run("1")
            await until_paused(next(each for each in guests() if each.name() == "sandbox-python"))

    async with Sandbox("lua", functions={"wait": outlast_an_idle_guest}) as box:
        await box.run("1")
        with anyio.fail_after(20):
            assert (await box.run("wait(); return 2")).value == 2


async def test_a_paused_guest_ends_when_its_sandbox_is_collected():
    await no_guests()
    box = Sandbox("lua")
    await box.run("1")
    [process] = guests()
    await until_paused(process)
    del box
    gc.collect()
    await until(lambda: not alive(process))
