"""The limits on one run's time, and the host's measurements of it."""

import math
import time

import anyio
import pytest

from sandbox import Limits, Result, Sandbox
from tests.processes import LONG_C_CALL, SPIN, both_backends, guests, no_guests, wait_until

MB = 2**20


def burn(language, seconds):
    return {
        "lua": f"local stop = os.clock() + {seconds}; while os.clock() < stop do end\n",
        "python": f"import time; stop = time.process_time() + {seconds}\n"
        "while time.process_time() < stop: pass\n",
    }[language]


def fill(language, size):
    return {"lua": f"x = ('x'):rep({size})\n", "python": f"x = 'x' * {size}\n"}[language]


async def test_a_timeout_is_for_one_run(box, language):
    error = (await box.run(SPIN[language], timeout=0.02)).error
    assert str(error) == "the snippet ran past its timeout of 0.02 s"
    assert (await box.run(burn(language, 0.05))).error is None


def test_a_run_can_have_longer_than_the_limits_give(language):
    with Sandbox(language, limits=Limits(timeout=0.001)) as box:
        assert box.run_sync(burn(language, 0.02), timeout=math.inf).error is None


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "1", True])
async def test_bad_seconds_are_refused(lua, seconds):
    with pytest.raises(ValueError, match="timeout must be seconds above 0"):
        await lua.run("1", timeout=seconds)
    with pytest.raises(ValueError, match="cpu must be seconds above 0"):
        Limits(cpu=seconds)


@both_backends
@pytest.mark.parametrize("code", [SPIN, LONG_C_CALL], ids=["loop", "native"])
async def test_the_cpu_limit_kills_the_run(language, code):
    async with Sandbox(language, limits=Limits(cpu=0.1, timeout=None)) as box:
        await box.run("kept = 1")
        result = await box.run("print('a')\n" + code[language])
        assert result.error.kind == "timeout" and "0.1 s of CPU time" in result.error.message
        assert result.output == "a\n" and 0.1 < result.cpu_time < 0.5
        await no_guests()
        assert (await box.run("kept")).value == 1


async def test_each_run_has_the_whole_limit_and_waiting_is_free(language):
    async def wait():
        await anyio.sleep(0.15)

    async with Sandbox(language, functions={"wait": wait}, limits=Limits(cpu=0.1)) as box:
        for _ in range(2):
            result = await box.run(burn(language, 0.06) + "wait()")
            assert result.error is None and 0.055 < result.cpu_time < 0.1
            assert result.duration > 0.2


async def test_a_run_that_ends_just_past_the_limit_is_a_timeout_too(language):
    async with Sandbox(language, limits=Limits(cpu=0.001)) as box:
        assert (await box.run(burn(language, 0.008))).error.kind == "timeout"


async def test_the_cpu_limit_holds_with_calls_in_flight():
    cancelled = []

    async def hang():
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.append(True)

    code = "parallel_map(function(n) if n == 1 then hang() end while true do end end, {1, 2})"
    async with Sandbox("lua", functions={"hang": hang}, limits=Limits(cpu=0.1)) as box:
        assert "CPU time" in (await box.run(code)).error.message
    assert cancelled == [True]


async def test_the_cpu_limit_holds_while_the_event_loop_is_blocked(language):
    async def block(text):
        wait_until(lambda: not guests())

    async with Sandbox(language, limits=Limits(cpu=0.05), on_output=block) as box:
        assert "CPU time" in (await box.run("print(1)\n" + SPIN[language])).error.message


async def test_the_setup_and_the_snapshot_are_not_the_snippets_time(language):
    many = {
        "lua": "t = {}; for i = 1, 3e5 do t[i] = {} end",
        "python": "t = [[] for _ in 'x' * 300_000]",
    }

    async def slow(text):
        time.sleep(0.1)  # the guest has ended its run by now, and could be saving

    async with Sandbox(language, setup=burn(language, 0.06)) as box:
        assert (await box.run("1")).cpu_time < 0.03
        await box.run(many[language])
        for _ in range(2):
            assert (await box.run("print(1)", on_output=slow)).cpu_time < 0.03


async def test_peak_memory_is_each_runs_own(box, language):
    base = (await box.run("1")).peak_memory
    free = {"lua": "x = nil; collectgarbage()", "python": "del x"}[language]
    peak = (await box.run(fill(language, 50 * MB) + free)).peak_memory
    assert MB < base < 100 * MB and 49 * MB < peak - base < 110 * MB
    assert abs((await box.run("1")).peak_memory - base) < 10 * MB


async def test_a_killed_run_is_measured(language):
    async def stuck():
        reached.append(True)
        await anyio.sleep_forever()

    reached = []
    work = fill(language, 50 * MB) + burn(language, 0.05)
    async with Sandbox(language, functions={"stuck": stuck}) as box:
        timed_out = await box.run(work + "stuck()", timeout=1.5)
        too_large = await box.run(work + fill(language, 500 * MB))
    assert reached and 1.5 <= timed_out.duration < 5
    assert (timed_out.error.kind, too_large.error.kind) == ("timeout", "memory")
    for result in (timed_out, too_large):
        assert result.cpu_time > 0.05 and result.peak_memory > 50 * MB


async def test_a_snippet_cannot_escape_its_bill_by_dying():
    async with Sandbox("python", allow_imports=["os"]) as box:
        code = fill("python", 50 * MB) + burn("python", 0.3) + "import os; os._exit(0)"
        result = await box.run(code)
    assert result.error.kind == "crashed"
    assert result.cpu_time > 0.2 and result.peak_memory > 50 * MB and result.duration > 0.3


async def test_measurements_are_not_compared_or_shown(box):
    result = await box.run("1")
    assert result.duration > 0 and result == Result(1) and repr(result) == repr(Result(1))
