"""In Python cells, dates, times, durations and decimals go in and come out as themselves."""

import pytest

from tests.notebook import shared_kernel

IMPORTS = """
import datetime, enum
from datetime import UTC, date, time, timedelta, timezone, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo
at, oslo = datetime.datetime, ZoneInfo('Europe/Oslo')
"""
STANDARD = """[
    date(2024, 2, 29), date.min, at(2024, 1, 2, 3, 4, 5, 6), at(2024, 1, 2, fold=1),
    at(2024, 1, 3, tzinfo=UTC), at(2024, 1, 4, tzinfo=ZoneInfo('UTC')), at.min.replace(tzinfo=oslo),
    at(2024, 1, 5, tzinfo=timezone(-timedelta(hours=3, minutes=30))),
    at(2024, 1, 6, tzinfo=timezone(timedelta(hours=1), 'Central: time')),
    at(2024, 1, 7, tzinfo=timezone(timedelta(seconds=7))),
    at(2024, 10, 27, 2, 30, tzinfo=oslo), at(2024, 10, 27, 2, 31, fold=1, tzinfo=oslo),
    at(2024, 3, 31, 2, 30, tzinfo=oslo),
    time(1, 2, 3, 4), time(1, fold=1), time(2, tzinfo=UTC), time(3, tzinfo=oslo),
    timedelta.max, timedelta(microseconds=-1),
    Decimal('1.10'), Decimal('-0'), Decimal('1E+400'), Decimal('NaN'), Decimal('-Infinity'),
    Decimal('0.' + '123' * 30), '2024-02-29', b'd2024-02-29', 2**60,
]"""
OF_PACKAGES = """[
    pd.Timestamp('2024-01-02 03:04:05.123456789'), pd.Timestamp('2024-01-03').as_unit('s'),
    pd.Timestamp('2024-10-27 01:30Z').tz_convert('Europe/Oslo'), pd.Timestamp(5, tz='UTC'),
    pd.Timedelta(1), pd.NaT, pd.Period('2024Q1'), np.datetime64('2024-03'),
    np.datetime64('NaT', 's'), np.datetime64(7, 'ns'), np.timedelta64(3, 'Y'),
    np.timedelta64(4, '15m'),
]"""
NESTED = "{'rows': [{'value': each} for each in values], 'keys': {k: [k] for k in values}}"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = shared_kernel.CellKernel(tmp_path_factory.mktemp("notebook"))
    assert kernel.run(f"{IMPORTS}import numpy as np") is None
    yield kernel
    kernel.close()


def test_a_date_that_is_compared_with_a_frames_dates_finds_its_rows(kernel):
    kernel.run("sales = pd.DataFrame({'at': pd.date_range('2024-01-01', periods=72, freq='h')})")
    kernel.run("sales['day'] = sales['at'].dt.date; day0 = sales.day.min(); at0 = sales['at'][48]")
    cell = "len(sales[sales.day == day0]), len(sales[sales['at'] >= at0])"
    assert kernel.run(f"%%pysandbox --reset --dataframes -i sales,day0,at0\n{cell}") == "[24, 24]"


@pytest.mark.parametrize(("values", "option"), [(STANDARD, ""), (OF_PACKAGES, "--dataframes")])
def test_values_go_in_and_come_out_at_any_depth_and_as_keys(kernel, values, option):
    assert kernel.run(f"values = {values}\ngiven = {NESTED}") is None
    kernel.run(
        f"%%pysandbox --reset {option} -i given -o seen,back\nseen = repr(given)\nback = given"
    )
    assert not kernel.failed, kernel.result
    assert kernel.run("seen == repr(given), repr(back) == repr(given)") == "(True, True)"
    for cell in ("given", "finish(given)"):
        kernel.run(f"%%pysandbox\n{cell}")
        assert kernel.run("_ is not given and repr(_) == repr(given)") == "True"


def test_an_index_of_times_is_a_list_that_keeps_its_missing_values(kernel):
    kernel.run("days = pd.to_datetime(['2024-01-02', None])")
    kernel.run("%%pysandbox --reset --dataframes -i days -o days\npass")
    assert kernel.run("days") == "[Timestamp('2024-01-02 00:00:00'), NaT]"


