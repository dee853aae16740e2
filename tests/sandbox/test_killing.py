import subprocess
import sys
import time

import anyio
import psutil
import pytest

from sandbox import Limits, Sandbox
from tests.processes import (
    LONG_C_CALL,
    SPIN,
    alive,
    both_backends,
    guests,
    no_guests,
    until,
    wait_until,
)
from tests.sandbox.losses import unsavable

SHORT = Limits(timeout=0.3)


@both_backends
@pytest.mark.parametrize("stuck", [SPIN, LONG_C_CALL], ids=["spin", "c-call"])
async def test_the_deadline_kills_the_process_and_keeps_output_and_data(language, pick, stuck):
    await no_guests()
    async with Sandbox(language, limits=SHORT) as box:
        await box.run(pick("n = 1; function f() end", "n = 1\ndef f(): pass"))
        [process] = guests()
        result = await box.run("n = 2\nprint('before')\n" + stuck[language])
        assert not alive(process)
        assert (result.error.kind, result.output, result.lost) == ("timeout", "before\n", [])
        assert "0.3 s" in result.error.message
        after = await box.run("f()\nn")
        assert (after.value, after.lost) == (1, [])


async def test_python_data_is_restored_exactly():
    setup = """
import collections as c, datetime as dt, decimal, fractions, uuid, zoneinfo
shared = [1]
aliases = {'a': shared, 'b': (shared, shared)}
loop = []; loop.append(loop)
long = 'x' * 1000
data = [
    (1, 2), {3}, frozenset({(4, 5)}), b'\\xff', bytearray(b'a'), 2**80, 1j, range(1, 9, 2), -0.0,
    '\\ud800', long, long, {(1, 2): 3, 2**70: None}, dt.date(2024, 2, 29), dt.timedelta(1, 2, 3),
    dt.datetime(2024, 1, 2, 3, 4, 5, 6, zoneinfo.ZoneInfo('Asia/Tokyo'), fold=1),
    dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=2), 'X')), decimal.Decimal('1.10'),
    fractions.Fraction(1, 3), uuid.UUID(int=5), c.Counter('aab'), c.OrderedDict(b=1, a=2),
    c.defaultdict(list, k=[1]), c.deque([1], maxlen=3), c.defaultdict(c.Counter),
]
class Point: pass
mixed = [shared, Point()]
repr(data)
"""
    async with Sandbox("python", limits=SHORT) as box:
        before = (await box.run(setup)).value
        assert (await box.run(SPIN["python"])).lost == []
        assert (await box.run("repr(data)")).value == before
        same = await box.run("aliases['a'] is aliases['b'][1] is shared, loop[0] is loop")
        assert same.value == [True, True]


async def test_lua_data_is_restored_exactly():
    setup = """
        shared = {1}; aliases = {a = shared, b = shared, [shared] = 2.0, [false] = false}
        loop = {}; loop.self = loop
        bytes, big, off, holes = "\\xff\\0", math.mininteger, false, {1, json.null}
        object = setmetatable({}, {}); mixed = {shared, print}; tool = echo
        function string.trim() end
    """
    check = """
        return {aliases.a == shared and aliases.b == shared, aliases[shared], aliases[false],
                loop.self == loop, bytes, big, off, holes, from_host, tool(5)}
    """
    async with Sandbox("lua", functions={"echo": lambda x: x}, limits=SHORT) as box:
        await box.run(setup, inputs={"from_host": {}})
        assert (await box.run(SPIN["lua"])).lost == []
        expected = [True, 2.0, False, True, b"\xff\0", -(2**63), False, [1, None], {}, 5]
        assert repr((await box.run(check)).value) == repr(expected)


async def test_a_deleted_variable_stays_deleted_after_another_kill(box, pick):
    bomb = pick("('x'):rep(1e10)", "'x' * 10**10")
    for code in ("x = 1", bomb, pick("x = nil", "del x"), bomb):
        await box.run(code)
    assert (await box.run(pick("x == nil", "'x' not in dir()"))).value is True


