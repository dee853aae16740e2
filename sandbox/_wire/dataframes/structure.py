"""Takes pandas objects apart into flat arrays, and puts them together again.

pyarrow's own conversion is not used. It loses object columns and some labels, and it rebuilds a
DataFrame from metadata that can name any dtype. What is put together here may be hostile, so each
function checks its parts.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray
from pandas.tseries.frequencies import to_offset

from sandbox._wire import bounds
from sandbox._wire.dataframes import pandas_internals
from sandbox._wire.dataframes.cells import tokens
from sandbox._wire.dataframes.zones import standard_zone, zone_name, zone_named

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_MAX_BLOCKS = 100
"""pandas warns when a column is added to a DataFrame that is in more pieces than this."""


class SplitObject(NamedTuple):
    """An object, as the name of the function in `JOINS` that rebuilds it and its arguments."""

    kind: str
    options: list[Any]
    """A few short scalars."""
    parts: list[Any]
    """Arrays of numpy or Arrow, and objects for `split` to take further apart."""


def split(value: Any) -> SplitObject:
    match value:
        case pd.DataFrame():
            if len(value.columns) > bounds.DATAFRAME_COLUMNS:
                raise ValueError(f"a DataFrame may have {bounds.DATAFRAME_COLUMNS:,} columns")
            columns = [_array_of(column) for _, column in value.items()]
            return SplitObject("DataFrame", [], [value.index, value.columns, *columns])
        case pd.Series():
            return SplitObject(
                "Series", [], [_objects([value.name]), value.index, _array_of(value)]
            )
        case pd.RangeIndex():
            return SplitObject(
                "RangeIndex", [value.start, value.stop, value.step], [_objects(value.names)]
            )
        case pd.MultiIndex():
            levels = map(_labels_of, value.levels)
            return SplitObject("MultiIndex", [], [_objects(value.names), *levels, *value.codes])
        case pd.Index():
            return SplitObject(
                "Index", [_frequency_of(value)], [_objects(value.names), _array_of(value)]
            )
    return _split_array(value)


def _split_array(array: Any) -> SplitObject:
    match dtype := array.dtype:
        case pd.CategoricalDtype():
            return SplitObject(
                "category", [dtype.ordered], [_labels_of(dtype.categories), array.codes]
            )
        case pd.DatetimeTZDtype():
            utc = np.asarray(array.view(f"M8[{dtype.unit}]"))
            return SplitObject("datetime", [zone_name(dtype.tz)], [utc])
        case pd.PeriodDtype():
            return SplitObject("period", [array.freqstr], [array.asi8])
        case pd.IntervalDtype():
            return SplitObject(
                "interval", [array.closed], [_array_of(array.left), _array_of(array.right)]
            )
        case pd.StringDtype():
            in_arrow = dtype.storage != "python"
            text = array.__arrow_array__() if in_arrow else np.asarray(array)
            return SplitObject("string", [dtype.na_value is pd.NA], [text])
        case pd.ArrowDtype() if type_name(dtype.pyarrow_dtype):
            return SplitObject("arrow", [], [array.__arrow_array__()])
        case pd.SparseDtype():
            return SplitObject("column", [], [array.to_dense()])
    if isinstance(array, _MASKED):
        return SplitObject("nullable", [], pandas_internals.values_and_mask(array))
    return SplitObject("column", [], [_objects(array.tolist())])


def _array_of(column: Any) -> Any:
    if not isinstance(column.dtype, np.dtype):
        return column.array
    return np.asarray(column, object if column.dtype.kind in "SU" else None)


def _frequency_of(index: Any) -> str | None:
    """Name an index's frequency, unless it has more to it than its name, such as holidays."""
    with suppress(AttributeError, ValueError):
        # A period's frequency can have a name that pandas 2 warns of as the name of an offset.
        if (name := index.freqstr) == index.freq.freqstr and to_offset(name) == index.freq:
            return str(name)
    return None


def _objects(items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items))


def _labels_of(index: Any) -> Any:
    """Spell out a range. A few bytes could otherwise stand for any number of categories."""
    is_implicit = isinstance(index, pd.RangeIndex | pd.MultiIndex)
    return pd.Index(index.to_numpy(), tupleize_cols=False) if is_implicit else index


def type_name(kind: Any) -> list[Any] | None:
    """Return what `type_named` needs to build an Arrow type, or `None` if it is not a flat one."""
    if pa.types.is_timestamp(kind) and kind.tz:
        return ["timestamp", kind.unit, kind.tz]
    if pa.types.is_decimal128(kind):
        return ["decimal", kind.precision, kind.scale]
    with suppress(ValueError):
        if type_named(str(kind)) == kind:
            return [str(kind)]
    return None


def type_named(name: str, *options: Any) -> Any:
    if name == "timestamp":
        return pa.timestamp(options[0], zone_name(standard_zone(options[1])))
    if name == "decimal" and abs(options[1]) <= options[0]:
        return pa.decimal128(*options)
    # The rows of a null array take no space, and any number of views can share one long text.
    if name == "null" or name.endswith("view"):
        raise ValueError(f"the type {name} is not sent")
    return pa.type_for_alias(name.partition("[")[0] if name.startswith("date") else name)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"a DataFrame needs {what}")


