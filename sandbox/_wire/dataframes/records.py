"""The lists and maps that stand for a DataFrame, for a receiver that takes only plain data."""

from collections.abc import Iterator
from itertools import compress, count
from typing import Any

from sandbox._wire.bounds import ValueLimits
from sandbox._wire.dataframes.objects import extent, is_arrow_table, is_foreign, is_instance
from sandbox._wire.pacing import pause

_CELLS_AT_ONCE = 2000


def is_tabular(value: object) -> bool:
    """Say whether a value is a table or a column, other than a pandas Series or a numpy array."""
    return (
        is_foreign(value)
        or is_instance(value, "pandas", "DataFrame")
        or is_instance(value, "pandas", "Index")
        or is_instance(value, "pandas.api.extensions", "ExtensionArray")
    )


def plain_form(value: Any, limits: ValueLimits) -> Any:
    """Turn a table into records, a Series into a list or a map, and anything else into a list."""
    if extent(value.shape) > limits.elements:
        raise ValueError(limits.too_many)
    try:
        if is_instance(value, "numpy", "ndarray"):
            return _from_array(value)
        if is_foreign(value):
            return [item for piece in _pieces(value) for item in _from_foreign(piece)]
        if is_instance(value, "pandas", "Series"):
            return _from_series(value)
        return _records(value) if value.ndim == 2 else list(_cells(value))
    except (OverflowError, NotImplementedError) as error:  # such as a date after the year 9999
        raise ValueError(f"a cell has no plain form: {error}") from None


def from_numpy(value: Any) -> Any:
    """Convert a scalar or a small array, or return `NotImplemented`."""
    # tolist() would turn a date with nanoseconds into a bare integer.
    listed = (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    return NotImplemented if type(listed) is type(value) else listed


def _pieces(rows: Any) -> Iterator[Any]:
    step = max(_CELLS_AT_ONCE // extent(rows.shape[1:]), 1)
    for start in range(0, len(rows), step):
        pause()
        yield rows[start : start + step]


def _from_array(array: Any) -> Any:
    if extent(array.shape) <= _CELLS_AT_ONCE:
        return from_numpy(array)
    # A matrix's row is a matrix too, and so it cannot be taken further apart.
    if extent(array.shape[1:]) > _CELLS_AT_ONCE and not is_instance(array, "numpy", "matrix"):
        return [_from_array(row) for row in array]
    return [item for piece in _pieces(array) for item in from_numpy(piece)]


def _from_foreign(rows: Any) -> Any:
    if is_arrow_table(rows):
        return rows.to_pylist()
    return rows.to_dicts() if len(rows.shape) == 2 else rows.to_list()


def _from_series(series: Any) -> Any:
    index, values = series.index, list(_cells(series.array))
    is_numbered = _is_row_numbers(index)
    if is_numbered and all(label == row for row, label in enumerate(_cells(index))):
        return values
    if index.nlevels == 1 and (entries := _as_map(index, values)) is not None:
        return entries
    if is_numbered:
        return values
    name = "value" if series.name is None or series.name in index.names else series.name
    return _records(series.to_frame(name))


def _as_map(index: Any, values: list[Any]) -> dict[Any, Any] | None:
    """Return `None` if two labels are the same, or if one cannot be a key."""
    entries: dict[Any, Any] = {}
    for label, value in zip(_cells(index), values, strict=True):
        if hasattr(label, "__len__") and not isinstance(label, str | bytes):
            return None
        # Larger numbers, and those of other types, could have been chosen to share a hash.
        is_small = isinstance(label, int) and label.bit_length() <= 64
        is_key = is_small or isinstance(label, str | bytes | float | None)
        key = label if is_key else label.isoformat() if hasattr(label, "isoformat") else str(label)
        if key in entries:
            return None
        entries[key] = value
    return entries


def _is_row_numbers(index: Any) -> bool:
    return all(name is None for name in index.names) and index.dtype.kind == "i"


def _records(table: Any) -> list[dict[Any, Any]]:
    # The index is kept as columns if it has a name, or holds something other than row numbers.
    has_labels = not _is_row_numbers(table.index)
    names = (table.iloc[:0].reset_index() if has_labels else table).columns
    if not names.is_unique:
        raise ValueError("the DataFrame has two columns with one name")
    columns = _levels(table.index) if has_labels else []
    for _, column in table.items():
        pause()
        columns.append(_cells(column.array))
    keys, records = list(names), []
    for _ in range(len(table)):
        pause()
        records.append(dict(zip(keys, map(next, columns), strict=True)))
    return records


def _levels(index: Any) -> list[Iterator[Any]]:
    if not is_instance(index, "pandas", "MultiIndex"):
        return [_cells(index)]
    return [_decoded(*level) for level in zip(index.levels, index.codes, strict=True)]


def _cells(column: Any) -> Iterator[Any]:
    """Yield the cells of an index or a pandas array, with `None` for each that is missing."""
    if is_instance(column, "pandas", "MultiIndex"):
        yield from zip(*_levels(column), strict=True)
    elif is_instance(column.dtype, "pandas", "CategoricalDtype"):
        yield from _decoded(column.categories, column.codes)
    else:
        for piece in _pieces(column):
            # Its own `tolist` gives numpy's scalars, which are slow to convert one at a time.
            wraps_numpy = is_instance(piece, "pandas.arrays", "NumpyExtensionArray")
            cells = (piece.to_numpy() if wraps_numpy else piece).tolist()
            for at in compress(count(), piece.isna().tolist()):
                cells[at] = None
            yield from cells


def _decoded(labels: Any, codes: Any) -> Iterator[Any]:
    """Look codes up. Each label is converted only once, because one may be very long."""
    known: dict[int, Any] = {-1: None}
    for piece in _pieces(codes):
        listed = piece.tolist()
        if new := list(set(listed).difference(known)):
            known.update(zip(new, _cells(labels.take(new)), strict=True))
        yield from map(known.get, listed)
