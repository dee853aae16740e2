import math
from pathlib import Path

import anyio
import pytest

from sandbox import Limits
from sandbox.embedding import EndSnippet, Interface, Session
from tests.recording import Recorder, Sessions
from tests.sandbox.losses import unsavable


class Handler:
    def __init__(self, answer=None, adapter=None):
        self.interface = Interface(functions={"ask": adapter})
        self.answer, self.kills = answer, 0

    async def call(self, call):
        return await self.answer(*call.args)

    async def on_answered(self, number):
        pass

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


async def test_a_new_session_reports_what_the_variables_left_out(session, language):
    await session.run(unsavable(language), Handler())
    second = Session(language, variables=session.variables)
    await second.start()
    assert (await second.run("1", Handler())).lost == ["f"]
    await second.close()


async def test_a_failed_restore_reports_what_the_variables_left_out(session, language):
    await session.run(unsavable(language), Handler())
    variables = session.variables
    damaged = Session(language, variables=variables._replace(snapshot=variables.snapshot[:-9]))
    result = await damaged.run("1", Handler())
    await damaged.close()
    assert "could not be restored" in result.error.message and result.lost == ["f"]


async def test_a_variable_that_a_smaller_guest_has_no_memory_for_is_named(session, language, pick):
    await session.run(pick("x = ('x'):rep(4e7)", "x = 'x' * 40_000_000"), Handler())
    await session.wait_for_snapshot()
    small = Session(language, limits=Limits(memory=16 * 2**20), variables=session.variables)
    result = await small.run("1", Handler())
    await small.close()
    assert (result.value, result.lost) == (1, ["x"])


async def test_a_withdrawn_name_brings_back_the_built_in_that_it_hid(session, pick):
    async def answer(*_):
        return "the host's"

    function, namespace = pick(("type", "math"), ("len", "str"))
    hiding = Handler(answer)
    hiding.interface = Interface({function: None, "other": None}, {namespace: None})
    assert (await session.run(f"{function}('a')", hiding)).value == "the host's"
    result = await session.run(pick("type('a'), math.abs(-1)", "len('a'), str(1)"), Handler())
    assert (result.value, session.variables.unsaved) == (pick(["string", 1], [1, "1"]), [])
    assert "'other' is not defined" in (await session.run("other()", Handler())).error.message


@pytest.mark.parametrize("language", ["python"])
async def test_a_new_object_is_not_saved_as_the_function_whose_address_it_took(session):
    many = Handler()
    for hint in "ab":
        many.interface = Interface({f"f{n}": None for n in range(50)}, hint=hint)
        await session.run("1", many)
    await session.run("class A: pass\nfor n in range(500): globals()[f'a{n}'] = A()", many)
    await session.wait_for_snapshot()
    copy = Session("python", variables=session.variables)
    result = await copy.run("{type(globals()[f'a{n}']) for n in range(500)} == {A}", many)
    await copy.close()
    assert (result.value, result.lost) == (True, [])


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


@pytest.mark.parametrize("language", ["lua"])
async def test_luas_load_does_not_catch_the_end_of_a_snippet(session):
    async def end():
        raise EndSnippet

    await session.run("x = 1; load(ask); x = 2", Handler(end))
    assert (await session.run("x", Handler())).value == 1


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


async def test_a_guest_that_is_replaced_for_a_folder_first_hands_over_its_snapshot():
    async with Sessions("python") as sessions:
        session = sessions.new()
        await session.run("large = list(range(50_000))", Recorder())
        session.add_files({"a": b""})
        await session.start()
        result = await session.run("len(large)", Recorder())
    assert (result.value, result.lost) == (50_000, [])
