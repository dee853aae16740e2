"""The host survives a real guest whose snippet writes forged messages straight to its socket."""

import random
import tracemalloc

import anyio
import msgspec
import pytest

from sandbox import Limits, Sandbox
from sandbox._host.base.errors import GuestLost
from sandbox._host.values import frames
from sandbox._wire.messages import (
    LENGTH,
    Call,
    CancelStarted,
    Done,
    Failure,
    Print,
    Ready,
    Restored,
    Saved,
    Start,
    Wait,
    frame,
)
from sandbox._wire.packing import pack, unpack

SEND = """
import os, time
def send(data):
    data = memoryview(data)
    while data: data = data[os.write(63, data):]
"""


def raw(body):
    return LENGTH.pack(len(body)) + body


def done_with(value):
    return frame(Done(msgspec.Raw(value)))


LIES = {
    "an unlisted name": frame(Call("system", ["x"], {})),
    "an attribute of a listed name": frame(Call("record.__globals__", [], {})),
    "arguments that are no list": frame(Call("record", 1, {})),
    "keywords that are not names": frame(Call("record", [], {1: 2})),
    "an empty frame": raw(b""),
    "garbage": raw(b"\xc1\xff\x00"),
    "a frame cut short": raw(frame(Call("record", ["abc"], {}))[4:-2]),
    "trailing bytes": raw(frame(Done())[4:] + b"\0"),
    "a huge length": b"\xff\xff\xff\xff",
    "a huge count": done_with(b"\xdd\xff\xff\xff\xff"),
    "deep nesting": done_with(b"\x91" * 100_000 + b"\x01"),
    "a list as a key": done_with(b"\x81\x90\x01"),
    "a big integer as a key": done_with(pack({2**70: 1})),
    "a timestamp": done_with(b"\xd6\xff\0\0\0\0"),
    "text that is not UTF-8": done_with(b"\xa1\xff"),
    "an error that only the host may name": frame(Done(failure=Failure("timeout", ""))),
    "another process's id": frame(Ready(2**22 + 1)),
    "an unasked snapshot": frame(Saved(b"x", [])),
    "a wait for nothing": frame(Wait()),
    "a wait for no length of time": frame(Wait(float("nan"))),
    "cancelling a call that was never made": frame(CancelStarted(1)),
    "more calls at once than it may": frame(Start("hang", [], {})) * 17,
    "a call that would pass the limit": frame(Start("hang", [], {}))
    + frame(Call("record", [], {})),
    "an unasked reply": frame(Restored()),
}


@pytest.fixture
async def box():
    calls = []

    async def record(*args):
        calls.append(args)

    functions, limits = {"record": record, "hang": anyio.sleep_forever}, Limits(timeout=1)
    async with Sandbox("python", functions=functions, limits=limits, allow_imports=["os"]) as box:
        box.calls = calls
        await box.run("kept = 1")
        yield box
        assert (await box.run("kept")).value == 1


@pytest.mark.parametrize("lie", LIES.values(), ids=LIES)
async def test_a_lie_gets_the_guest_killed(box, lie):
    result = await box.run(SEND + "send(lie); time.sleep(9)", inputs={"lie": lie})
    assert (result.error.kind, box.calls) == ("crashed", [])


async def test_32_mb_of_empty_lists_is_refused_before_it_is_decoded(box):
    count = 32_000_000
    head = LENGTH.pack(count + 14) + done_with(b"\xdd" + count.to_bytes(4))[4:15]
    # The guest sends small pieces, because building all 32 MB could use up its deadline under load.
    lie = f"send(head + b'\\x90' * 3)\nfor _ in range(320): send(b'\\x90' * {count // 320})"
    tracemalloc.start()
    result = await box.run(SEND + lie, inputs={"head": head})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "past the limits" in result.error.message and peak < 4 * count


async def test_half_a_frame_and_then_silence_ends_at_the_deadline(box):
    assert (await box.run(SEND + "send(b'\\0\\0\\1\\0a'); time.sleep(9)")).error.kind == "timeout"


@pytest.mark.parametrize(
    "message", [Print(b"x" * 50), Call("record", [], {})], ids=["print", "call"]
)
async def test_a_flood_ends_at_the_deadline_and_other_tasks_still_run(box, message):
    turns = 0

    async def count():
        nonlocal turns
        while True:
            turns += 1
            await anyio.sleep(0.01)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count)
        result = await box.run(SEND + "while 1: send(m * 999)", inputs={"m": frame(message)})
        tasks.cancel_scope.cancel()
    assert result.error.kind == "timeout" and len(result.output) < 2**20 + 100
    assert turns > 10


async def test_an_answer_sent_ahead_is_not_taken_for_the_next_runs(box):
    early = frame(Done("first", saved=Saved(None, []))) + frame(Done("second"))
    assert (await box.run(SEND + "send(early)", inputs={"early": early})).value == "first"


async def test_a_snapshot_that_cannot_be_restored_is_dropped_and_the_sandbox_goes_on():
    lie = frame(Done(saved=Saved(b"\xc1", ["f"], ["n"]))) + b"x"
    async with Sandbox("python", allow_imports=["os"]) as box:
        await box.run(SEND + "send(lie)", inputs={"lie": lie})
        result = await box.run("1")
        assert "could not be restored" in result.error.message and result.lost == ["f", "n"]
        assert (await box.run("1")).value == 1


def is_plain(value):
    if isinstance(value, dict):
        return all(is_plain(key) and is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(is_plain, value))
    return type(value) in (type(None), bool, int, float, str, bytes)


@pytest.mark.parametrize("seed", range(4))
async def test_the_decoder_gives_plain_data_or_a_violation_whatever_it_is_fed(seed):
    rng = random.Random(seed)
    value = [
        {"a": [1, -200, 2**40, 1.5, None], 7: b"\xff" * 3},
        2**70,
        "\ud800",
        "é" * 20,
        [[]] * 17,
    ]
    packed = msgspec.Raw(pack(value))
    samples = [
        Done(packed, Failure("runtime", "m", 1), ["x"], Saved(b"s", ["f"])),
        Call("f", packed, {}),
    ]
    assert (await frames.decode(frame(samples[1])[4:])).args == unpack(packed) == value
    accepted = 0
    for _ in range(10_000):
        body = bytearray(frame(rng.choice(samples))[4:])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(body))
            body[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
        try:
            message = await frames.decode(body)
        except GuestLost:
            continue
        accepted += 1
        assert all(is_plain(getattr(message, name, None)) for name in ("value", "args", "kwargs"))
    assert 500 < accepted < 9500
