"""A sandbox's state as bytes, and logs that come from outside."""

import random
import subprocess
import sys

import msgspec
import pytest

from sandbox import Sandbox, SandboxError
from sandbox.embedding import Log, Suspended, Variables
from tests.recording import Recorder

DEFINE = {
    "lua": "x = echo(20); function f() return x + #io.open('a'):read('a') end",
    "python": "x = echo(20)\ndef f(): return x + len(open('a').read())",
}


@pytest.fixture
async def state(language):
    async with Sandbox(language, functions={"echo": lambda x: x}, files={"a": b"12"}) as box:
        await box.run(DEFINE[language])
        return await box.dump()


async def test_another_process_starts_from_a_dump(language, state):
    program = (
        "import sys; from sandbox import Sandbox\n"
        f"with Sandbox({language!r}, state=sys.stdin.buffer.read()) as box:\n"
        "    result = box.run_sync('f()'); print(result.value, result.lost, bool(box.dump_sync()))"
    )
    done = subprocess.run([sys.executable, "-c", program], input=state, capture_output=True)
    assert done.stdout == b"22 [] True\n", done.stderr


async def test_files_are_added_to_those_of_the_state(language, state):
    async with Sandbox(language, state=state, files={"a": b"123"}) as box:
        assert (await box.run("f()")).value == 23


async def test_a_new_sandbox_can_be_dumped_and_a_closed_one_cannot(language):
    async with Sandbox(language) as box:
        state = await box.dump()
    async with Sandbox(language, state=state) as other:
        assert (await other.run("1")).value == 1
    with pytest.raises(SandboxError, match="closed"):
        await box.dump()


async def test_a_dump_has_the_large_variables_of_the_last_run(box, language, pick):
    await box.run(pick("x = ('x'):rep(1e6)", "x = 'x' * 10**6"))
    async with Sandbox(language, state=await box.dump()) as other:
        assert (await other.run(pick("#x", "len(x)"))).value == 10**6


async def test_copies_of_a_sandbox_draw_different_random_numbers(box, language, pick):
    await box.run(pick("function f() return math.random() end", "from random import random as f"))
    state, drawn = await box.dump(), set()
    for _ in range(2):
        async with Sandbox(language, state=state) as other:
            drawn.add((await other.run("f()")).value)
    assert len(drawn) == 2


async def test_bad_states_are_refused(language, pick, state):
    for bad, message in [
        (b"", "not a sandbox's state"),
        (b"\x80\x04pickle", "not a sandbox's state"),
        (state[:10], "damaged"),
        (state[:-1], "damaged"),
        (state[:-1] + b"?", "damaged"),
        (state[:11] + b"\2" + state[12:], "has version 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            Sandbox(language, state=bad)
    with pytest.raises(ValueError, match=f"whose language is '{language}'"):
        Sandbox(pick("python", "lua"), state=state)
    with pytest.raises(TypeError, match="must be the bytes"):
        Sandbox(language, state="text")


def log_of(*entries):
    return Log("written by hand", [msgspec.msgpack.encode(each) for each in entries], len(entries))


async def test_a_log_in_the_documented_format_can_be_continued(sessions, language):
    """Stored logs look like this, so this test must keep passing as it is."""
    log = log_of(
        [1, 1, language, 0, {}, {}, {"a": 1}, [], b""],
        [2, {"echo": None, "ask": None}, {}, ""],
        [5, "file", "a", b"0"],
        [6, 1, b"print(1)\ny = echo(x) + ask(2)\ny", 16, {"x": b"\x01"}],
        [32, 1, "echo", False, b"\x91\x01\x80"],
        [33, 1, b"\x28"],
        [32, 2, "ask", False, b"\x91\x02\x80"],
        [40],
    )
    handler = Recorder()
    result = await sessions.new(log=log, files={"a": b"changed"}).continue_run(handler)
    assert (result.value, result.output, handler.made) == (42, "", [(2, "ask", 2, True)])


async def test_a_log_cannot_touch_files_outside_the_folder(sessions, language, tmp_path):
    victim = tmp_path / "victim"
    victim.write_text("mine")
    name = "../" * 20 + str(victim)
    start, run = [1, 1, language], [6, 1, b"1", 1]
    for entries in (
        [[*start, 0, {}, {}, {name: 1}], [5, "file", name, b"x"], run],
        [start, [3, {name: 1}], [5, "file", name, b"x"], run],
        [start, [3, {}, [name]], run],
    ):
        result = await sessions.new(log=log_of(*entries), files={}).continue_run(Recorder())
        assert "damaged" in result.error.message and victim.read_text() == "mine"


async def test_a_log_that_cannot_be_read_leaves_the_snapshot(sessions, language, pick):
    variables = Variables(language, b"", ["f"])
    for log in (
        log_of([1, 99, language]),
        log_of([1, 1, pick("python", "lua")]),
        Log("", [b"?"], 1),
    ):
        session = sessions.new(variables=variables, log=log)
        assert (session.log, session.lost_after_restore) == (None, ["f"])
        assert (await session.run("1", Recorder())).lost == ["f"]


async def test_no_damage_to_a_log_breaks_the_host(sessions, pick):
    session = sessions.new()
    await session.run(
        pick("x = echo(1); function f() end", "x = echo(1)\nf = lambda: 1"), Recorder()
    )
    with pytest.raises(Suspended):
        await session.run(
            pick("parallel_map(ask, {echo(2), 3})", "parallel_map(ask, [echo(2), 3])"), Recorder()
        )
    chance = random.Random(1)
    for _ in range(60):
        entries = list(session.log.entries)
        at, other = (chance.randrange(len(entries)) for _ in range(2))
        changed = bytearray(entries[at])
        changed[chance.randrange(len(changed))] = chance.randrange(256)
        entries[at : at + 1] = chance.choice(
            [[], [entries[other]], [bytes(changed)], [changed[:-1]]]
        )
        copy, handler = (
            sessions.copy(session, log=Log("", entries, len(entries))),
            Recorder(ask=abs),
        )
        await copy.continue_run(handler, timeout=1)
        await copy.run("last_calls()", handler)
        assert (await copy.run("x", handler)).value == 1
        await copy.close()
