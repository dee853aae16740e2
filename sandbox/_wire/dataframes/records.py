"""The form that a DataFrame takes for a receiver that gets only plain data."""

import math
from typing import Any

from sandbox._wire.bounds import ValueLimits
from sandbox._wire.dataframes.objects import extent, is_arrow_table, is_instance
from sandbox._wire.pacing import Pacer

_CELLS_AT_ONCE = 10_000


def is_tabular(value: object) -> bool:
    """Say whether a value is a table or a column, other than a pandas Series or a numpy array."""
    return is_arrow_table(value) or any(
        is_instance(value, module, name)
        for module, name in (
            *(("pandas", "DataFrame"), ("polars", "DataFrame"), ("polars", "Series")),
            *(("pandas", "Index"), ("pandas.api.extensions", "ExtensionArray")),
        )
    )


def from_tabular(value: Any, limits: ValueLimits, pacer: Pacer) -> list[Any]:
    """Turn a table into a list of records, and a column into a list."""
    _check_shape(value.shape, limits)
    step = max(_CELLS_AT_ONCE // max(math.prod(value.shape[1:]), 1), 1)
    sliceable = getattr(value, "iloc", value) if _is_pandas(value) else value
    items: list[Any] = []
    for start in range(0, len(value), step):
        items += _items(sliceable[start : start + step], pacer)
        pacer.pause()
    return items


def from_series(series: Any, limits: ValueLimits, pacer: Pacer) -> list[Any] | dict[Any, Any]:
    """Turn a Series into a map from its labels to its values, or a list if it has no labels."""
    index = series.index
    values = from_tabular(series, limits, pacer)
    labels = from_tabular(index, limits, pacer)
    is_numbered = _is_row_numbers(index)
    if is_numbered and labels == list(range(len(labels))):
        return values
    entries: dict[Any, Any] = {}
    for label, value in zip(labels, values, strict=True):
        pacer.pause()
        # Labels of other types could have been chosen to share a hash.
        is_key = isinstance(label, str | bytes | float | None) or index.dtype.kind in "biumM"
        entries[label if is_key else _as_key(label)] = value
    if len(entries) == len(values) and index.nlevels == 1:
        return entries
    if is_numbered:
        return values
    name = "value" if series.name is None or series.name in index.names else series.name
    return from_tabular(series.to_frame(name), limits, pacer)


def from_numpy(value: Any, limits: ValueLimits, pacer: Pacer) -> Any:
    _check_shape(value.shape, limits)
    if value.size > _CELLS_AT_ONCE:
        step, items = _CELLS_AT_ONCE * len(value) // value.size, list[Any]()
        for start in range(0, len(value), step or 1):
            pacer.pause()
            if step or is_instance(value, "numpy", "matrix"):  # a matrix's row is a matrix too
                items += _listed(value[start : start + (step or 1)])
            else:
                items.append(from_numpy(value[start], limits, pacer))
        return items
    listed = _listed(value)
    return NotImplemented if type(listed) is type(value) else listed


def _listed(array: Any) -> Any:
    # tolist() would turn a date with nanoseconds into a bare integer.
    return (array.astype(str) if array.dtype.kind in "mM" else array).tolist()


def _as_key(label: object) -> object:
    return label if isinstance(label, int) and label.bit_length() < 64 else str(label)


def _check_shape(shape: tuple[int, ...], limits: ValueLimits) -> None:
    if extent(shape) > limits.elements:
        raise ValueError(limits.too_many)


def _is_pandas(value: object) -> bool:
    is_polars = is_instance(value, "polars", "DataFrame") or is_instance(value, "polars", "Series")
    return not (is_polars or is_arrow_table(value))


def _is_row_numbers(index: Any) -> bool:
    return all(name is None for name in index.names) and index.dtype.kind == "i"


def _items(rows: Any, pacer: Pacer) -> Any:
    if is_arrow_table(rows):
        return rows.to_pylist()
    if not _is_pandas(rows):
        return rows.to_dicts() if len(rows.shape) == 2 else rows.to_list()
    if rows.ndim == 1:
        return _cells(rows)
    if not _is_row_numbers(rows.index):
        rows = rows.reset_index()
    if not rows.columns.is_unique:
        raise ValueError("the DataFrame has two columns with one name")
    records: list[dict[Any, Any]] = [{} for _ in range(len(rows))]
    for name, column in rows.items():
        pacer.pause()
        for record, cell in zip(records, _cells(column), strict=True):
            record[name] = cell
    return records


def _cells(column: Any) -> Any:
    if is_instance(column, "pandas", "MultiIndex"):
        return zip(
            *(_cells(column.get_level_values(n)) for n in range(column.nlevels)), strict=True
        )
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [None if is_missing else cell for cell, is_missing in pairs]
