"""What a model or a person is shown in place of a DataFrame, a Series or an array."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sandbox.embedding import cut, is_dataframe

_ROWS = 5
_ROWS_SHOWN_WHOLE = 10
"""This is enough for what `describe()` gives, which a model often wants to read."""
_COLUMNS = 60
_ARRAY_ITEMS = 10
_CELL_LENGTH = 80


def has_rows(value: object) -> bool:
    """Say whether it is a DataFrame or a Series. An array has only items."""
    return is_dataframe(value) and hasattr(value, "iloc")


def summary(value: Any, as_json: Callable[[Any, int], str]) -> dict[str, Any]:
    """Return its shape, its types and a few rows. The work does not grow with its size."""

    def shown(cell: Any) -> Any:
        if cell is None or isinstance(cell, int | float):
            return None if isinstance(cell, float) and math.isnan(cell) else cell
        if isinstance(cell, bytes | list | tuple | dict) or is_dataframe(cell):
            return as_json(cell, _CELL_LENGTH)
        if isinstance(cell, set | frozenset):
            return f"a set of {len(cell):,} items"
        return cut(str(cell), _CELL_LENGTH)

    told: dict[str, Any] = {"type": type(value).__name__, "shape": list(value.shape)}
    # pandas can hold what Python cannot show, such as a date after the year 9999.
    with suppress(ValueError, OverflowError, NotImplementedError):
        if not has_rows(value):
            told["dtype"], first = str(value.dtype), value.flat[:_ARRAY_ITEMS]
            items = (first.astype(str) if first.dtype.kind in "mM" else first).tolist()
            return told | {"first_items": [*map(shown, items)]}
        count = _ROWS if len(value) > _ROWS_SHOWN_WHOLE else _ROWS_SHOWN_WHOLE
        levels, columns = _first_labels(value.index, count), _first_columns(value, count)
        for heading, parts in (("index", levels), ("columns", columns)):
            if parts:
                told[heading] = [_heading(shown(part.name), part.dtype) for part in parts]
        if value.ndim == 2 and value.shape[1] > _COLUMNS:
            told["columns"].append(f"and {value.shape[1] - _COLUMNS:,} more")
        rows = zip(*map(_cells, levels + columns), strict=True)
        told["first_rows"] = [[*map(shown, row)] for row in rows]
    return told


def _first_labels(index: Any, count: int) -> list[Any]:
    """Return the start of each level of an index, or nothing if it only numbers the rows."""
    is_range = type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)
    if is_range and index.name is None:
        return []
    first = index[:count]
    if first.nlevels == 1:
        return [first]
    numbered = first.set_names(range(first.nlevels))  # pandas would take a number for a name
    return [
        numbered.get_level_values(n).rename(name) for n, name in enumerate(first.names[:_COLUMNS])
    ]


def _first_columns(value: Any, count: int) -> list[Any]:
    if value.ndim == 1:
        return [value.iloc[:count]]
    columns = [value.iloc[:count, n] for n in range(min(value.shape[1], _COLUMNS))]
    for column, name in zip(columns, value.columns[:_COLUMNS].tolist(), strict=True):
        column.name = name  # as Python's own values, where it had numpy's
    return columns


def _cells(column: Any) -> list[Any]:
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [None if is_missing else cell for cell, is_missing in pairs]


def _heading(name: object, dtype: object) -> str:
    return str(dtype) if name is None else f"{name}: {dtype}"
