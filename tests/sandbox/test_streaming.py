"""`on_output`, which gets a run's text as it is printed."""

import threading

import anyio
import pytest

from sandbox import Sandbox
from tests.processes import SPIN, both_backends, no_guests

MB = 2**20


def repeat(language, count, statement):
    loops = {"lua": "for i = 1, {} do {} end", "python": "for i in range(1, {} + 1): {}"}
    return loops[language].format(count, statement)


@both_backends
@pytest.mark.parametrize("is_async", [False, True])
async def test_text_arrives_before_the_call_that_follows_it(language, is_async):
    events = []

    async def later(text):
        await anyio.sleep(0.001)
        events.append(text)

    functions = {"mark": lambda: events.append("call")}
    callback = later if is_async else events.append
    async with Sandbox(language, functions=functions, on_output=callback) as box:
        result = await box.run("print('a'); mark(); print('b'); mark(); print('c')")
    assert events == ["a\n", "call", "b\n", "call", "c\n"] and result.output == "a\nb\nc\n"


async def test_text_arrives_while_the_snippet_is_still_computing(box, language):
    async def stop(text):
        scope.cancel()

    with anyio.CancelScope() as scope:
        await box.run("print('a')\n" + SPIN[language], on_output=stop)
    assert scope.cancelled_caught
    await no_guests()


def test_a_runs_callback_replaces_the_sandboxs(language):
    usual, once = [], []
    with Sandbox(language, on_output=usual.append) as box:
        box.run_sync("print(1)", on_output=once.append)
        box.run_sync("print(2)")
    assert (once, usual) == (["1\n"], ["2\n"])


async def test_it_gets_what_the_result_leaves_out_in_whole_characters(box):
    text, pieces = "€" * MB, []
    result = await box.run("print(text)", inputs={"text": text}, on_output=pieces.append)
    assert "".join(pieces) == text + "\n" and len(pieces) > 1
    assert result.output == (await box.run("print(text)")).output


async def test_a_character_that_is_written_in_parts_arrives_whole():
    pieces = []
    code = r"import os; os.write(1, b'\xe2\x82'); mark(); os.write(1, b'\xac\xe2')"
    async with Sandbox("python", functions={"mark": lambda: 0}, on_output=pieces.append) as box:
        assert (await box.run(code)).output == "".join(pieces) == "€\ufffd"


async def test_a_flood_is_cut_at_the_bound(box, language):
    pieces = []
    code = repeat(language, 20, "print(line)")
    result = await box.run(code, inputs={"line": "x" * (MB - 1)}, on_output=pieces.append)
    assert "".join(pieces)[16 * MB :] == "\n[output past 16 MB omitted]\n"
    assert result.error is None


async def test_a_killed_run_delivers_all_that_it_printed(box, language):
    pieces = []

    async def slow(text):
        await anyio.sleep(0.03)
        pieces.append(text)

    result = await box.run(repeat(language, 10**9, "print(i)"), timeout=0.1, on_output=slow)
    assert result.error.kind == "timeout" and "".join(pieces) == result.output


async def test_a_stuck_callback_does_not_hold_up_the_kill(lua):
    release = threading.Event()
    result = await lua.run("print(1)", timeout=0.2, on_output=lambda text: release.wait())
    release.set()
    assert (result.error.kind, result.output) == ("timeout", "1\n") and result.duration < 1
    assert (await lua.run("2")).value == 2


async def test_a_callbacks_exception_kills_the_run_and_is_raised(language):
    def fail(text):
        raise ConnectionError("the client left")

    calls = []
    async with Sandbox(language, functions={"mark": lambda: calls.append(1)}) as box:
        await box.run("x = 1")
        with pytest.raises(ConnectionError, match="the client left"):
            await box.run("x = 2; print(x); mark()", on_output=fail)
        await no_guests()
        assert calls == [] and (await box.run("x")).value == 1


async def test_a_run_streams_at_once_after_one_that_did_not_stream(box, language):
    async def stop(text):
        pieces.append(text)
        scope.cancel()

    pieces = []
    await box.run("print('a')")
    with anyio.CancelScope() as scope:
        await box.run("print('b')\n" + SPIN[language], on_output=stop)
    assert scope.cancelled_caught and pieces == ["b\n"]
