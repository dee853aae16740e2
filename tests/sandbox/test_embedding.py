import math
from pathlib import Path

import anyio
import pytest

from sandbox import Limits
from sandbox.embedding import EndSnippet, Interface, Session


class Handler:
    def __init__(self, answer=None, adapter=None):
        self.interface = Interface(functions={"ask": adapter})
        self.answer, self.kills = answer, 0

    async def call(self, name, args, kwargs):
        return await self.answer(*args)

    def on_kill(self):
        self.kills += 1


@pytest.fixture
async def session(language):
    session = Session(language, limits=Limits(timeout=5))
    yield session
    await session.close()


async def test_a_new_session_starts_from_the_variables_of_another(session, language, pick):
    await session.run("x = 41", Handler())
    await session.wait_for_snapshot()
    second = Session(language, variables=session.variables)
    assert (await second.run(pick("return x + 1", "x + 1"), Handler())).value == 42
    await second.close()


async def test_a_timeout_of_zero_is_not_taken_for_no_timeout(session):
    result = await session.run("ask()", Handler(anyio.sleep_forever), timeout=0)
    assert result.error.message == "the snippet ran past its timeout of 0 s"


async def test_an_infinite_timeout_lifts_the_limit(language):
    session = Session(language, limits=Limits(timeout=0.01))
    result = await session.run("ask(0.1)", Handler(anyio.sleep), timeout=math.inf)
    await session.close()
    assert result.error is None


async def test_the_handler_hears_of_a_kill_during_its_call(session):
    await session.run("x = 1", Handler())
    handler = Handler(anyio.sleep_forever)
    result = await session.run("ask()", handler, timeout=0.3)
    assert (result.error.kind, handler.kills) == ("timeout", 1)


async def test_a_snippet_that_the_handler_ends_keeps_its_variables(session, pick):
    async def end():
        raise EndSnippet

    assert (await session.run("x = 1\nask()\nx = 2", Handler(end))).error is None
    assert (await session.run(pick("return x", "x"), Handler())).value == 1


async def test_a_handlers_own_bug_is_raised_to_the_embedder(session):
    async def fail():
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await session.run("ask()", Handler(fail))


async def test_a_prelude_may_be_named_by_a_relative_path(language, pick, tmp_path, monkeypatch):
    async def answer():
        return 21

    monkeypatch.chdir(tmp_path)
    prelude = Path(pick("double.lua", "double.py"))
    prelude.write_text(
        pick(
            "return {double = function(call) return function() return 2 * call() end end}",
            "ADAPTERS = {'double': lambda call, host: lambda: 2 * call()}",
        )
    )
    session = Session(language, prelude=prelude)
    result = await session.run(pick("return ask()", "ask()"), Handler(answer, "double"))
    await session.close()
    assert result.value == 42
