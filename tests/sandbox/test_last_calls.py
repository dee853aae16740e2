import anyio
import pytest

from sandbox import Sandbox
from sandbox.embedding import Suspended
from tests.recording import UNREPLAYABLE, Recorder

ONE = [{"name": "echo", "args": [1], "answer": 1}]


async def last_calls(session):
    return (await session.run("last_calls()", Recorder())).value


async def test_results_outlive_a_timeout_whole_and_with_their_arguments_by_name(language, pick):
    def fetch(id: int, size: int = 1, *tags):
        return "x" * size

    async def hang():
        await anyio.sleep_forever()

    code = pick(
        "fetch(1, 1000000); fetch{id = 2}; fetch(3, 1, 'a'); pcall(fetch, 'bad'); hang()",
        "fetch(1, 10**6); fetch(id=2); fetch(3, 1, 'a')\n"
        "try: fetch('bad')\nexcept TypeError: hang()",
    )
    async with Sandbox(language, functions={"fetch": fetch, "hang": hang}) as box:
        assert (await box.run(code, timeout=0.5)).error.kind == "timeout"
        *good, bad = (await box.run("last_calls()")).value
    assert good == [
        {"name": "fetch", "arguments": {"id": 1, "size": 10**6}, "result": "x" * 10**6},
        {"name": "fetch", "arguments": {"id": 2}, "result": "x"},
        {"name": "fetch", "arguments": {"id": 3, "size": 1, "tags": ["a"]}, "result": "x"},
    ]
    assert bad["arguments"] == {"id": "bad"} and "result" not in bad
    assert bad["error"].startswith("TypeError: bad call to fetch")


async def test_only_finished_calls_to_the_handler_are_listed(sessions):
    session = sessions.new()
    assert await last_calls(session) == []
    inputs = {"image": b"\x89PNG\r\n\x1a\n\xff"}
    await session.run("echo(1)\nshow(image)\nlast_calls()\nfinish()", Recorder(), inputs)
    assert await last_calls(session) == ONE
    assert await last_calls(session) == []


async def test_a_snippet_that_did_not_compile_does_not_count(sessions):
    session = sessions.new()
    await session.run("echo(1)", Recorder())
    await session.run("(", Recorder())
    assert await last_calls(sessions.copy(session)) == await last_calls(session) == ONE


async def test_the_calls_outlive_a_crash_of_the_host(sessions):
    session = sessions.new()
    with pytest.raises(Suspended):
        await session.run("echo(1)\nask(2)", Recorder())
    assert await last_calls(sessions.copy(session)) == ONE


async def test_the_calls_outlive_the_log_being_begun_anew(sessions, language):
    session = sessions.new()
    await session.run(f"echo(1)\n{UNREPLAYABLE[language]}", Recorder())
    assert await last_calls(sessions.copy(session)) == ONE
    with pytest.raises(Suspended):
        await session.run("ask(1)\nx = last_calls()\nx", Recorder())
    assert (await sessions.copy(session).continue_run(Recorder())).value == ONE


async def test_calls_that_were_too_large_to_keep_give_an_error(sessions):
    session = sessions.new()
    await session.run("big()\nbig()\nbig()\nx = 1", Recorder(big=lambda: "x" * 12_000_000))
    for each in (sessions.copy(session), session):
        error = (await each.run("last_calls()", Recorder())).error
        assert "calls were not kept" in error.message and "32 MB" in error.message


async def test_a_function_or_a_variable_of_that_name_takes_precedence(language):
    async with Sandbox(language, functions={"last_calls": lambda: "mine"}) as box:
        assert (await box.run("last_calls()")).value == "mine"
    async with Sandbox(language) as box:
        assert (await box.run("last_calls", inputs={"last_calls": 1})).value == 1