def _column(part: Any, kinds: str = "") -> Any:
    """Check that a part is a column, and if `kinds` is given, a numpy array of one of them."""
    _require(isinstance(part, np.ndarray | ExtensionArray) and part.ndim == 1, "flat columns")
    # pandas would make a Python object of each cell in an array of fixed-width text.
    _require(isinstance(part, ExtensionArray) or part.dtype.kind not in "SU", "another dtype")
    _require(not kinds or (type(part) is np.ndarray and part.dtype.kind in kinds), "another dtype")
    return part


def _labelled(column: Any, index: Any, name: Any = None) -> Any:
    _require(isinstance(index, pd.Index) and len(index) == len(_column(column)), "a label a row")
    # Without the dtype, pandas would infer another one for a column of objects.
    return pd.Series(column, index, column.dtype, name, copy=False)


def _dataframe(index: Any, names: Any, *columns: Any) -> Any:
    _require(isinstance(index, pd.Index) and isinstance(names, pd.Index), "two indexes")
    rows = pd.RangeIndex(len(index))  # the real index would be hashed, to align the columns
    numbered = {number: _labelled(column, rows) for number, column in enumerate(columns)}
    joined = pd.DataFrame(numbered, rows, copy=len(columns) > _MAX_BLOCKS)
    joined.index, joined.columns = index, names
    return joined


def _series(names: Any, index: Any, column: Any) -> Any:
    return _labelled(column, index, *_column(names, "O"))


def _range_index(start: int, stop: int, step: int, names: Any) -> Any:
    [name] = _column(names, "O")
    index = pd.RangeIndex(start, stop, step, name=name)
    _require(len(index) <= bounds.DATAFRAMES_SIZE, "fewer rows")
    return index


def _index(frequency: str | None, names: Any, column: Any) -> Any:
    [name] = _column(names, "O")
    index = pd.Index(_column(column), column.dtype, copy=False, name=name, tupleize_cols=False)
    if frequency and isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        pandas_internals.set_frequency(index, to_offset(frequency))
    return index


def _multi_index(names: Any, *parts: Any) -> Any:
    levels, codes = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    for level, level_codes in zip(levels, codes, strict=True):
        _check_codes(level, level_codes)
        _require(len(level_codes) == len(codes[0]), "levels of one length")
    return pd.MultiIndex(levels, codes, names=list(_column(names, "O")), verify_integrity=False)


def _categorical(ordered: bool | None, categories: Any, codes: Any) -> Any:
    _check_codes(categories, codes)
    _require(not categories.hasnans, "categories that are not null")
    dtype = pandas_internals.unchecked_categories(categories, bool(ordered))
    return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)


def _check_codes(labels: Any, codes: Any) -> None:
    """Do pandas' own checks without its hash tables, which chosen numbers can make quadratic."""
    is_implicit = isinstance(labels, pd.RangeIndex | pd.MultiIndex)
    _require(isinstance(labels, pd.Index) and not is_implicit, "labels for its codes")
    lowest, highest = _column(codes, "i").min(initial=-1), codes.max(initial=-1)
    _require(lowest == -1 and int(highest) < len(labels), "codes within its labels")
    if labels.dtype == object:
        distinct = {tuple(tokens([label], repr)) for label in labels}
        _require(len(distinct) == len(labels), "distinct labels")
    else:
        # Sorting takes eight bytes a label, and narrow types have few distinct values.
        _require(len(labels) <= max(2**16, labels.nbytes // 4), "distinct labels")
        ordered = labels.dropna().sort_values()
        _require(not (ordered[1:] == ordered[:-1]).any(), "distinct labels")


def _datetimes(zone: str, utc: Any) -> Any:
    naive = pd.array(_column(utc, "M"), copy=False)
    return naive.tz_localize(UTC).tz_convert(zone_named(zone))


def _periods(frequency: str, ordinals: Any) -> Any:
    return pd.arrays.PeriodArray(_column(ordinals, "i"), dtype=pd.PeriodDtype(frequency))


def _intervals(closed: str, left: Any, right: Any) -> Any:
    _require(_column(left).dtype == _column(right).dtype, "intervals of one dtype")
    _require(left.nbytes >= 4 * len(left), "wider ends for its intervals")  # pandas widens them
    return pd.arrays.IntervalArray.from_arrays(left, right, closed)


def _strings(has_na: bool, text: Any) -> Any:
    if not isinstance(text, pa.ChunkedArray):
        is_text = (type(cell) in (str, float) or cell is pd.NA for cell in _column(text, "O"))
        _require(all(is_text), "text in a column of strings")
        return pd.array(text, pandas_internals.string_dtype("python", has_na))
    _require(text.type in (pa.string(), pa.large_string()), "text in a column of strings")
    return pandas_internals.string_dtype("pyarrow", has_na).__from_arrow__(text)


def _nullable(values: Any, mask: Any) -> Any:
    kind = _MASKED[{"f": 1, "b": 2}.get(_column(values, "biuf").dtype.kind, 0)]
    return kind(values, _column(mask, "b"))


# Saved variables hold these names, so each must keep its meaning.
JOINS: dict[str, Callable[..., Any]] = {
    "DataFrame": _dataframe,
    "Series": _series,
    "RangeIndex": _range_index,
    "MultiIndex": _multi_index,
    "Index": _index,
    "category": _categorical,
    "datetime": _datetimes,
    "period": _periods,
    "interval": _intervals,
    "string": _strings,
    "arrow": pd.arrays.ArrowExtensionArray,
    "nullable": _nullable,
    "column": _column,
}
