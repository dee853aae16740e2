"""With `dataframes=True`, DataFrames, Series and arrays cross as themselves and outlive a kill."""

import gc
import sys
import time
from datetime import timedelta, timezone

import pytest
from pydantic import BaseModel, ConfigDict

from sandbox import Limits, Sandbox, SandboxError
from sandbox.embedding import Interface, MemoryAccount, Session, pack, pack_inputs, unpack
from tests.dataframes import MOMENTS, SAMPLES, VISITS, ZONES, assert_same, np, pa, pd, tz
from tests.recording import UNREPLAYABLE
from tests.stalls import lags, no_stall

MB = 2**20
CRASH = "bytearray(2**40)"


class NoCalls:
    interface = Interface()


def echo(value):
    return value


def sandbox(memory=256 * MB, **functions):
    limits = Limits(memory=memory)
    return Sandbox("python", functions={"echo": echo, **functions}, limits=limits, dataframes=True)


async def value_of(box, code, **inputs):
    result = await box.run(f"import numpy as np, pandas as pd\n{code}", inputs=inputs)
    assert result.error is None
    return result.value


async def kill(box):
    """Have the guest restored from its snapshot. Return the lost variables other than imports."""
    await box.run(UNREPLAYABLE["python"])
    result = await box.run(CRASH)
    assert result.error.kind == "memory"
    return sorted(set(result.lost) - {"np", "pd"})


@pytest.fixture
async def box():
    async with sandbox() as box:
        yield box


@pytest.mark.parametrize("name", SAMPLES)
async def test_it_is_the_same_after_an_input_a_kill_a_call_and_a_result(box, name):
    await value_of(box, "", given=SAMPLES[name])
    assert await kill(box) == []
    assert_same((await value_of(box, "echo(value={'a': [1, given]})"))["a"][1], SAMPLES[name])


async def test_a_moment_keeps_its_clock_time_in_a_column_and_in_a_cell(box):
    columns = [pd.Series(MOMENTS.tz_convert(zone)) for zone in ZONES]
    cells = pd.Series([cell for column in columns for cell in column], dtype=object)
    given = [*columns, cells, pd.Series([cell.to_pydatetime() for cell in cells], dtype=object)]
    expected = [list(map(str, each)) for each in given]
    inside, copies = await value_of(box, "[list(map(str, s)) for s in given], given", given=given)
    assert inside == [list(map(str, each)) for each in copies] == expected


async def test_a_zone_of_a_library_that_is_not_installed_is_the_standard_one(monkeypatch):
    packed = pack(pd.Series(MOMENTS.tz_convert(tz.tzoffset(None, 3600))))
    monkeypatch.setitem(sys.modules, "dateutil.tz", None)
    assert_same(unpack(packed), pd.Series(MOMENTS.tz_convert(timezone(timedelta(hours=1)))))


async def test_each_side_can_change_its_copy_and_the_original_stays(box):
    original = SAMPLES["wide"].copy()
    code = "table.iloc[0, 0] = -1; table['new'] = 1; array[0] = 5; table, array"
    result = await box.run(code, inputs={"table": original, "array": np.zeros(2)})
    table, array = result.value
    table.iloc[0, 1], array[1] = -2, 6
    assert (table.iloc[0, :2].tolist(), array.tolist(), result.output) == ([-1, -2], [5, 6], "")
    assert_same(original, SAMPLES["wide"])


async def test_tables_of_polars_and_arrow_arrive_as_pandas_with_exact_integers(box):
    polars = pytest.importorskip("polars")
    columns = {"n": [2**62 + 1, None], "s": ["a", None]}
    expected = pd.DataFrame({"n": pd.array(columns["n"], "Int64"), "s": columns["s"]})
    for table in (polars.DataFrame(columns), pa.table(columns), pa.record_batch(columns)):
        assert_same(await value_of(box, "table", table=table), expected)
    assert_same(await value_of(box, "n", n=polars.Series("n", columns["n"])), expected["n"])
    assert_same(await value_of(box, "import pyarrow; pyarrow.table(c)", c=columns), expected)


async def test_a_cell_that_is_not_data_is_its_repr_in_a_value_and_an_error_in_a_call(box):
    assert (await value_of(box, "pd.DataFrame({'n': [1]}).dtypes")).tolist() == ["dtype('int64')"]
    error = (await box.run("echo(pd.Series([len]))")).error
    assert "builtin_function_or_method is not plain data" in error.message


async def test_an_index_a_column_and_a_missing_value_become_plain_data(box):
    code = "[t.columns, t['kind'].unique(), t.index[:1], pd.NA, t['beds'].max()]"
    expected = [list(VISITS), ["b", None, "a"], [["north", 1]], None, 2**62]
    assert await value_of(box, code, t=VISITS) == expected