async def test_a_loss_is_still_reported_if_the_next_run_is_cancelled_too(language):
    async def cancel():
        scope.cancel()

    async with Sandbox(language, functions={"cancel": cancel}) as box:
        await box.run(unsavable(language))
        for _ in range(2):
            with anyio.CancelScope() as scope:
                await box.run("cancel()\n" + SPIN[language])
        assert [(await box.run("1")).lost for _ in range(2)] == [["f"], []]


async def test_a_variable_of_60_mb_outlives_a_kill(language, pick):
    async with Sandbox(language) as box:
        await box.run(pick("huge = ('x'):rep(6e7)", "huge = 'x' * 60_000_000"))
        assert (await box.run(SPIN[language], timeout=0.05)).lost == []
        assert (await box.run(pick("#huge", "len(huge)"))).value == 60_000_000


async def test_variables_past_256_mb_stay_live_and_are_named_at_a_kill():
    async with Sandbox("python", limits=Limits(memory=2**30)) as box:
        await box.run("a = bytes(200 * 2**20); b = bytes(60 * 2**20); c = 1")
        assert (await box.run("len(b)")).value == 60 * 2**20
        assert (await box.run(SPIN["python"], timeout=0.05)).lost == ["b"]
        assert (await box.run("len(a) + c")).value == 200 * 2**20 + 1


async def test_a_guest_is_killed_at_its_deadline_while_the_event_loop_is_blocked(language):
    await no_guests()

    async def block_until_the_guest_is_gone():
        await until(lambda: process.cpu_times().user > 0.02)
        deadline = time.monotonic() + 20
        while alive(process):  # this never lets the loop run
            assert time.monotonic() < deadline

    async with Sandbox(language) as box, anyio.create_task_group() as tasks:
        await box.run("n = 1")
        [process] = guests()
        tasks.start_soon(block_until_the_guest_is_gone)
        assert (await box.run(SPIN[language], timeout=1)).error.kind == "timeout"
        assert (await box.run("n")).value == 1


@both_backends
async def test_cancelling_a_run_kills_it_and_the_next_run_names_what_was_lost(language):
    await no_guests()
    with_scope = anyio.CancelScope()

    async def cancel():
        with_scope.cancel()

    async with Sandbox(language, functions={"cancel": cancel}) as box:
        await box.run(f"n = 1\n{unsavable(language)}")
        [process] = guests()
        with with_scope:
            await box.run("cancel()\n" + SPIN[language])
        assert not alive(process)
        result = await box.run("n")
        assert (result.value, result.lost) == (1, ["f"])


@pytest.mark.parametrize("victim", ["guest", "fork server"])
@pytest.mark.parametrize("waiting", [False, True], ids=["spinning", "in a host function"])
async def test_a_kill_from_outside_is_a_crash_and_the_next_run_works(language, victim, waiting):
    await no_guests()

    async def kill():
        [process] = guests()
        (process if victim == "guest" else process.parent()).kill()
        if waiting:
            await anyio.sleep_forever()

    async with Sandbox(language, functions={"kill": kill}) as box:
        await box.run("n = 1")
        assert (await box.run("kill()\n" + SPIN[language])).error.kind == "crashed"
        assert (await box.run("n")).value == 1


async def test_a_process_killed_between_runs_is_replaced(language, pick):
    await no_guests()
    async with Sandbox(language) as box:
        await box.run(pick("n = 1; function f() end", "n = 1\ndef f(): pass"))
        [process] = guests()
        process.kill()
        await until(lambda: not process.is_running())
        result = await box.run("f()\nn")
        assert (result.value, result.error, result.lost) == (1, None, [])


def test_guests_die_with_a_host_that_is_killed(language):
    program = (
        "from sandbox import Sandbox\n"
        f"box = Sandbox({language!r}, functions={{'say': lambda: print(flush=True)}})\n"
        f"box.run_sync({'say()' + chr(10) + SPIN[language]!r})"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        family = psutil.Process(host.pid).children(recursive=True)
        spinning = guests(psutil.Process(host.pid))
        host.kill()
    assert len(spinning) == 1
    wait_until(lambda: not any(map(alive, family)))
