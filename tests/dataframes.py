"""DataFrames, Series and arrays of every kind, and a check that a copy equals its original."""

import datetime as dt
import importlib
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")
tz = pytest.importorskip("dateutil.tz")

OSLO = ZoneInfo("Europe/Oslo")
DAYS = pd.date_range("2024-03-30", periods=3, tz=OSLO, name="day")
# pandas 2 takes a zone's name to mean pytz, which has no summer time in 2040.
MOMENTS = pd.to_datetime(["2024-01-01", "2024-07-01", "2040-07-01"], utc=True)
ZONES = ["Europe/Oslo", "UTC", "+05:30", OSLO, tz.UTC, tz.tzoffset(None, -3600)]
if pd.__version__ < "3":
    ZONES += [importlib.import_module("pytz").FixedOffset(90)]
else:
    ZONES += [tz.gettz("Europe/Oslo")]
NAN_TEXT = "string[pyarrow_numpy]" if pd.__version__ < "2.3" else pd.StringDtype(na_value=np.nan)
TEXT_DTYPES = ["str", "string", "string[python]", "string[pyarrow]", NAN_TEXT, "object"]
CELLS = [
    *(
        None,
        pd.NA,
        pd.NaT,
        float("nan"),
        True,
        2**70,
        -0.5,
        1j,
        "é\ud800",
        b"\xff",
        Decimal("1.10"),
    ),
    *(uuid.UUID(int=7), dt.date(2024, 1, 2), dt.time(3, 4), dt.timedelta(days=-1, microseconds=1)),
    *(dt.datetime(2024, 1, 2, tzinfo=OSLO), DAYS[0], pd.Timedelta(1), pd.Period("2024-01")),
    *(pd.Interval(0, 1), [1, [2]], (1, "a"), {"a": {1: None}}, {1, 2}, np.array([1.5, 2], "f4")),
]
VISITS = pd.DataFrame(
    {
        "beds": pd.array([1, None, 2**62], "Int64"),
        "kind": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
        "at": DAYS,
        "note": ["é", None, ""],
    },
    pd.MultiIndex.from_tuples([("north", 1), ("north", 2), ("south", 1)], names=["ward", "n"]),
)
SAMPLES = {
    "visits": VISITS,
    "numbers": pd.DataFrame({code: np.arange(3).astype(code) for code in "?bHiQefdD"}),
    "nullable": pd.DataFrame({k: pd.array([1, None], k) for k in ("UInt8", "Float32", "boolean")}),
    "strings": pd.DataFrame(
        {n: pd.Series(["a", None], dtype=kind) for n, kind in enumerate(TEXT_DTYPES)}
    ),
    "no strings": pd.DataFrame({n: pd.Series([], dtype=k) for n, k in enumerate(TEXT_DTYPES)}),
    "zones": pd.DataFrame({n: MOMENTS.tz_convert(zone) for n, zone in enumerate(ZONES)}),
    "times": pd.DataFrame(
        {
            "naive": np.array(["2024-01-01", "NaT", "1500-01-01"], "M8[s]"),
            "utc": DAYS.tz_convert("UTC").as_unit("ns"),
            "offset": DAYS.tz_convert(dt.timezone(-dt.timedelta(hours=3, minutes=30))),
            "span": pd.to_timedelta([1, None, 3], unit="h"),
            "month": pd.period_range("2024-01", periods=3, freq="M"),
        },
        DAYS,
    ),
    "bins": pd.Series([1, 5, 9]).groupby(pd.cut([1, 5, 9], 2), observed=True).sum(),
    "objects": pd.DataFrame({"cell": pd.Series(CELLS, dtype=object)}),
    "dates as objects": pd.Series([dt.datetime(2024, 1, 2)], dtype=object),
    "arrow": pd.DataFrame(
        {
            str(kind): pd.array([value, None], pd.ArrowDtype(kind))
            for kind, value in [
                *[(pa.int8(), 1), (pa.bool_(), True), (pa.string(), "a")],
                *[(pa.date32(), dt.date.min), (pa.decimal128(5, 2), Decimal("1.25"))],
                (pa.timestamp("us", "Europe/Oslo"), DAYS[0]),
            ]
        }
    ),
    "business days": pd.Series(1, pd.bdate_range("2024-01-05", periods=3)),
    "hours": pd.Series(1, pd.timedelta_range(0, periods=3, freq="h")),
    "pivoted": VISITS[["beds"]].unstack("n"),
    "odd labels": pd.DataFrame([[1, 2, 3, 4]], [None], [0, 0, ("a", 1), dt.date.min]),
    "wide": pd.DataFrame(np.arange(600.0).reshape(2, 300)),
    "sliced": pd.DataFrame({"n": range(99), "s": [str(n) for n in range(99)]})[7:50:3],
    "long": pd.DataFrame({"n": np.arange(300_000), "s": "some text"})[5:],
    "no rows": VISITS[:0],
    "no columns": pd.DataFrame(index=range(3)),
    "nothing": pd.DataFrame(),
    "series": pd.Series([1.5, None], pd.period_range("2024", periods=2, freq="Y"), name=("a", 1)),
    "cube": np.arange(24, dtype="i2").reshape(2, 3, 4).T,
    "zero dimensions": np.array(1.5),
    "empty array": np.empty((0, 3)),
    "text array": np.array(["a", "bcé"]),
    "date array": np.array(["2024-01-02", "NaT"], "M8[D]"),
    "object array": np.array([[1, "a"], [None, 2.5]], object),
}


def assert_same(copy, original):
    assert type(copy) is type(original)
    if isinstance(original, pd.DataFrame):
        pd.testing.assert_frame_equal(copy, original, check_exact=True)
    elif isinstance(original, pd.Series):
        pd.testing.assert_series_equal(copy, original, check_exact=True)
    else:
        np.testing.assert_array_equal(copy, original, strict=True)