async def test_a_type_hint_takes_the_class_itself_or_its_plain_form(language, pick):
    got = []

    def take(table: pd.DataFrame, column: pd.Series, array: np.ndarray | None) -> pd.DataFrame:
        got.extend([table, column, array])
        return table

    code = pick(
        "return take({{a = 1}, {a = 2}}, {x = 1.5}, {{1, 2}})[2].a",
        "import pandas as pd\ntake(pd.DataFrame({'a': [1, 2]}), {'x': 1.5}, [[1, 2]])['a'][1]",
    )
    async with Sandbox(language, functions={"take": take}, dataframes=True) as box:
        assert (await box.run(code)).value == 2
        assert (
            "list of records"
            in (await box.run(pick("take({1}, {}, {})", "take([1], [], [])"))).error.message
        )
    expected = [pd.DataFrame({"a": [1, 2]}), pd.Series({"x": 1.5}), np.array([[1, 2]])]
    for copy, original in zip(got, expected, strict=True):
        assert_same(copy, original)


async def test_a_function_that_declares_plain_data_gets_it_and_a_union_takes_what_was_sent():
    def rows(table: list[dict[str, int]], numbers: list[int], totals: dict[str, int]):
        return repr([table, numbers, totals])

    def names(names: list[str]):
        return names

    def either(value: list[dict] | pd.DataFrame):
        return type(value).__name__

    async with sandbox(rows=rows, names=names, either=either) as box:
        code = "t = pd.DataFrame({'a': [7]}); rows(t, t['a'], t.sum()), either(t), either([{}])"
        assert await value_of(box, code) == ["[[{'a': 7}], [7], {'a': 7}]", "DataFrame", "list"]
        assert "Input should be a valid string" in (await box.run("names(t)")).error.message


async def test_a_model_and_a_generator_can_hold_them():
    class Report(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        table: pd.DataFrame

    def relay(report: Report) -> Report:
        return report

    def counting():
        reused = np.zeros(1)
        for _ in range(2):
            reused += 1
            yield reused

    async with sandbox(relay=relay, counting=counting) as box:
        assert_same(await value_of(box, "relay({'table': t})['table']", t=VISITS), VISITS)
        assert await value_of(box, "[each.sum() for each in counting()]") == [1, 2]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.DataFrame({"a": [1.5, 2]}), [{"a": 1.5}, {"a": 2.0}]),
        (pa.table({"a": [1]}), [{"a": 1}]),
        (pd.Series([3, 4]), [3, 4]),
        (pd.Series({"a": 3, "b": 4}), {"a": 3, "b": 4}),
        (pd.Series({5: 3, 9: 4}), {5: 3, 9: 4}),
        (pd.Series([3, 4], [0, 0]), [3, 4]),
        (pd.Series([3, 4], ["a", "a"]), [{"index": "a", "value": 3}, {"index": "a", "value": 4}]),
        (VISITS["beds"][:1], [{"ward": "north", "n": 1, "beds": 1}]),
        (np.arange(30_000).reshape(2, -1), np.arange(30_000).reshape(2, -1).tolist()),
    ],
)
async def test_without_the_setting_it_is_plain_data(language, pick, value, expected):
    async with Sandbox(language, functions={"fetch": lambda: value}) as box:
        result = await box.run(pick("return {x, fetch()}", "x, fetch()"), inputs={"x": value})
    assert result.value == [expected, expected]


@pytest.mark.parametrize(
    "change",
    [
        "t.loc[0, 'n'] = 9",
        "t['n'].array[:] = t['n'].array[::-1].copy()",
        "t.loc[1, 's'] = 'z'",
        "t.loc[0, 'o'] = 1.0",
        "t.loc[0, 'l'].append(2)",
        "t.columns = list('abcd')",
        "t.index.name = 'row'",
        "t = t[::-1]",
    ],
)
async def test_a_change_in_place_outlives_a_kill(box, change):
    columns = "{'n': [1, 2], 's': ['a', 'b'], 'o': [1, 'x'], 'l': [[1], []]}"
    before = await value_of(box, f"t = pd.DataFrame({columns}); t.to_csv()")
    after = await value_of(box, f"{change}\nt.to_csv()")
    await kill(box)
    assert before != after == await value_of(box, "t.to_csv()")


async def test_a_kill_keeps_aliases_and_undoes_the_failed_snippets_changes(box):
    await value_of(box, "a = np.arange(3); both = [a, a.copy()]; odd = [a + 1, pd.Series([len])]")
    assert (await box.run(f"a[0] = 9; {CRASH}")).lost == []
    assert await value_of(box, "odd[1][0] is len") is True
    assert await value_of(box, "both[0] is a, both[1] is a, a.tolist()") == [True, False, [0, 1, 2]]


async def run_in(session, code, memory=None):
    result = await session.run(code, NoCalls(), memory=memory)
    await session.wait_for_snapshot()
    return result