def test_they_last_through_a_kill_and_a_change_of_settings(kernel):
    kernel.run(f"first = second = {STANDARD}")
    kernel.run("%%pysandbox --reset -i first\npass")
    assert "timeout" in kernel.run("%%pysandbox --timeout 0.2 -i second\nwhile True: pass")
    kernel.run("%%pysandbox --sandbox-memory 300 -o a,b\na, b = first, second")
    assert (kernel.failed, kernel.printed) == (False, "")
    assert kernel.run("repr(a) == repr(b) == repr(first)") == "True"


INEXACT = [
    ("type('Day', (date,), {})(2024, 1, 2)", "type Day cannot be copied exactly"),
    ("at(2024, 1, 2, tzinfo=type('Z', (tzinfo,), {'utcoffset': lambda *_: None})())", "time zone"),
    ("time(1, tzinfo=type('Z', (tzinfo,), {'utcoffset': lambda *_: timedelta()})())", "time zone"),
    ("Decimal('1' * 20_000)", "too long"),
]


@pytest.mark.parametrize(("value", "cause"), INEXACT)
def test_what_cannot_be_exact_is_an_error_that_names_the_variable(kernel, value, cause):
    kernel.run(f"odd = [{value}]")
    told = kernel.run("%%pysandbox -i odd\n1")
    assert told.startswith("-i odd: ") and cause in told
    told = kernel.run(f"%%pysandbox -o odd{IMPORTS}odd = [{value}]")
    assert told.startswith("-o odd: ") and cause in told


@pytest.mark.parametrize(
    "value", ["numpy.array(['2024'], 'M8[D]')", "pandas.Series(1, [pandas.Timestamp(0)])"]
)
def test_times_that_only_a_frame_can_hold_name_the_option(kernel, value):
    cell = f"import numpy, pandas\nodd = {value}"
    told = kernel.run(f"%%pysandbox --reset --import numpy,pandas -o odd\n{cell}")
    assert told.startswith("-o odd: ") and "--dataframes" in told


def test_keys_that_share_a_hash_are_refused(kernel):
    cell = f"{IMPORTS}odd = {{Decimal(n * (2**61 - 1)): n for n in range(200)}}"
    assert "-o odd: the value cannot be copied" in kernel.run(f"%%pysandbox --reset -o odd{cell}")
    assert "have the same hash" in kernel.run("%%pysandbox\nodd")


def test_an_agent_that_writes_python_gets_them_and_is_told_their_types(kernel):
    kernel.run(
        "day0, rows, asked = date(2024, 1, 2), [{'price': Decimal('1.10')}], []\n"
        "def reply(request):\n"
        "    asked.append(str(request.messages))\n"
        "    return code('finish([day0.year, str(rows[0][\"price\"] * 2), day0])')\n"
        "A = agent(reply, language='python')"
    )
    assert kernel.run("%%agent A --reset -i day0,rows\ngo") == "[2024, '2.20', '2024-01-02']"
    kernel.run("print(asked[0])")
    assert "- day0: the object datetime.date(2024, 1, 2), of type datetime.date" in kernel.printed
    assert "- rows: (it holds objects of type decimal.Decimal, " in kernel.printed


def test_lua_and_tools_still_have_dates_as_text(kernel):
    kernel.run("day0 = date(2024, 1, 2)\ndef echo(value): return [repr(value), day0]")
    assert kernel.run("%%lua --reset -i day0\nreturn day0") == "'2024-01-02'"
    kernel.run("Echo = agent(tools=[echo])")
    told = kernel.run("%%pysandbox --reset --agent Echo -i day0\necho(day0)")
    assert told == """["'2024-01-02'", '2024-01-02']"""


def test_a_timestamp_for_a_sandbox_that_may_not_have_pandas_names_the_variable(kernel):
    kernel.run("at0, Plain = pd.Timestamp(0), agent(dataframes=False)")
    told = kernel.run("%%pysandbox --reset --agent Plain -i at0\nat0")
    assert told == "-i at0: a Timestamp of pandas can be copied only with --dataframes"
