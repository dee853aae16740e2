"""A dump from any release opens whole."""

import sys

import pytest

from sandbox import Sandbox
from sandbox._host.state.dumps import unpack_state
from tests.processes import SPIN
from tests.recording import Recorder, Sessions, state_of
from tests.sandbox.archive import ARCHIVED, FORMATS

CHECK = {
    "python": "[count(), rows[0] == Row(1), data is rows[1], seen, first is large[0], tool(late),"
    " open('a').read(), math.floor(1.5), random.randrange(100)]",
    "lua": "{count(), rows[1]:get() == 1, data == rows[2], seen, first == large[1], tool(late),"
    " io.open('a'):read('a'), 1, math.random(100)}",
}
FIRST_DRAW = {"python": 30, "lua": 10}


@pytest.fixture(params=sorted(folder.name for folder in FORMATS.iterdir()))
def dump(request):
    return lambda name: (FORMATS / request.param / name).read_bytes()


def session_from(sessions, name, dump, **options):
    state = unpack_state(sessions.language, dump(name))
    return sessions.new(**state._asdict(), **ARCHIVED[name].options | options)


async def test_variables_functions_files_and_inputs(dump, language):
    expected = [104, True, True, [20], True, 7, "01", 1, FIRST_DRAW[language]]
    options = {"functions": {"echo": lambda value: value}, **ARCHIVED[language].options}
    async with Sandbox(language, state=dump(language), **options) as box:
        state = await box.dump()
        [call] = (await box.run("last_calls()")).value
        assert call["result"] == "last"
        assert (await box.run(SPIN[language], timeout=0.05)).lost == []
        assert (await box.run(CHECK[language])).value == expected
    async with Sandbox(language, state=state, **options) as box:
        result = await box.run(CHECK[language])
        assert (result.value, result.lost) == (expected, [])


async def test_a_suspended_snippet_resumes(dump, sessions, language):
    session = session_from(sessions, f"{language}-paused", dump)
    session = sessions.new(**state_of(session), **ARCHIVED[language].options)  # as a store would
    assert "ask(5)" in session.unfinished_code
    handler = Recorder()
    result = await session.continue_run(handler)
    assert (result.value, result.output, result.lost) == ([104, FIRST_DRAW[language], 5], "", [])
    assert handler.made == [(2, "ask", 5, True)]
    assert (await session.run("count() + late", handler)).value == 113


async def test_dataframes(dump):
    if pytest.importorskip("pandas").__version__ < "3":
        pytest.skip("the dumps are from pandas 3")
    async with Sandbox("python", dataframes=True, state=dump("dataframes")) as box:
        result = await box.run("[int(f()), df.b.isna().tolist(), pd.__name__]")
    assert (result.value, result.lost) == ([3, [False, True], "pandas"], [])


async def test_on_pandas_2_a_format_2_dump_from_pandas_3_keeps_its_data_and_names_the_rest():
    if pytest.importorskip("pandas").__version__ >= "3":
        pytest.skip("pandas 2 is not installed")
    state = (FORMATS / "2" / "dataframes").read_bytes()
    async with Sandbox("python", dataframes=True, state=state) as box:
        result = await box.run("[df.a.tolist(), df.b[0], repr(df.b[1])]")
    assert (result.value, result.lost) == ([[1, 2], "x", "nan"], ["f", "pd"])


async def test_a_format_2_log_that_goes_differently_leaves_its_data_and_its_open_call():
    async with Sessions("python") as sessions:
        session = session_from(sessions, "unrepeatable", lambda n: (FORMATS / "2" / n).read_bytes())
        handler = Recorder()
        result = await session.continue_run(handler, make_open_calls=True)
        assert "gave other variables" in result.error.message
        assert (result.lost, handler.made) == (["f", "sqlite3"], [(1, "ask", 1, True)])
        assert (await session.run("repr(drawn) == open('a').read()", handler)).value is True


@pytest.mark.skipif(
    sys.version_info >= (3, 12),
    reason="the dump is from Python 3.11, whose asyncio takes its steps in another order",
)
async def test_async_snippets_in_format_2_are_replayed():
    """They have a plain call in a coroutine, a timeout, and tasks that are cancelled at the end."""
    state = (FORMATS / "2" / "python-async").read_bytes()
    async with Sandbox("python", state=state, functions={"echo": lambda value: value}) as box:
        assert (await box.run("[row.n for row in rows]")).value == [3, 4, 5, 6]


async def test_snippets_in_format_2_still_share_an_open_figure_when_they_are_replayed():
    """The first two each plot a line. The third shows the figure, and saves a blank one."""
    pytest.importorskip("matplotlib")
    state = (FORMATS / "2" / "figures").read_bytes()
    async with Sandbox("python", allow_imports=["matplotlib"], state=state) as box:
        result = await box.run("lines()")
    assert (result.value, result.lost, result.images) == (2, [], [])