async def test_an_unchanged_one_is_not_sent_again_also_after_it_was_restored():
    first = Session("python", dataframes=True)
    await run_in(first, "import numpy; big = numpy.arange(5_000_000)")
    parts = first.variables.parts
    assert sum(map(len, parts.values())) >= 40_000_000
    await run_in(first, "n = len(big)")
    second = Session("python", dataframes=True, variables=first.variables)
    assert (await run_in(second, "m = big[-1] + n; m")).value == 9_999_999
    assert all(part is parts.get(key) for key, part in second.variables.parts.items())
    assert len(second.variables.snapshot) < 4096
    with pytest.raises(SandboxError, match="need dataframes=True"):
        Session("python", variables=first.variables)
    await run_in(second, "del big")
    assert second.variables.parts == {}
    await first.close()
    await second.close()


async def test_what_a_later_pandas_has_saved_is_lost_by_name(tmp_path):
    (prelude := tmp_path / "later.py").write_text("import pandas\npandas.__version__ = '99.0.0'")
    later = Session("python", dataframes=True, prelude=prelude)
    code = "import pandas as pd; t = pd.DataFrame({'a': [1]}); both = [t, 1]; a = t.to_numpy()"
    await run_in(later, code)
    session = Session("python", dataframes=True, variables=later.variables)
    result = await run_in(session, "a.tolist()")
    assert (result.value, result.lost) == ([[1]], ["both", "t"])
    await later.close()
    await session.close()


async def test_one_that_the_host_has_no_room_for_is_the_only_variable_lost():
    session, memory = Session("python", dataframes=True), MemoryAccount(limit=8 * MB)
    code = "import numpy; small, big, n = numpy.ones(100_000), numpy.ones(1_000_000), 1; del numpy"
    await run_in(session, code, MemoryAccount(memory))
    assert 800_000 < memory.used < MB
    assert (await run_in(session, "len(big)", MemoryAccount(memory))).value == 1_000_000
    assert (await run_in(session, CRASH, MemoryAccount(memory))).lost == ["big"]
    assert (await run_in(session, "len(small) + n", MemoryAccount(memory))).value == 100_001
    await session.close()
    assert memory.used < 10_000


async def test_a_value_that_outgrows_its_buffer_several_times_arrives_whole(box):
    arrays = [np.arange(size) for size in (500_000, 3_000_000, 7_000_000)]
    given = [arrays[0], 2**70, arrays[1], "between", arrays[2], "the end"]
    first, large, second, between, third, end = await value_of(box, "x", x=given)
    assert (large, between, end) == (2**70, "between", "the end")
    assert all(map(np.array_equal, (first, second, third), arrays))


async def test_200_mb_crosses_both_ways_and_outlives_a_kill_without_stalling_the_loop():
    rows = 6_000_000
    make = f"""
t = pd.DataFrame({{'n': np.arange({rows})}})
t['x'], t['s'] = t['n'] / 2, pd.Series('ninechars', t.index, 'string[pyarrow]')"""
    async with sandbox(memory=1024 * MB) as box:
        await value_of(box, f"{make}\necho(t[:1])")
        gc.collect()
        async with lags(time.thread_time) as found:
            assert await kill(box) == []
            table = await value_of(box, "echo(t)")
    assert table.memory_usage().sum() > 190e6 and max(found) < 0.1
    assert table.iloc[-1].tolist() == [rows - 1, (rows - 1) / 2, "ninechars"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("np.broadcast_to(1.0, 10**10)", "limit of 256 MB"),
        ("[np.broadcast_to(1.0, 10**7)] * 4", "limit of 256 MB"),
        ("np.empty((10**12, 0))", "rows"),
        ("pd.DataFrame(index=range(10**12))", "rows"),
        ("pd.DataFrame(np.zeros((1, 20_001)))", "20,000 columns"),
        ("np.broadcast_to(None, 10_000_001)", "10,000,000 Python objects"),
        ("pd.Series(['x' * 34_000_000])", "a cell is larger"),
    ],
)
async def test_one_past_a_limit_is_an_error_that_the_snippet_can_catch(box, code, message):
    caught = f"try: echo({code})\nexcept ValueError as error: told = str(error)\ntold"
    assert message in await value_of(box, caught)


def test_an_input_may_be_larger_than_other_values_up_to_its_own_limit():
    for value in ("x" * 40 * MB, [0] * 3_000_000):
        assert unpack(pack_inputs({"x": value})["x"]) == value
    with pytest.raises(ValueError, match="limit of 256 MB"):
        pack_inputs({"x": [bytes(MB)] * 257})
    with pytest.raises(ValueError, match="50,000,000 elements"):
        pack_inputs({"x": np.broadcast_to(1, 10**9)})


@pytest.mark.parametrize(
    "make",
    [
        "pd.DataFrame(np.ones((2, 5000)))",
        "pd.Series([[n, str(n)] for n in range(100_000)])",
        "pd.Series(np.arange(10**6)[::-1]).astype(str).astype('category')",
    ],
    ids=["wide", "objects", "categories"],
)
async def test_one_that_is_slow_to_convert_does_not_stall_the_loop(make):
    async with sandbox(memory=1024 * MB) as box, no_stall():
        assert await value_of(box, f"len(echo({make}))") > 1


def test_without_pyarrow_the_setting_is_an_error_that_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SandboxError, match=r'missing: pyarrow.*"data" extra'):
        sandbox()
